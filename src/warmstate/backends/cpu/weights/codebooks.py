"""Widens ggml's codebook types, IQ1 to IQ3, with every value kept.

A block of theirs names *points* of a grid, each four or eight weights long. The weights take only a few
values, so each becomes a code of its own: the rank of its value in the grid, below a top bit for its sign or,
in IQ1, for the direction in which it is shifted. The grids come from the gguf package.
"""

from functools import cache
from typing import Any

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from warmstate.backends.cpu.weights.packing import Codes, bit_fields
from warmstate.backends.matrix import Bytes

Numbers = NDArray[Any]


@cache
def _ranks(dtype: str) -> Bytes:
    """[points, weights of a point]"""
    kind = getattr(quants, dtype)
    kind.init_grid()
    return np.asarray(np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)), np.uint8)


def _codes(dtype: str, points: Numbers, top_bits: Numbers, bits: int) -> Bytes:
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


def iq1_s(blocks: Bytes) -> Codes:
    words = blocks[:, 34:].view(np.uint16)
    points = _joined(blocks[:, 2:34], words[..., None] >> np.array([0, 3, 6, 9], np.uint16) & 7)
    downwards = (words >> 15).astype(np.uint8).repeat(32, axis=1)
    scales = _odd(words >> 12 & 7).repeat(2, axis=1)
    return Codes(_codes("IQ1_S", points, downwards, 3), scales, blocks[:, :2])


def iq1_m(blocks: Bytes) -> Codes:
    nibbles = bit_fields(blocks[:, 32:48], 1, 4)
    words = blocks[:, 48:].view(np.uint16)
    codes = _codes("IQ1_S", _joined(blocks[:, :32], nibbles & 7), (nibbles >> 3).repeat(8, axis=1), 3)
    scales = _odd(words[..., None] >> np.array([0, 3, 6, 9], np.uint16) & 7)
    # The factor is spread over the top four bits of the words.
    factors = np.bitwise_or.reduce(words >> 12 << np.array([0, 4, 8, 12], np.uint16), axis=1, keepdims=True)
    return Codes(codes, scales, factors.view(np.uint8))


def iq2_xxs(blocks: Bytes) -> Codes:
    groups = blocks[:, 2:].reshape(len(blocks), 8, 8)
    signs, scales = _signs_and_scales(groups[..., 4:].view(np.uint32)[..., 0])
    return Codes(_codes("IQ2_XXS", groups[..., :4], signs, 3), scales.repeat(2, axis=1), blocks[:, :2])


def iq2_xs(blocks: Bytes) -> Codes:
    words = blocks[:, 2:66].view(np.uint16)
    codes = _codes("IQ2_XS", words & 511, _signs_with_parity(words >> 9), 3)
    return Codes(codes, _odd(bit_fields(blocks[:, 66:], 1, 4)), blocks[:, :2])


def iq2_s(blocks: Bytes) -> Codes:
    points = _joined(blocks[:, 2:34], bit_fields(blocks[:, 66:74], 1, 2))
    codes = _codes("IQ2_S", points, _signs(blocks[:, 34:66]), 3)
    return Codes(codes, _odd(bit_fields(blocks[:, 74:], 1, 4)), blocks[:, :2])


def iq3_xxs(blocks: Bytes) -> Codes:
    signs, scales = _signs_and_scales(blocks[:, 66:].view(np.uint32))
    return Codes(_codes("IQ3_XXS", blocks[:, 2:66], signs, 4), scales, blocks[:, :2])


def iq3_s(blocks: Bytes) -> Codes:
    points = _joined(blocks[:, 2:66], bit_fields(blocks[:, 66:74], 1, 1))
    codes = _codes("IQ3_S", points, _signs(blocks[:, 74:106]), 4)
    return Codes(codes, _odd(bit_fields(blocks[:, 106:], 1, 4)), blocks[:, :2])
