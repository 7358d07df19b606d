"""This module reads named tensors from their files, a few rows at a time."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from warmstate.backends.matrix import (
    FLOAT_TYPES,
    MATRIX_TYPES,
    Bytes,
    Floats,
    Matrix,
    Read,
    Rows,
    row_bytes,
    stack,
)
from warmstate.backends.ops import Origin
from warmstate.errors import ModelError
from warmstate.models.formats.place import Place
from warmstate.models.formats.scaled_rows import fp8_blocks, mxfp4_blocks, nvfp4_blocks, row_scales
from warmstate.system.files import change_time, open_binary, read_at


class Tensors:
    """Tensors go by their transformers names, without the `model.` or `language_model.` in front."""

    def __init__(self, places: Mapping[str, Place]) -> None:
        self._places = places
        self._used: set[str] = set()
        self._files: dict[Path, int] = {}
        # Packing reads an expert's rows in many batches, from several threads.
        self._transposed_part = lru_cache(maxsize=2)(self._read_transposed)
        for path in sorted({part.path for place in places.values() for part in (place, *place.scale_places)}):
            try:
                self._files[path] = open_binary(path, os.O_RDONLY)
            except OSError as error:
                self.close()
                raise ModelError(f"cannot read {path}: {error.strerror}") from error

    def close(self) -> None:
        self._transposed_part.cache_clear()
        while self._files:
            os.close(self._files.popitem()[1])

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def unread(self) -> dict[str, Place]:
        return {name: place for name, place in self._places.items() if name not in self._used}

    def skip(self, prefix: str) -> None:
        """Marks the tensors with this prefix as read, because the model has no use for them."""
        self._used.update(name for name in self._places if name.startswith(prefix))

    def origin(self, name: str) -> Origin:
        """Returns the files' identity, by which a later change is noticed. Call it before the first read."""
        stamp = self._stamp()

        def check_unchanged() -> None:
            if self._stamp() != stamp:
                raise ModelError(f"{name} changed while it was being read: start again once it is complete")

        return Origin(name, [str(path.resolve()) for path in self._files], stamp, check_unchanged)

    def _stamp(self) -> str:
        # A copy can keep the old size and modification time, but not the time of the last change.
        stamps = []
        for file in self._files.values():
            status = os.fstat(file)
            stamps.append((status.st_ino, status.st_size, status.st_mtime_ns, change_time(file)))
        return repr(stamps)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._places:
            raise ModelError(f"the weights have no tensor {name}")
        return self._places[name].shape

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        """Leading axes count as rows, so that stacked experts are one tall matrix."""
        place = self._place(name, rows * columns)
        is_plain = not (place.hadamard or place.scale_places)
        if place.shape[-1] != columns and not (is_plain and (place.dtype in FLOAT_TYPES or rows == 1)):
            raise ModelError(
                f"the tensor {name} has rows of {place.shape[-1]}, but the config implies {columns}"
            )
        read = self._reader(place, row_bytes(place.dtype, columns))
        if place.block_scales:
            in_blocks = nvfp4_blocks if place.dtype == "NVFP4" else fp8_blocks
            read = in_blocks(self._reader, place, place.block_scales)
        scales = row_scales(self._reader, place, rows)
        return Matrix(name, place.dtype, rows, columns, read, scales, place.hadamard)

    def watched(self, name: str, columns: int) -> Matrix:
        """Returns a matrix that is too large for checksums, so each read checks its file's time instead."""
        matrix, file = self.matrix(name, self.shape(name)[0], columns), self._files[self._places[name].path]
        written = os.fstat(file).st_mtime_ns

        def read(numbers: Rows) -> Bytes:
            data = matrix.read(numbers)
            if os.fstat(file).st_mtime_ns != written:
                raise ModelError("the model's files have changed while it was running")
            return data

        return replace(matrix, read=read)

    def transposed(self, name: str, count: int, rows: int, columns: int) -> Matrix:
        """Returns `count` matrices, one below the other, that the file has as [count, columns, rows]."""
        stored = self.matrix(name, count * columns, rows)
        if stored.dtype not in FLOAT_TYPES or stored.scales or stored.hadamard:
            raise ModelError(f"the tensor {name} is {stored.dtype}, and should be plain BF16, F16 or F32")

        def part(number: int) -> Matrix:
            own = stored.take(range(number * columns, (number + 1) * columns))
            return Matrix(
                name, stored.dtype, rows, columns, lambda wanted: self._transposed_part(own)[wanted]
            )

        return stack([part(number) for number in range(count)])

    def mxfp4(self, name: str, rows: int, columns: int) -> Matrix:
        """Returns an MXFP4 matrix from safetensors that keep codes and scales apart, as gpt-oss's do."""
        blocks = columns // 32
        codes = self._reader(self._place(f"{name}_blocks", rows * blocks * 16, ("U8",)), blocks * 16)
        scales = self._reader(self._place(f"{name}_scales", rows * blocks, ("U8",)), blocks)
        return Matrix(name, "MXFP4", rows, columns, mxfp4_blocks(codes, scales))

    def integers(self, name: str, length: int) -> list[int]:
        read = self._reader(self._place(name, length, ("I64",)), 8 * length)
        return list(read(np.zeros(1, np.int64)).view("<i8")[0].tolist())

    def vector(self, name: str, length: int) -> Floats:
        return self.matrix(name, 1, length).floats().ravel()

    def _read_transposed(self, matrix: Matrix) -> Bytes:
        values = matrix.read(np.arange(matrix.rows)).view(f"u{row_bytes(matrix.dtype, 1)}")
        return np.ascontiguousarray(values.T).view(np.uint8)

    def _reader(self, place: Place, size: int) -> Read:
        """Returns a function that reads rows of `size` bytes by their numbers."""
        file = self._files[place.path]

        def read(numbers: Rows) -> Bytes:
            data = np.empty((len(numbers), size), np.uint8)
            # A lone decode reads one row in each step, for which the search would cost more than the read.
            cuts = (np.flatnonzero(np.diff(numbers) != 1) + 1).tolist() if len(numbers) > 1 else []
            for start, stop in pairwise([0, *cuts, len(numbers)]):
                run = data[start:stop]
                try:
                    length = read_at(file, run.data, place.offset + int(numbers[start]) * size)
                except OSError as error:
                    raise ModelError(f"cannot read {place.path}: {error.strerror}") from error
                if length != run.nbytes:
                    raise ModelError(f"{place.path} is truncated")
            return data

        return read

    def _place(self, name: str, values: int, dtypes: tuple[str, ...] = ()) -> Place:
        if math.prod(shape := self.shape(name)) != values:
            raise ModelError(
                f"the tensor {name} has shape {list(shape)}, but the config implies {values} values"
            )
        place = self._places[name]
        self._used.add(name)
        if place.dtype not in (dtypes or MATRIX_TYPES):
            wanted = dtypes[0] if dtypes else "BF16, F16, F32, F8_E4M3 or NVFP4"
            raise ModelError(f"the tensor {name} is {place.dtype}; safetensors must be {wanted}")
        return place
