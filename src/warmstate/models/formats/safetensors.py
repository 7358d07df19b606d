"""This module finds the tensors in a folder of safetensors files."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from warmstate.errors import ModelError
from warmstate.models.formats.json_file import read_json
from warmstate.models.formats.place import Place, check_apart

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100 << 20
VALUE_BYTES = {"U8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "F16": 2, "F32": 4, "I64": 8}
# Some trainers add one more prefix each time that they save.
PREFIX = re.compile(r"^(model\.|language_model\.|backbone\.)*")


def weight_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Returns the names of the files that hold the weights. The folder need only have the index."""
    if (folder / INDEX).exists():
        files = read_json(folder / INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise ModelError(f"{folder / INDEX}: weight_map must give each tensor's file")
        return sorted(set(files.values()))
    found = sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)
    return ["model.safetensors"] if "model.safetensors" in found else found


def read_places(folder: Path) -> dict[str, Place]:
    places: dict[str, Place] = {}
    for name in weight_files(folder, (path.name for path in folder.glob("*.safetensors"))):
        more = _read_header(folder / name)
        if (repeated := places.keys() & more.keys()) and not (folder / INDEX).exists():
            raise ModelError(f"{folder} has the tensor {min(repeated)} twice, once in {name}")
        places |= more
    if not places:
        raise ModelError(f"{folder} has no safetensors weights")
    return places


def _read_header(path: Path) -> dict[str, Place]:
    # The safetensors package cannot hand bf16 to NumPy, and it maps whole files where we read rows.
    try:
        with path.open("rb") as file:
            length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
            if length > MAX_HEADER_BYTES:
                raise ModelError(f"{path} is not a safetensors file")
            if 8 + length > size:
                raise ModelError(f"{path} is truncated: it ends inside its header")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        extents = [_extent(path, 8 + length, name, entry) for name, entry in header.items()]
        needed = max(place.offset + byte_count for place, byte_count in extents)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is not a safetensors file: its header is damaged") from error
    if size < needed:
        raise ModelError(f"{path} is truncated: it has {size:,} of {needed:,} bytes")
    check_apart(extents)
    return {PREFIX.sub("", place.name): place for place, _ in extents}


def _extent(path: Path, data_offset: int, name: str, entry: dict[str, Any]) -> tuple[Place, int]:
    """Returns a tensor's place, and its size in bytes."""
    start, end = entry["data_offsets"]
    place = Place(path, data_offset + start, entry["dtype"], tuple(entry["shape"]), name)
    value_bytes = VALUE_BYTES.get(place.dtype)  # Tensors of other types are never read.
    if start < 0 or (value_bytes and end - start != value_bytes * math.prod(place.shape)):
        raise ModelError(f"{path} is damaged: the bytes of the tensor {name} do not match its shape")
    return place, end - start
