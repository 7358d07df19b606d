"""Takes the quantised blocks of GGUF files apart. The block layouts are those of ggml."""

import numpy as np

from warmstate.kernels.cpu.packing import Codes
from warmstate.kernels.matrix import Bytes

BLOCK_BYTES = {"Q8_0": 34, "Q4_0": 18, "Q5_0": 22, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210}


def split_blocks(data: Bytes, dtype: str) -> Codes:
    rows, blocks = len(data), data.reshape(-1, BLOCK_BYTES[dtype])
    factors = None
    if dtype == "Q8_0":
        codes, scales = blocks[:, 2:], blocks[:, :2]
    elif dtype in ("Q4_0", "Q5_0"):
        codes, scales = _fields(blocks[:, -16:], 16, 4), blocks[:, :2]
        if dtype == "Q5_0":
            codes |= np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little") << 4
    elif dtype == "Q6_K":
        codes = _fields(blocks[:, :128], 64, 4)
        codes |= _fields(blocks[:, 128:192], 32, 2) << 4
        scales, factors = blocks[:, 192:208], np.tile(blocks[:, 208:], 2)
    else:
        codes, scales, factors = (
            _fields(blocks[:, -128:], 32, 4),
            _six_bit_pairs(blocks[:, 4:16]),
            blocks[:, :4],
        )
        if dtype == "Q5_K":
            codes |= _fields(blocks[:, 16:48], 32, 1) << 4
    return Codes(
        codes.reshape(rows, -1),
        scales.reshape(rows, -1, 2),
        None if factors is None else factors.reshape(rows, -1, 4),
    )


def _fields(data: Bytes, run: int, bits: int) -> Bytes:
    """Each run of bytes gives its lowest bit fields first, then the next higher ones, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & np.uint8(2**bits - 1)).reshape(len(data), -1)


def _six_bit_pairs(data: Bytes) -> Bytes:
    """12 bytes hold eight scales and eight minimums. Returns [blocks, 8, 2]."""
    scales, minimums, rest = data[:, :4], data[:, 4:8], data[:, 8:]
    both = [
        np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=1),
        np.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], axis=1),
    ]
    return np.stack(both, axis=2).astype(np.uint8)
