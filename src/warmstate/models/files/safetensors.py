"""Where the tensors of a safetensors folder lie."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from warmstate.errors import ModelError
from warmstate.models.files.json_file import read_json
from warmstate.models.files.tensors import Place

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100 << 20
PREFIX = re.compile(
    r"^(model\.|language_model\.|backbone\.)*"
)  # some trainers add one each time that they save


def weight_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of `names` that hold the weights. The folder need only have the index."""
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
        places |= _read_header(folder / name)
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
        needed = 8 + length + max(entry["data_offsets"][1] for entry in header.values())
        places = {
            PREFIX.sub("", name): Place(
                path, 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"])
            )
            for name, entry in header.items()
        }
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is not a safetensors file: its header is damaged") from error
    if size < needed:
        raise ModelError(f"{path} is truncated: it has {size:,} of {needed:,} bytes")
    return places
