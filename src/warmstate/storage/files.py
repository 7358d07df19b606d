"""One cache file: safetensors with a fixed-size header and a checksum over its name and content."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from warmstate.storage.names import HEADER_BYTES

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"

Bytes = NDArray[np.uint8]


class DamagedFileError(Exception):
    pass


def _header(path: Path, kv: Bytes, state: Bytes) -> bytes:
    checksum = xxhash.xxh3_128(f"{path.parent.name}/{path.name}".encode())
    checksum.update(kv.ravel().data)
    checksum.update(state.data)
    header = {
        "__metadata__": {"warmstate_format": str(FORMAT_VERSION), "xxh3_128": checksum.hexdigest()},
        "kv": {"dtype": "U8", "shape": list(kv.shape), "data_offsets": [0, kv.size]},
        "state": {"dtype": "U8", "shape": [state.size], "data_offsets": [kv.size, kv.size + state.size]},
    }
    return (HEADER_BYTES - 8).to_bytes(8, "little") + json.dumps(header).encode().ljust(HEADER_BYTES - 8)


def write_file(path: Path, kv: Bytes, state: Bytes) -> None:
    """Atomic. There is no fsync: a file that a power cut left incomplete fails its checksum."""
    # The safetensors package would copy the state while holding the interpreter's lock, and stall decoding.
    partial = path.with_suffix(PARTIAL_SUFFIX)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_header(path, kv, state))
            file.write(kv.ravel().data)
            file.write(state.data)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def read_file(path: Path) -> tuple[Bytes, Bytes]:
    """KV as [tokens, bytes a token], and the state. Raises OSError or DamagedFileError."""
    content = np.fromfile(path, np.uint8)
    header, body = content[:HEADER_BYTES].tobytes(), content[HEADER_BYTES:]
    try:
        tokens, width = json.loads(header[8:])["kv"]["shape"]
        kv, state = body[: tokens * width].reshape(tokens, width), body[tokens * width :]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError("it is cut short, or its header is damaged") from error
    if header != _header(path, kv, state):
        raise DamagedFileError("its checksum does not match")
    return kv, state
