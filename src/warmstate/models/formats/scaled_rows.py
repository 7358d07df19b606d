"""This module reads the rows of a weight whose scales lie in other tensors, as scales.py has found them."""

import math
from collections.abc import Callable

import numpy as np

from warmstate.backends.matrix import (
    BLOCK_SIZES,
    FLOAT_TYPES,
    Bytes,
    Floats,
    Read,
    ReadScales,
    Rows,
    row_bytes,
    to_floats,
)
from warmstate.errors import ModelError
from warmstate.models.formats.place import BlockScales, Place

# reader(place, size) returns a function that reads the tensor's rows of `size` bytes.
Reader = Callable[[Place, int], Read]


def row_scales(reader: Reader, place: Place, rows: int) -> ReadScales | None:
    parts = []
    for part in (*place.factors, *place.divisors):
        count = math.prod(part.shape)
        if not count or rows % count:
            raise ModelError(f"the {count} scales in {part.name} do not suit the {rows} rows of {place.name}")
        (values,) = _scales(reader, part, count, np.zeros(1, np.int64))
        with np.errstate(all="ignore"):
            parts.append(1 / values if part in place.divisors else values)
        if not np.isfinite(parts[-1]).all():
            raise ModelError(f"the tensor {part.name} is damaged: it makes scales that are NaN or infinite")

    def read(numbers: Rows) -> Floats:
        return np.asarray(
            np.prod([each[numbers // (rows // len(each))] for each in parts], axis=0), np.float32
        )

    return read if parts else None


def fp8_blocks(reader: Reader, place: Place, scales: BlockScales) -> Read:
    """Returns a function that reads rows with a copy of its scale before each block of codes."""
    *_, rows, columns = place.shape
    codes, block = reader(place, columns), BLOCK_SIZES[place.dtype][0]
    scale_columns = np.arange(0, columns, block) // scales.columns

    def read(numbers: Rows) -> Bytes:
        # Each expert begins a new block of rows.
        scale_rows = numbers // rows * -(-rows // scales.rows) + numbers % rows // scales.rows
        wanted, places = np.unique(scale_rows, return_inverse=True)
        own = _scales(reader, scales.place, int(scale_columns[-1]) + 1, wanted)[np.ix_(places, scale_columns)]
        return _joined(own[..., None].view(np.uint8), _in_blocks(codes(numbers), block))

    return read


def nvfp4_blocks(reader: Reader, place: Place, scales: BlockScales) -> Read:
    """Returns a function that reads rows as GGUF has them, in blocks of four scales and then 64 codes."""
    codes, own = reader(place, place.shape[-1] // 2), reader(scales.place, scales.place.shape[-1])

    def read(numbers: Rows) -> Bytes:
        reordered = _in_halves(_in_blocks(codes(numbers), 8)).reshape(len(numbers), -1)
        return _joined(_in_blocks(own(numbers), 4), _in_blocks(reordered, 32))

    return read


def mxfp4_blocks(codes: Read, scales: Read) -> Read:
    """Returns a function that reads rows as GGUF has them, in blocks of one scale and then 32 codes."""
    return lambda numbers: _joined(scales(numbers)[..., None], _in_halves(_in_blocks(codes(numbers), 16)))


def _scales(reader: Reader, place: Place, width: int, numbers: Rows) -> Floats:
    if place.dtype in ("U8", "F8_E8M0"):  # MXFP8 stores exponents.
        with np.errstate(over="ignore"):  # An infinite scale is refused where it is used.
            return np.ldexp(np.float32(1), reader(place, width)(numbers).astype(np.int32) - 127)
    if place.dtype not in FLOAT_TYPES:
        raise ModelError(f"the scales {place.name} are {place.dtype}, which is not supported")
    return to_floats(reader(place, row_bytes(place.dtype, width))(numbers), place.dtype)


def _joined(scales: Bytes, codes: Bytes) -> Bytes:
    return np.concatenate([scales, codes], axis=2).reshape(len(codes), -1)


def _in_blocks(data: Bytes, size: int) -> Bytes:
    """Cuts each row into blocks of so many bytes, and pads the last with zeros."""
    return np.pad(data, ((0, 0), (0, -data.shape[1] % size))).reshape(len(data), -1, size)


def _in_halves(blocks: Bytes) -> Bytes:
    """Reorders nibbles: a byte holds two neighbours in safetensors, and one of each half-block in GGUF."""
    first, second = np.split(blocks, 2, axis=2)
    return np.stack([first & 15 | second << 4, first >> 4 | second & 240], axis=3).reshape(blocks.shape)
