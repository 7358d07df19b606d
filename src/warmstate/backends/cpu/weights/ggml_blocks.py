"""This module takes the quantised blocks of GGUF files apart. The block layouts are those of ggml.

Each splitter takes [blocks, bytes] and returns the parts of the format that formats.py gives its type.

The codebook types, IQ1 to IQ3, are widened with every value kept. Their blocks name *points* of a grid from
the gguf package, each four or eight weights long. The weights take only a few values, so each becomes a code
of its own: the rank of its value in the grid, below a top bit for its sign or, in IQ1, for the direction in
which it is shifted.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from warmstate.backends.cpu.weights.formats import GROUP, Codes
from warmstate.backends.matrix import BLOCK_SIZES, TERNARY_TYPES, Bytes, bit_fields, ternary_parts

Numbers = NDArray[Any]


@cache
def _ranks(dtype: str) -> Bytes:
    """Returns the rank of each weight of each point in the type's grid."""
    kind = getattr(quants, dtype)
    kind.init_grid()
    return np.asarray(np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)), np.uint8)


def _grid_codes(dtype: str, points: Numbers, top_bits: Numbers, bits: int) -> Bytes:
    ranks = np.take(_ranks(dtype), points, axis=0).reshape(len(points), -1)
    return np.asarray(ranks | (top_bits << (bits - 1)), np.uint8)


def _signs(masks: Numbers) -> Bytes:
    return np.unpackbits(masks, axis=1, bitorder="little")


def _signs_with_parity(masks: Numbers) -> Bytes:
    """Seven signs are stored. The eighth makes the number of minuses even."""
    seven = (masks & 0x7F).astype(np.uint8).reshape(len(masks), -1)
    return _signs(seven | np.bitwise_count(seven) << 7)


def _signs_and_scales(words: Numbers) -> tuple[Bytes, Bytes]:
    """A group's 32 bits hold four times seven signs, and then its scale."""
    masks = words[..., None] >> np.array([0, 7, 14, 21], np.uint32)
    return _signs_with_parity(masks), _odd(words >> 28)


def _odd(scales: Numbers) -> Bytes:
    return np.asarray(2 * scales + 1, np.uint8)


def _joined(low: Bytes, high: Numbers) -> Numbers:
    return np.asarray(low | high.astype(np.uint16).reshape(low.shape) << 8)


def _iq1_s(blocks: Bytes) -> Codes:
    words = blocks[:, 34:].view(np.uint16)
    points = _joined(blocks[:, 2:34], words[..., None] >> np.array([0, 3, 6, 9], np.uint16) & 7)
    downwards = (words >> 15).astype(np.uint8).repeat(32, axis=1)
    scales = _odd(words >> 12 & 7).repeat(2, axis=1)
    return Codes(_grid_codes("IQ1_S", points, downwards, 3), scales, blocks[:, :2])


def _iq1_m(blocks: Bytes) -> Codes:
    nibbles = bit_fields(blocks[:, 32:48], 1, 4)
    words = blocks[:, 48:].view(np.uint16)
    codes = _grid_codes("IQ1_S", _joined(blocks[:, :32], nibbles & 7), (nibbles >> 3).repeat(8, axis=1), 3)
    scales = _odd(words[..., None] >> np.array([0, 3, 6, 9], np.uint16) & 7)
    # The factor is spread over the top four bits of the words.
    factors = np.bitwise_or.reduce(words >> 12 << np.array([0, 4, 8, 12], np.uint16), axis=1, keepdims=True)
    return Codes(codes, scales, factors.view(np.uint8))


def _iq2_xxs(blocks: Bytes) -> Codes:
    groups = blocks[:, 2:].reshape(len(blocks), 8, 8)
    signs, scales = _signs_and_scales(groups[..., 4:].view(np.uint32)[..., 0])
    return Codes(_grid_codes("IQ2_XXS", groups[..., :4], signs, 3), scales.repeat(2, axis=1), blocks[:, :2])


def _iq2_xs(blocks: Bytes) -> Codes:
    words = blocks[:, 2:66].view(np.uint16)
    codes = _grid_codes("IQ2_XS", words & 511, _signs_with_parity(words >> 9), 3)
    return Codes(codes, _odd(bit_fields(blocks[:, 66:], 1, 4)), blocks[:, :2])


def _iq2_s(blocks: Bytes) -> Codes:
    points = _joined(blocks[:, 2:34], bit_fields(blocks[:, 66:74], 1, 2))
    codes = _grid_codes("IQ2_S", points, _signs(blocks[:, 34:66]), 3)
    return Codes(codes, _odd(bit_fields(blocks[:, 74:], 1, 4)), blocks[:, :2])


def _iq3_xxs(blocks: Bytes) -> Codes:
    signs, scales = _signs_and_scales(blocks[:, 66:].view(np.uint32))
    return Codes(_grid_codes("IQ3_XXS", blocks[:, 2:66], signs, 4), scales, blocks[:, :2])


def _iq3_s(blocks: Bytes) -> Codes:
    points = _joined(blocks[:, 2:66], bit_fields(blocks[:, 66:74], 1, 1))
    codes = _grid_codes("IQ3_S", points, _signs(blocks[:, 74:106]), 4)
    return Codes(codes, _odd(bit_fields(blocks[:, 106:], 1, 4)), blocks[:, :2])


def split_blocks(data: Bytes, dtype: str) -> Codes:
    rows = len(data)
    parts = SPLITTERS[dtype](data.reshape(-1, BLOCK_SIZES[dtype][1]))
    codes = parts.codes.reshape(rows, -1)
    scales = parts.scales.reshape(rows, codes.shape[1] // GROUP, -1)
    if parts.factors is None:
        return Codes(codes, scales)
    return Codes(codes, scales, parts.factors.reshape(rows, -1, parts.factors.shape[1]))


def _q8_0(blocks: Bytes) -> Codes:
    return Codes(blocks[:, 2:], blocks[:, :2])


def _nibbles(scale_bytes: int, blocks: Bytes) -> Codes:
    """Splits Q4_0 and its kin, which have scales, perhaps four bytes of fifth bits, and then 32 nibbles."""
    codes = bit_fields(blocks[:, -16:], 16, 4)
    scales = blocks[:, :scale_bytes].copy()
    if (fifth_bits := blocks[:, scale_bytes:-16]).size:
        codes |= np.unpackbits(fifth_bits, axis=1, bitorder="little") << 4
    if scale_bytes == 4:
        scales[:, 3] ^= 0x80  # ggml adds this minimum, and we subtract it.
    return Codes(codes, scales)


def _q2_k(blocks: Bytes) -> Codes:
    return Codes(bit_fields(blocks[:, 16:80], 32, 2), blocks[:, :16], blocks[:, 80:])


def _q3_k(blocks: Bytes) -> Codes:
    codes = bit_fields(blocks[:, 32:96], 32, 2)
    codes |= bit_fields(blocks[:, :32], 32, 1) << 2
    scales = bit_fields(blocks[:, 96:104], 8, 4) | bit_fields(blocks[:, 104:108], 4, 2) << 4
    return Codes(codes, scales - np.uint8(32), blocks[:, 108:])


def _q4_k(blocks: Bytes) -> Codes:
    """Splits Q4_K, and also Q5_K, which has 32 bytes of fifth bits before the nibbles."""
    codes = bit_fields(blocks[:, -128:], 32, 4)
    if (fifth_bits := blocks[:, 16:-128]).size:
        codes |= bit_fields(fifth_bits, 32, 1) << 4
    # Twelve bytes hold eight scales and eight minimums of six bits.
    scales = blocks[:, 4:8]
    minimums = blocks[:, 8:12]
    rest = blocks[:, 12:16]
    both = [
        np.concatenate([scales & 63, (rest & 15) | (scales >> 6 << 4)], axis=1),
        np.concatenate([minimums & 63, (rest >> 4) | (minimums >> 6 << 4)], axis=1),
    ]
    return Codes(codes, np.stack(both, axis=2).astype(np.uint8), blocks[:, :4])


def _q6_k(blocks: Bytes) -> Codes:
    codes = bit_fields(blocks[:, :128], 64, 4)
    codes |= bit_fields(blocks[:, 128:192], 32, 2) << 4
    return Codes(codes, blocks[:, 192:208], np.tile(blocks[:, 208:], 2))


def _iq4_xs(blocks: Bytes) -> Codes:
    scales = bit_fields(blocks[:, 4:8], 1, 4) | bit_fields(blocks[:, 2:4], 1, 2) << 4
    return Codes(bit_fields(blocks[:, 8:], 16, 4), scales - np.uint8(32), blocks[:, :2])


def _nvfp4(blocks: Bytes) -> Codes:
    scales = quants.NVFP4.ue4m3_to_fp32(blocks[:, :4]).astype(np.float16)  # A float16 holds each exactly.
    return Codes(bit_fields(blocks[:, 4:], 8, 4), scales.view(np.uint8))


def _ternary(dtype: str, blocks: Bytes) -> Codes:
    """Gives each group a copy of its block's one scale."""
    codes, scales = ternary_parts(blocks, dtype)
    return Codes(codes, np.tile(scales, codes.shape[1] // GROUP))


SPLITTERS: dict[str, Callable[[Bytes], Codes]] = {
    "Q8_0": _q8_0,
    **dict.fromkeys(("Q4_0", "Q5_0", "IQ4_NL"), partial(_nibbles, 2)),
    **dict.fromkeys(("Q4_1", "Q5_1"), partial(_nibbles, 4)),
    "MXFP4": partial(_nibbles, 1),
    "NVFP4": _nvfp4,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q4_k,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    **{name: partial(_ternary, name) for name in TERNARY_TYPES},
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
