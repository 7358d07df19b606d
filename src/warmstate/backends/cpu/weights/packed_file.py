"""Packed weights in a file, or in memory where no file can be kept.

The file holds the panels, the trailer's two arrays, a JSON description, that description's length, and a
checksum of all of it.
"""

import contextlib
import json
import mmap
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from warmstate.backends.cpu.weights.packer import Summary, Trailer
from warmstate.backends.matrix import Bytes
from warmstate.system import build_cache
from warmstate.system.files import new_file
from warmstate.system.memory import Reservation, advise_huge_pages

CHECKSUM_BYTES = 16
WRITE_BYTES = 8 << 20  # large, aligned writes let the page cache use huge pages
CHECK_BYTES = 64 << 20

# pack(write) writes the panels, and returns what follows them.
Pack = Callable[[Callable[[Bytes], object]], Trailer]


@dataclass(frozen=True)
class PackedWeights:
    panels: Bytes
    trailer: Trailer
    file: BinaryIO | None = None
    file_state: tuple[int, int] = (0, 0)

    @property
    def changed(self) -> bool:
        """A write to the file would show through the mapping."""
        return self.file is not None and _state(self.file) != self.file_state

    def close(self) -> None:
        if self.file:
            self.file.close()


def _state(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def write_packed(path: Path, pack: Pack) -> None:
    checksum = xxhash.xxh3_128()
    pending = bytearray()
    with new_file(path) as file:

        def write(piece: Bytes) -> None:
            checksum.update(piece.data)
            pending.extend(piece.data)
            while len(pending) >= WRITE_BYTES:
                file.write(memoryview(pending)[:WRITE_BYTES])
                del pending[:WRITE_BYTES]

        trailer = pack(write)
        ends = []
        for part in (trailer.strays, trailer.row_checksums.view(np.uint8)):
            ends.append(file.tell() + len(pending))
            write(part)
        text = json.dumps({"ends": ends, "summary": asdict(trailer.summary)}).encode()
        write(np.frombuffer(text + len(text).to_bytes(8, "little"), np.uint8))
        file.write(pending + checksum.digest())


def read_packed(path: Path, advance: Callable[[int], object]) -> PackedWeights | None:
    """None if it is damaged. Checking it also brings it into memory, ahead of the first request."""
    with contextlib.ExitStack() as closing:
        file = closing.enter_context(build_cache.open_in_use(path))
        state = _state(file)
        if state[0] <= CHECKSUM_BYTES:
            return None
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        advise_huge_pages(mapping)
        content = np.frombuffer(mapping, np.uint8)[:-CHECKSUM_BYTES]
        checksum = xxhash.xxh3_128()
        for start in range(0, len(content), CHECK_BYTES):
            piece = content[start : start + CHECK_BYTES]
            checksum.update(piece.data)
            advance(len(piece))
        if checksum.digest() != mapping[-CHECKSUM_BYTES:]:
            return None
        closing.pop_all()
    text_start = len(content) - 8 - int.from_bytes(content[-8:].tobytes(), "little")
    described = json.loads(content[text_start:-8].tobytes())
    panels, strays, checksums = np.split(content[:text_start], described["ends"])
    trailer = Trailer(strays, checksums.view(np.uint64), Summary(**described["summary"]))
    return PackedWeights(panels, trailer, file, state)


def pack_in_memory(pack: Pack, most_bytes: int) -> PackedWeights:
    memory = Reservation(most_bytes, huge_pages=True)  # only what is written becomes resident
    memory.commit(most_bytes)
    end = 0

    def write(piece: Bytes) -> None:
        nonlocal end
        memory.bytes[end : end + piece.nbytes] = np.frombuffer(piece.data, np.uint8)
        end += piece.nbytes

    return PackedWeights(memory.bytes, pack(write))
