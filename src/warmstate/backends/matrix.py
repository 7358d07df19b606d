"""Describes a weight matrix that is still in its file, read a few rows at a time."""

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
QUANTISED_TYPES = (
    *("Q1_0", "Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
)
# A block has so many values and bytes. The gguf package lags llama.cpp: it lacks Q2_0 and cannot decode Q1_0.
BLOCK_SIZES = {kind.name: sizes for kind, sizes in GGML_QUANT_SIZES.items()} | {"Q2_0": (64, 18)}


def row_bytes(dtype: str, columns: int) -> int:
    block, size = BLOCK_SIZES[dtype]
    return columns // block * size


def ternary_codes(blocks: Bytes, dtype: str) -> Bytes:
    """Unpacks the codes of Q1_0 or Q2_0. A weight is its block's scale times (code - 1)."""
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return np.asarray(bits << 1 if dtype == "Q1_0" else bits[:, ::2] | bits[:, 1::2] << 1, np.uint8)


def to_floats(data: Bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype in FLOAT_TYPES:
        return data.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32)
    if dtype in ("Q1_0", "Q2_0"):
        blocks = data.reshape(-1, BLOCK_SIZES[dtype][1])
        values = (ternary_codes(blocks, dtype) - np.float32(1)) * blocks[:, :2].view(np.float16)
        return np.asarray(values, np.float32).reshape(len(data), -1)
    return np.asarray(dequantize(data, GGMLQuantizationType[dtype]), np.float32)


@dataclass(frozen=True)
class Matrix:
    """A matrix has one row for each output."""

    name: str
    dtype: str
    rows: int
    columns: int
    read: Callable[[Rows], Bytes]  # This maps row numbers to [len(numbers), row_bytes].

    def floats(self, rows: Rows | None = None) -> Floats:
        return to_floats(self.read(np.arange(self.rows) if rows is None else rows), self.dtype)

    def take(self, rows: Rows | range) -> "Matrix":
        chosen = np.asarray(rows, np.int64).ravel()
        return replace(self, rows=len(chosen), read=lambda numbers: self.read(chosen[numbers]))


def stack(parts: Sequence[Matrix]) -> Matrix:
    """Puts matrices of one type and width one below the other."""
    starts = np.cumsum([0, *(part.rows for part in parts)])

    def read(numbers: Rows) -> Bytes:
        owners = np.searchsorted(starts, numbers, side="right") - 1
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        runs = zip(owners[firsts], np.split(numbers, firsts[1:]), strict=True)
        return np.concatenate([parts[owner].read(run - starts[owner]) for owner, run in runs])

    return replace(parts[0], rows=int(starts[-1]), read=read)
