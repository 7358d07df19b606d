"""A weight matrix that is still in its file, read a few rows at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Rows = NDArray[np.int64]

FLOAT_TYPES = ("BF16", "F16", "F32")
# Q5_0 is what Q4_K_M files use for rows that are no multiple of 256 long.
QUANTISED_TYPES = ("Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")


def row_bytes(dtype: str, columns: int) -> int:
    block, size = GGML_QUANT_SIZES[GGMLQuantizationType[dtype]]
    return columns // block * size


def to_floats(data: Bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype in FLOAT_TYPES:
        return data.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32)
    return np.asarray(dequantize(data, GGMLQuantizationType[dtype]), np.float32)


@dataclass(frozen=True)
class Matrix:
    """[rows, columns]: one row for each output."""

    name: str
    dtype: str
    rows: int
    columns: int
    read: Callable[[Rows], Bytes]  # row numbers -> [len(numbers), row_bytes]

    def floats(self, rows: Rows | None = None) -> Floats:
        return to_floats(self.read(np.arange(self.rows) if rows is None else rows), self.dtype)

    def take(self, rows: Rows | range) -> "Matrix":
        chosen = np.asarray(rows, np.int64).ravel()
        return replace(self, rows=len(chosen), read=lambda numbers: self.read(chosen[numbers]))


def stack(parts: Sequence[Matrix]) -> Matrix:
    """Equal matrices, one below the other."""
    height = parts[0].rows

    def read(numbers: Rows) -> Bytes:
        runs = np.split(numbers, np.flatnonzero(np.diff(numbers // height)) + 1)
        return np.concatenate([parts[run[0] // height].read(run % height) for run in runs])

    return replace(parts[0], rows=height * len(parts), read=read)
