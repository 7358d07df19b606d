"""A model's files: its config, and where each tensor lies."""

import json
import math
import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from warmstate.errors import ModelError
from warmstate.kernels.matrix import FLOAT_TYPES, Bytes, Floats, Matrix, Rows, row_bytes
from warmstate.models.config import read_config, read_json

GGUF_INDEX = "gguf_tensors.json"  # marks a folder that describes a GGUF file
MAX_HEADER_BYTES = 100 << 20


@dataclass(frozen=True)
class Place:
    path: str
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Source:
    """Tensors go by their transformers names, without the `model.` or `model.language_model.` in front."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_config(folder / "config.json")
        self.from_gguf = (folder / GGUF_INDEX).exists()
        self._places: dict[str, Place] = {}
        self._files: dict[str, int] = {}

    def open(self) -> None:
        if self.from_gguf:
            index = read_json(self.folder / GGUF_INDEX)
            self._places = {name: Place(**place) for name, place in index.items()}
        else:
            for path in _weight_files(self.folder):
                self._places |= _read_safetensors_header(path)
        for path_name in sorted({place.path for place in self._places.values()}):
            self._files[path_name] = os.open(path_name, os.O_RDONLY)

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def __contains__(self, name: str) -> bool:
        return name in self._places

    @property
    def identity(self) -> str:
        """Changes whenever a weights file does."""
        return repr([file_identity(Path(path)) for path in self._files])

    @property
    def file_bytes(self) -> int:
        return sum(os.fstat(file).st_size for file in self._files.values())

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        """Leading axes count as rows, so that stacked experts are one tall matrix."""
        place = self._place(name, rows * columns)
        if place.shape[-1] != columns and place.dtype not in FLOAT_TYPES:
            raise ModelError(
                f"the tensor {name} has rows of {place.shape[-1]}, but the config implies {columns}"
            )
        size, file = row_bytes(place.dtype, columns), self._files[place.path]

        def read(numbers: Rows) -> Bytes:
            data = np.empty((len(numbers), size), np.uint8)
            starts = [0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)]
            for start, stop in pairwise(starts):
                run = data[start:stop]
                if os.preadv(file, [run.data], place.offset + int(numbers[start]) * size) != run.nbytes:
                    raise ModelError(f"{place.path} is truncated")
            return data

        return Matrix(name, place.dtype, rows, columns, read)

    def vector(self, name: str, length: int) -> Floats:
        return self.matrix(name, 1, length).floats().ravel()

    def _place(self, name: str, values: int) -> Place:
        if name not in self._places:
            raise ModelError(f"the weights have no tensor {name}")
        place = self._places[name]
        if not self.from_gguf and place.dtype not in FLOAT_TYPES:
            raise ModelError(f"the tensor {name} is {place.dtype}; safetensors must be BF16, F16 or F32")
        if math.prod(place.shape) != values:
            raise ModelError(
                f"the tensor {name} has shape {list(place.shape)}, but the config implies {values} values"
            )
        return place


def file_identity(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
    if files := sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors")):
        return files
    raise ModelError(f"{folder} has no safetensors weights")


def _read_safetensors_header(path: Path) -> dict[str, Place]:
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
            name.removeprefix("model.").removeprefix("language_model."): Place(
                str(path), 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"])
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
