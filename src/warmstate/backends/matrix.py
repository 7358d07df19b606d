"""Describes a weight matrix that is still in its file, read a few rows at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray

from warmstate.backends.hadamard import Hadamard
from warmstate.errors import ModelError

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Rows = NDArray[np.int64]
Read = Callable[[Rows], Bytes]  # This maps row numbers to [len(numbers), bytes of a row].
ReadScales = Callable[[Rows], Floats]

FLOAT_TYPES = ("BF16", "F16", "F32")
QUANTISED_TYPES = (
    *("Q1_0", "Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
)
PRISM_TYPES = ("PQ2_0", "PTQ1_0")  # These are ternary, from PrismML's fork of llama.cpp.
# The last two types are our own. Each block of 32 or 128 codes follows its scale, a float32.
FP8_TYPES = ("F8_E4M3", "F8_E4M3_32", "F8_E4M3_128")
MATRIX_TYPES = FLOAT_TYPES + QUANTISED_TYPES + PRISM_TYPES + FP8_TYPES
# In these types a block has one float16 scale, and each weight is that scale times (code - 1).
TERNARY_TYPES = ("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", *PRISM_TYPES)
# A block has so many values and bytes. The gguf package lags llama.cpp.
BLOCK_SIZES = {kind.name: sizes for kind, sizes in GGML_QUANT_SIZES.items()} | {
    "Q2_0": (64, 18),
    "PQ2_0": (128, 34),
    "PTQ1_0": (128, 28),
    "F8_E4M3": (1, 1),
    "F8_E4M3_32": (32, 36),
    "F8_E4M3_128": (128, 132),
}
FP8_IN_HALF = 256  # The bits of an FP8 value, moved into a float16, give a value this many times too small.


def row_bytes(dtype: str, columns: int) -> int:
    """Returns a row's size. Only in safetensors may a row end inside a block, which is then padded."""
    block, size = BLOCK_SIZES[dtype]
    return -(-columns // block) * size


def bit_fields(data: Bytes, run: int, bits: int) -> Bytes:
    """Splits bytes into bit fields. Each run of bytes gives its lowest fields first, then the next ones."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & np.uint8(2**bits - 1)).reshape(len(data), -1)


def _trits(data: Bytes, digits: int) -> Bytes:
    """Reads each byte as a fraction of 256 in base 3. All the first digits come first, then the next ones."""
    remainders = data[:, None] * 3 ** np.arange(digits, dtype=np.uint8)[:, None]
    return np.asarray((remainders > 85).view(np.uint8) + (remainders > 170), np.uint8).reshape(len(data), -1)


def ternary_parts(blocks: Bytes, dtype: str) -> tuple[Bytes, Bytes]:
    """Returns the codes of blocks of a ternary type, and the bytes of each block's scale."""
    if dtype in ("TQ1_0", "PTQ1_0"):
        # A block has two runs of five digits to a byte, and a short one of four.
        run = 32 if dtype == "TQ1_0" else 16
        first, second, third = np.split(blocks[:, :-2], [run, run + run // 2], axis=1)
        return np.hstack([_trits(first, 5), _trits(second, 5), _trits(third, 4)]), blocks[:, -2:]
    if dtype == "TQ2_0":
        return bit_fields(blocks[:, :-2], 32, 2), blocks[:, -2:]
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    codes = bits << 1 if dtype == "Q1_0" else bits[:, ::2] | bits[:, 1::2] << 1
    return np.asarray(codes, np.uint8), blocks[:, :2]


def is_damaged_fp8(data: Bytes, dtype: str) -> bool:
    """Says whether a code is NaN, or a block's scale is not finite."""
    values, size = BLOCK_SIZES[dtype]
    scales, codes = np.split(data.reshape(len(data), -1, size), [size - values], axis=2)
    return bool((codes & 0x7F).max() == 0x7F or not np.isfinite(scales.view(np.float32)).all())


def to_floats(data: Bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype in FLOAT_TYPES:
        return data.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32)
    if dtype == "F8_E4M3":
        halves = (data.view(np.int8).astype(np.int16) << 7 & ~0x4000).view(np.float16)
        return np.where(data & 0x7F == 0x7F, np.float32(np.nan), halves * np.float32(FP8_IN_HALF))
    blocks = data.reshape(-1, BLOCK_SIZES[dtype][1])
    if dtype in FP8_TYPES:
        values = to_floats(blocks[:, 4:], "F8_E4M3") * blocks[:, :4].view(np.float32)
    elif dtype in TERNARY_TYPES:
        codes, scales = ternary_parts(blocks, dtype)
        values = (codes - np.float32(1)) * scales.view(np.float16)
    else:
        values = dequantize(data, GGMLQuantizationType[dtype])
    return np.asarray(values, np.float32).reshape(len(data), -1)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix has one row for each output."""

    name: str
    dtype: str
    rows: int
    columns: int
    read: Read
    scales: ReadScales | None = None  # Each stored row is to be multiplied by its scale.
    hadamard: Hadamard | None = None  # This rotation is folded into the stored rows.

    def floats(self, rows: Rows | None = None) -> Floats:
        """Returns the values that the rows stand for, with their scales applied and no rotation."""
        rows = np.arange(self.rows) if rows is None else rows
        values = to_floats(self.read(rows), self.dtype)[:, : self.columns]
        if self.scales:
            values = values * self.scales(rows)[:, None]
        return self.hadamard.unfold(values) if self.hadamard else values

    def take(self, rows: Rows | range) -> "Matrix":
        chosen = np.asarray(rows, np.int64).ravel()
        whole = self.scales
        scales = (lambda numbers: whole(chosen[numbers])) if whole else None
        return replace(self, rows=len(chosen), read=lambda numbers: self.read(chosen[numbers]), scales=scales)


def stack(parts: Sequence[Matrix]) -> Matrix:
    """Puts matrices of one type and width one below the other."""
    if other := next((each for each in parts if _storage(each) != _storage(parts[0])), None):
        raise ModelError(f"the tensors {parts[0].name} and {other.name} must be stored in the same way")
    starts = np.cumsum([0, *(part.rows for part in parts)])

    def read(readers: Sequence[Callable[[Rows], NDArray[Any]]], numbers: Rows) -> NDArray[Any]:
        owners = np.searchsorted(starts, numbers, side="right") - 1
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        runs = zip(owners[firsts], np.split(numbers, firsts[1:]), strict=True)
        return np.concatenate([readers[owner](run - starts[owner]) for owner, run in runs])

    read_rows = partial(read, [part.read for part in parts])
    read_scales = partial(read, [part.scales for part in parts if part.scales]) if parts[0].scales else None
    return replace(parts[0], rows=int(starts[-1]), read=read_rows, scales=read_scales)


def _storage(matrix: Matrix) -> tuple[object, ...]:
    return matrix.dtype, matrix.scales is None, matrix.hadamard
