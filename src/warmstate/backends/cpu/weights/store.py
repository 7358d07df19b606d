"""A model's weights are packed once into a file, which is checked and mapped at every start.

The file holds the panels, the trailer's two arrays, a JSON description, that description's length, and a
checksum of all of it. Where no file can be kept, the weights are packed into memory.
"""

import contextlib
import errno
import hashlib
import json
import logging
import mmap
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.threads import Threads
from warmstate.backends.cpu.weights.formats import BLOCK
from warmstate.backends.cpu.weights.layout import Panels, Planned, plan_matrix
from warmstate.backends.cpu.weights.packer import Packer, Summary, Trailer, row_checksums
from warmstate.backends.matrix import FLOAT_TYPES, Bytes, Floats, Matrix, Rows
from warmstate.backends.ops import Origin, Role
from warmstate.errors import ModelError
from warmstate.system import build_cache
from warmstate.system.files import new_file
from warmstate.system.locks import locked_folder
from warmstate.system.memory import Reservation, advise_huge_pages
from warmstate.system.progress import byte_bar
from warmstate.system.sizes import available_memory, format_size, free_disk

log = logging.getLogger("warmstate")

PACKING_VERSION = 3  # Raise this whenever the same source would be packed to other bytes.

CHECKSUM_BYTES = 16
WRITE_BYTES = 8 << 20  # Large, aligned writes let the page cache use huge pages.
CHECK_BYTES = 64 << 20

# pack(write) writes the panels, and returns what follows them.
Pack = Callable[[Callable[[Bytes], object]], Trailer]


@dataclass(frozen=True)
class PackedWeights:
    panels: Bytes
    trailer: Trailer
    file: BinaryIO | None = None
    file_state: tuple[int, int] = (0, 0)

    def close(self) -> None:
        if self.file:
            self.file.close()


def _state(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _write_file(path: Path, pack: Pack) -> None:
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
        for part in (trailer.outliers, trailer.row_checksums.view(np.uint8)):
            ends.append(file.tell() + len(pending))
            write(part)
        text = json.dumps({"ends": ends, "summary": asdict(trailer.summary)}).encode()
        write(np.frombuffer(text + len(text).to_bytes(8, "little"), np.uint8))
        file.write(pending + checksum.digest())


def _read_file(path: Path, advance: Callable[[int], object]) -> PackedWeights | None:
    """Returns None if the file is damaged. The check also pages it in, ahead of the first request."""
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
    panels, outliers, checksums = np.split(content[:text_start], described["ends"])
    trailer = Trailer(outliers, checksums.view(np.uint64), Summary(**described["summary"]))
    return PackedWeights(panels, trailer, file, state)


@dataclass
class Packed:
    """This is a model's handle on one matrix. `panels` is set once the store is open."""

    layout: Planned
    panels: Panels = field(init=False, repr=False, compare=False)

    def first(self, outputs: int) -> "Packed":
        """Returns a matrix of only the first outputs, in the same memory."""
        part = Packed(replace(self.layout, source=replace(self.layout.source, rows=outputs)))
        part.panels = self.panels._replace(blocks=part.layout.blocks)
        return part


class WeightStore:
    def __init__(self, quantize: str | None, compiler: Compiler, threads: Threads, progress: bool) -> None:
        self._quantize = quantize
        self._progress = progress
        self._planned: list[Planned] = []
        self._tables: list[Planned] = []
        self._packed: list[Packed] = []
        self._scales: list[Floats] = []  # Panels point into these.
        self._packer = Packer(self._planned, self._tables, compiler, threads)
        self._weights: PackedWeights | None = None

    def add(self, source: Matrix, role: Role, experts: int) -> Packed:
        self._planned.append(plan_matrix(source, role, experts, self._quantize))
        self._packed.append(Packed(self._planned[-1]))
        return self._packed[-1]

    def add_table(self, source: Matrix) -> Matrix:
        """Returns a table that is not packed. A step needs few rows, so each is checked as it is read."""
        first_row = sum(table.source.rows for table in self._tables)
        self._tables.append(Planned(source, source.dtype, 1))

        def read(rows: Rows) -> Bytes:
            assert self._weights is not None
            data = source.read(rows)
            if not np.array_equal(row_checksums(data), self._weights.trailer.row_checksums[first_row + rows]):
                raise ModelError("the model's files have changed while it was running")
            return data

        return replace(source, read=read)

    @property
    def fell_back_to_bf16(self) -> bool:
        """Says whether a matrix went back to 16 bits, since its outliers would have made it larger."""
        return any(each.layout != planned for each, planned in zip(self._packed, self._planned, strict=True))

    def open(self, origin: Origin, may_grow: bool) -> str:
        """Packs or maps the weights, and returns their digest. `Packer.pack` explains `may_grow`."""
        if self._quantize and any(matrix.source.dtype not in FLOAT_TYPES for matrix in self._planned):
            log.warning("--quantize leaves weights that are already quantised as they are")
        self.close()
        layout = [
            (m.source.name, m.source.dtype, m.source.rows, m.depth, m.format, m.experts)
            for m in self._planned
        ]
        name = hashlib.sha256(repr((PACKING_VERSION, may_grow, origin.paths, layout)).encode()).hexdigest()
        path = build_cache.home() / "weights" / f"{name[:32]}.packed"

        def pack(write: Callable[[Bytes], object]) -> Trailer:
            trailer = self._packer.pack(write, may_grow, self._progress)
            origin.check_unchanged()
            return trailer

        try:
            self._weights = self._reuse(path, origin) or self._rebuild(path, origin, pack)
            self._write_note(path, origin)
        except OSError as error:
            self._weights = self._keep_in_memory(f"{path.parent}: {error.strerror}", pack)
        origin.check_unchanged()
        build_cache.shrink(build_cache.limit_bytes())  # The limit may be lower than at the last start.
        self._place(self._weights)
        return self._weights.trailer.summary.content_digest + self._transforms_digest()

    def check_unchanged(self) -> None:
        """A write to the file would show through the mapping, so every step checks for one."""
        if self._weights and self._weights.file and _state(self._weights.file) != self._weights.file_state:
            raise ModelError("the file of packed weights has changed while the model was running")

    def close(self) -> None:
        if self._weights:
            self._weights.close()
        self._weights = None

    def _transforms_digest(self) -> str:
        """Covers the scales and rotations, which are not packed. It is empty for a model that has none."""
        parts: list[NDArray[Any]] = []
        for number, each in enumerate([*self._planned, *self._tables]):
            if scales := each.source.scales:
                parts += [np.array([number]), scales(np.arange(each.source.rows))]
            if rotation := each.source.hadamard:
                parts += [np.array([number, rotation.block]), rotation.signs, rotation.sources]
        return xxhash.xxh3_128_hexdigest(b"".join(part.tobytes() for part in parts)) if parts else ""

    @property
    def _size(self) -> int:
        return sum(matrix.total_bytes for matrix in self._planned)

    def _reuse(self, path: Path, origin: Origin) -> PackedWeights | None:
        """Returns the file's weights, or removes the file if it is damaged or came from other weights."""
        if not path.exists():
            return None
        with byte_bar("checking weights", path.stat().st_size, self._progress) as bar:
            weights = _read_file(path, bar.update)
        if weights is None:
            log.warning("the packed weights in %s are damaged; packing them again", path)
        elif build_cache.read_note(path).get("stamp") == origin.stamp:
            return weights
        elif weights.trailer.summary.source_digest == self._packer.source_digest():
            return weights  # Only a mode, a time or a setting had changed.
        else:
            weights.close()
            del weights  # Windows deletes no file that is mapped.
        path.unlink(missing_ok=True)
        return None

    def _rebuild(self, path: Path, origin: Origin, pack: Pack) -> PackedWeights:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked_folder(path.parent):  # Replicas that start together pack only once.
            if not path.exists():
                self._make_room(path.parent)
                _write_file(path, pack)
                self._write_note(path, origin)
            if weights := self._reuse(path, origin):
                return weights
        raise OSError(errno.EIO, "what was written does not read back")

    def _write_note(self, path: Path, origin: Origin) -> None:
        label = f"{origin.name} --quantize {self._quantize}" if self._quantize else origin.name
        build_cache.write_note(path, model=label, stamp=origin.stamp)

    def _make_room(self, folder: Path) -> None:
        limit = build_cache.limit_bytes()
        if self._size > limit or build_cache.shrink(limit - self._size) + self._size > limit:
            raise OSError(errno.EDQUOT, f"{build_cache.LIMIT_VARIABLE} allows {format_size(limit)} in all")
        if self._size > (free := free_disk(folder)):
            advice = "`warmstate models prune` clears other models, and WARMSTATE_HOME names another folder"
            raise OSError(errno.ENOSPC, f"the disk has {format_size(free)} free; {advice}")

    def _keep_in_memory(self, cause: str, pack: Pack) -> PackedWeights:
        problem = f"cannot keep {format_size(self._size)} of packed weights in {cause}"
        if self._size > (available := available_memory()):
            raise ModelError(f"{problem}. Nor do they fit the {format_size(available)} of available memory")
        log.warning("%s. Packing them in memory", problem)
        widest = (replace(each, format="BF16") if each.format == "BF12" else each for each in self._planned)
        most_bytes = sum(each.total_bytes for each in widest)
        memory = Reservation(most_bytes, huge_pages=True)  # Only what is written becomes resident.
        memory.commit(most_bytes)
        end = 0

        def write(piece: Bytes) -> None:
            nonlocal end
            memory.bytes[end : end + piece.nbytes] = np.frombuffer(piece.data, np.uint8)
            end += piece.nbytes

        return PackedWeights(memory.bytes, pack(write))

    def _place(self, weights: PackedWeights) -> None:
        address = weights.panels.ctypes.data
        starts = weights.trailer.outliers.ctypes.data
        all_blocks = sum(each.experts * each.blocks for each in self._planned)
        outliers = starts + 8 * (all_blocks + 1)
        for packed, format_name in zip(self._packed, weights.trailer.summary.formats, strict=True):
            layout = packed.layout = replace(packed.layout, format=format_name)
            sizes = layout.panel_bytes, layout.blocks, layout.depth
            packed.panels = Panels(address, *sizes, outliers, starts, self._place_scales(layout))
            address += layout.total_bytes
            starts += 8 * layout.experts * layout.blocks

    def _place_scales(self, layout: Planned) -> int:
        if layout.source.scales is None:
            return 0
        by_expert = layout.source.scales(np.arange(layout.source.rows)).reshape(layout.experts, -1)
        self._scales.append(np.pad(by_expert, ((0, 0), (0, -layout.outputs % BLOCK))))
        return self._scales[-1].ctypes.data
