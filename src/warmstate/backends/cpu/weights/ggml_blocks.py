"""Takes the quantised blocks of GGUF files apart. The block layouts are those of ggml.

Each function takes [blocks, bytes] and returns the parts of the format that formats.py gives its type.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from gguf.quants import NVFP4

from warmstate.backends.cpu.weights import codebooks
from warmstate.backends.cpu.weights.formats import GROUP
from warmstate.backends.cpu.weights.packing import Codes, bit_fields
from warmstate.backends.matrix import BLOCK_SIZES, Bytes, ternary_codes, to_floats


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
    """Q4_0 and its kin: scales, then four bytes of fifth bits if there are any, then 32 nibbles."""
    codes = bit_fields(blocks[:, -16:], 16, 4)
    scales = blocks[:, :scale_bytes].copy()
    if (fifth_bits := blocks[:, scale_bytes:-16]).size:
        codes |= np.unpackbits(fifth_bits, axis=1, bitorder="little") << 4
    if scale_bytes == 4:
        scales[:, 3] ^= 0x80  # ggml adds this minimum, and we subtract it
    return Codes(codes, scales)


def _q2_k(blocks: Bytes) -> Codes:
    return Codes(bit_fields(blocks[:, 16:80], 32, 2), blocks[:, :16], blocks[:, 80:])


def _q3_k(blocks: Bytes) -> Codes:
    codes = bit_fields(blocks[:, 32:96], 32, 2)
    codes |= bit_fields(blocks[:, :32], 32, 1) << 2
    scales = bit_fields(blocks[:, 96:104], 8, 4) | bit_fields(blocks[:, 104:108], 4, 2) << 4
    return Codes(codes, scales - np.uint8(32), blocks[:, 108:])


def _q4_k(blocks: Bytes) -> Codes:
    """And Q5_K, which has 32 bytes of fifth bits before the nibbles."""
    codes = bit_fields(blocks[:, -128:], 32, 4)
    if (fifth_bits := blocks[:, 16:-128]).size:
        codes |= bit_fields(fifth_bits, 32, 1) << 4
    # 12 bytes hold eight scales and eight minimums of six bits.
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
    scales = NVFP4.ue4m3_to_fp32(blocks[:, :4]).astype(np.float16)  # which holds them all exactly
    return Codes(bit_fields(blocks[:, 4:], 8, 4), scales.view(np.uint8))


def _one_scale(dtype: str, blocks: Bytes) -> Codes:
    """Q1_0 and Q2_0, whose scale comes first and serves several groups."""
    codes = ternary_codes(blocks, dtype)
    return Codes(codes, np.tile(blocks[:, :2], codes.shape[1] // GROUP))


def _ternary(dtype: str, blocks: Bytes) -> Codes:
    """TQ1_0 and TQ2_0, whose scale comes last. With a scale of one, their values are their codes less one."""
    unscaled = blocks.copy()
    unscaled[:, -2:] = np.ones(1, np.float16).view(np.uint8)
    codes = (to_floats(unscaled, dtype) + 1).astype(np.uint8)
    return Codes(codes, np.tile(blocks[:, -2:], codes.shape[1] // GROUP))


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
    **{name: partial(_one_scale, name) for name in ("Q1_0", "Q2_0")},
    **{name: partial(_ternary, name) for name in ("TQ1_0", "TQ2_0")},
    "IQ1_S": codebooks.iq1_s,
    "IQ1_M": codebooks.iq1_m,
    "IQ2_XXS": codebooks.iq2_xxs,
    "IQ2_XS": codebooks.iq2_xs,
    "IQ2_S": codebooks.iq2_s,
    "IQ3_XXS": codebooks.iq3_xxs,
    "IQ3_S": codebooks.iq3_s,
}
