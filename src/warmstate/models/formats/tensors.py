"""This module reads named tensors from their files, a few rows at a time."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from warmstate.backends.hadamard import Hadamard
from warmstate.backends.matrix import (
    BLOCK_SIZES,
    FLOAT_TYPES,
    MATRIX_TYPES,
    Bytes,
    Floats,
    Matrix,
    Rows,
    row_bytes,
    stack,
    to_floats,
)
from warmstate.backends.ops import Origin
from warmstate.errors import ModelError
from warmstate.system.files import change_time, open_binary, read_at


@dataclass(frozen=True)
class Place:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    name: str  # This is the tensor's name in the file.
    # Each of these tensors has a value for the whole tensor, for each expert, or for each row.
    factors: tuple["Place", ...] = ()
    divisors: tuple["Place", ...] = ()
    block_scales: "BlockScales | None" = None  # If there are any, `offset` locates only the codes.
    hadamard: Hadamard | None = None


@dataclass(frozen=True)
class BlockScales:
    """This tensor has a scale for each block of so many rows and columns of a weight."""

    place: Place
    rows: int
    columns: int


def _parts(place: Place) -> list[Place]:
    block_scales = [place.block_scales.place] if place.block_scales else []
    return [place, *place.factors, *place.divisors, *block_scales]


def check_apart(extents: Iterable[tuple[Place, int]]) -> None:
    """Refuses tensors of one file that share bytes. Each comes with its size."""
    ordered = sorted((each for each in extents if each[1]), key=lambda each: each[0].offset)
    for (first, size), (second, _) in pairwise(ordered):
        if first.offset + size > second.offset:
            raise ModelError(f"{first.path} is damaged: the tensors {first.name} and {second.name} overlap")


def _in_blocks(data: Bytes, size: int) -> Bytes:
    """Cuts each row into blocks of so many bytes, and pads the last with zeros."""
    return np.pad(data, ((0, 0), (0, -data.shape[1] % size))).reshape(len(data), -1, size)


def _in_halves(blocks: Bytes) -> Bytes:
    """Reorders nibbles: a byte holds two neighbours in safetensors, and one of each half-block in GGUF."""
    first, second = np.split(blocks, 2, axis=2)
    return np.stack([first & 15 | second << 4, first >> 4 | second & 240], axis=3).reshape(blocks.shape)


class Tensors:
    """Tensors go by their transformers names, without the `model.` or `language_model.` in front."""

    def __init__(self, places: Mapping[str, Place]) -> None:
        self._places = places
        self._used: set[str] = set()
        self._files: dict[Path, int] = {}
        # Packing reads an expert's rows in many batches, from several threads.
        self._transposed_part = lru_cache(maxsize=2)(self._read_transposed)
        for path in sorted({part.path for place in places.values() for part in _parts(place)}):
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
        is_plain = place.dtype in FLOAT_TYPES and not (place.hadamard or place.factors)
        if place.shape[-1] != columns and not is_plain:
            raise ModelError(
                f"the tensor {name} has rows of {place.shape[-1]}, but the config implies {columns}"
            )
        read = self._reader(place, row_bytes(place.dtype, columns))
        if place.block_scales:
            read = (self._nvfp4_reader if place.dtype == "NVFP4" else self._fp8_reader)(
                place, place.block_scales
            )
        return Matrix(name, place.dtype, rows, columns, read, self._row_scales(place, rows), place.hadamard)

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
        if stored.dtype not in FLOAT_TYPES:
            raise ModelError(f"the tensor {name} is {stored.dtype}, and should be BF16, F16 or F32")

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

        def read(numbers: Rows) -> Bytes:
            parts = [scales(numbers)[..., None], _in_halves(_in_blocks(codes(numbers), 16))]
            return np.concatenate(parts, axis=2).reshape(len(numbers), -1)

        return Matrix(name, "MXFP4", rows, columns, read)

    def integers(self, name: str, length: int) -> list[int]:
        read = self._reader(self._place(name, length, ("I64",)), 8 * length)
        return list(read(np.zeros(1, np.int64)).view("<i8")[0].tolist())

    def vector(self, name: str, length: int) -> Floats:
        return self.matrix(name, 1, length).floats().ravel()

    def _row_scales(self, place: Place, rows: int) -> Floats | None:
        if not place.factors and not place.divisors:
            return None
        scales = np.ones(rows, np.float32)
        for part in (*place.factors, *place.divisors):
            count = math.prod(part.shape)
            if not count or rows % count:
                raise ModelError(
                    f"the {count} scales in {part.name} do not suit the {rows} rows of {place.name}"
                )
            values = self._scale_rows(part, count, np.zeros(1, np.int64)).repeat(rows // count)
            with np.errstate(all="ignore"):
                scales = scales / values if part in place.divisors else scales * values
        if not np.isfinite(scales).all():
            raise ModelError(f"the tensor {place.name} is damaged: its scales are NaN or infinite")
        return scales

    def _scale_rows(self, place: Place, width: int, numbers: Rows) -> Floats:
        if place.dtype in ("U8", "F8_E8M0"):  # MXFP8 stores exponents.
            return np.ldexp(np.float32(1), self._reader(place, width)(numbers).astype(np.int32) - 127)
        if place.dtype not in FLOAT_TYPES:
            raise ModelError(f"the scales {place.name} are {place.dtype}, which is not supported")
        return to_floats(self._reader(place, row_bytes(place.dtype, width))(numbers), place.dtype)

    def _fp8_reader(self, place: Place, scales: BlockScales) -> Callable[[Rows], Bytes]:
        """Returns a reader that puts a copy of its scale before each block of codes."""
        *_, rows, columns = place.shape
        codes, block = self._reader(place, columns), BLOCK_SIZES[place.dtype][0]
        scale_columns = np.arange(0, columns, block) // scales.columns

        def read(numbers: Rows) -> Bytes:
            # Each expert has whole blocks of rows.
            scale_rows = numbers // rows * -(-rows // scales.rows) + numbers % rows // scales.rows
            wanted, places = np.unique(scale_rows, return_inverse=True)
            own = self._scale_rows(scales.place, int(scale_columns[-1]) + 1, wanted)[
                np.ix_(places, scale_columns)
            ]
            blocks = _in_blocks(codes(numbers), block)
            return np.concatenate([own[..., None].view(np.uint8), blocks], axis=2).reshape(len(numbers), -1)

        return read

    def _nvfp4_reader(self, place: Place, scales: BlockScales) -> Callable[[Rows], Bytes]:
        """Returns a reader that gives GGUF's blocks, which have four scales and then 64 codes."""
        codes = self._reader(place, place.shape[-1] // 2)
        own = self._reader(scales.place, scales.place.shape[-1])

        def read(numbers: Rows) -> Bytes:
            runs = _in_halves(_in_blocks(codes(numbers), 8)).reshape(len(numbers), -1)
            parts = [_in_blocks(own(numbers), 4), _in_blocks(runs, 32)]
            return np.concatenate(parts, axis=2).reshape(len(numbers), -1)

        return read

    def _read_transposed(self, matrix: Matrix) -> Bytes:
        values = matrix.read(np.arange(matrix.rows)).view(f"u{row_bytes(matrix.dtype, 1)}")
        return np.ascontiguousarray(values.T).view(np.uint8)

    def _reader(self, place: Place, size: int) -> Callable[[Rows], Bytes]:
        """Returns a function that reads rows of `size` bytes by their numbers."""
        file = self._files[place.path]

        def read(numbers: Rows) -> Bytes:
            data = np.empty((len(numbers), size), np.uint8)
            starts = [0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)]
            for start, stop in pairwise(starts):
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
