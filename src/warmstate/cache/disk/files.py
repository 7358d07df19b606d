"""A cache file is safetensors, with a fixed-size header and a checksum over its name and content."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from warmstate.cache.disk.names import HEADER_BYTES
from warmstate.system.files import replace_file

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"

Bytes = NDArray[np.uint8]


class DamagedFileError(Exception):
    pass


class Content(NamedTuple):
    kv: Bytes  # Each token has one row.
    state: Bytes
    # These belong to the model's MTP head, if that was loaded. No answer depends on them.
    draft_kv: Bytes | None = None
    draft_state: Bytes | None = None

    def tensors(self) -> dict[str, Bytes]:
        return {name: data for name, data in self._asdict().items() if data is not None}


def _header(path: Path, content: Content) -> bytes:
    checksum = xxhash.xxh3_128(f"{path.parent.name}/{path.name}".encode())
    entries = {}
    offset = 0
    for name, data in content.tensors().items():
        checksum.update(data.ravel().data)
        entries[name] = {"dtype": "U8", "shape": data.shape, "data_offsets": [offset, offset + data.size]}
        offset += data.size
    metadata = {"warmstate_format": str(FORMAT_VERSION), "xxh3_128": checksum.hexdigest()}
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    return (HEADER_BYTES - 8).to_bytes(8, "little") + header.ljust(HEADER_BYTES - 8)


def write_file(path: Path, content: Content) -> None:
    """Writes atomically. There is no fsync, since a file that a power cut left short fails its checksum."""
    # The safetensors package would copy the state while holding the interpreter's lock, and stall decoding.
    partial = path.with_suffix(PARTIAL_SUFFIX)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_header(path, content))
            for data in content.tensors().values():
                file.write(data.ravel().data)
        replace_file(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def read_file(path: Path) -> Content:
    """Raises OSError if the file cannot be read, and DamagedFileError if it is not as it was written."""
    whole = np.fromfile(path, np.uint8)
    header, body = whole[:HEADER_BYTES].tobytes(), whole[HEADER_BYTES:]
    try:
        entries = json.loads(header[8:])
        tensors = {
            name: body[slice(*entries[name]["data_offsets"])].reshape(entries[name]["shape"])
            for name in Content._fields
            if name in entries
        }
        content = Content(**tensors)
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError("it is cut short, or its header is damaged") from error
    if header != _header(path, content) or len(body) != sum(data.size for data in tensors.values()):
        raise DamagedFileError("its checksum does not match")
    return content
