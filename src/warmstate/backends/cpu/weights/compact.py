"""BF12: bf16 weights in 12 bits each, with every value kept.

Decode waits for memory, so fewer bytes are faster. Nearly all of a row's weights lie within 15 binades of its
largest, so four exponent bits and a power of two for the row hold them exactly. The few smaller ones, the
*strays*, are stored as zero, listed apart, and added after the product.

A stored weight is a bf16 whose bits 11 to 14 are clear. Three vectors hold six inputs so, and two more in
those bits.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.cpu.runtime.structs import encoding_of, new_table
from warmstate.backends.cpu.weights.formats import BLOCK, PANEL, WEAVE
from warmstate.backends.cpu.weights.packing import pack_floats
from warmstate.backends.matrix import Bytes, Matrix, to_floats

INPUT_SCALE = 2.0**80  # stored weights are near 2^-120, so inputs are scaled up to keep the products normal
OWN_BITS = 0x87FF
# Where the fourth pair's bits are kept: the vector, their mask, and how far left they are moved.
FOURTH_PAIR_BITS = ((0, 0x000F, 11), (1, 0x00F0, 7), (2, 0x0700, 3), (2, 0x8000, -1))
MAX_STRAY_SHARE = 0.002  # normally distributed weights have a tenth of it
SAMPLE_ROWS = 16

Halves = NDArray[np.uint16]


class Stray(NamedTuple):
    """Part of the packed file."""

    output: np.int32  # within its block
    input: np.int32
    weight: float


STRAY_BYTES = encoding_of(Stray).size_bytes


@dataclass(frozen=True)
class Compacted:
    panels: Bytes
    strays: NDArray[np.void]  # [Stray]
    strays_per_block: NDArray[np.int64]


class _Classified(NamedTuple):
    lowered: Halves  # by how much each row's exponents are
    fits: NDArray[np.bool_]  # which weights then keep an exponent above zero
    is_stray: NDArray[np.bool_]


def _classify(halves: Halves) -> _Classified:
    magnitudes = halves & 0x7FFF
    top_exponents = magnitudes.max(axis=1, keepdims=True) >> 7
    lowered = np.maximum(top_exponents, 15) - 15
    fits = magnitudes >= (lowered + 1) << 7
    return _Classified(lowered, fits, ~fits & (magnitudes != 0))


def suits(source: Matrix) -> bool:
    """Strays are slow. Dead inputs make many, and show in any few rows."""
    if source.dtype != "BF16":
        return False
    rows = np.arange(source.rows // 2, source.rows)[:SAMPLE_ROWS]
    return bool(_classify(source.read(rows).view(np.uint16)).is_stray.mean() <= MAX_STRAY_SHARE)


def count_strays(data: Bytes) -> int:
    return int(np.count_nonzero(_classify(data.view(np.uint16)).is_stray))


def compact(data: Bytes, depth: int) -> Compacted:
    """`data` is [whole blocks of rows, row bytes]."""
    halves = np.pad(data.view(np.uint16), ((0, 0), (0, depth - data.shape[1] // 2)))
    lowered, fits, is_stray = _classify(halves)
    stored = (halves - (lowered << 7)) * fits  # strays become zero
    pairs = stored.view(np.uint32).reshape(len(data), -1, 4)
    for vector, mask, shift in FOURTH_PAIR_BITS:
        bits = pairs[..., 3] & np.uint32(mask * 0x10001)
        pairs[..., vector] |= bits << shift if shift > 0 else bits >> -shift
    words = np.ascontiguousarray(pairs[..., :3]).reshape(len(data), -1).view(np.uint8)
    with np.errstate(over="ignore"):  # an infinite weight makes its output infinite or NaN, as it should
        scales = (np.exp2(lowered.astype(np.float64)) / INPUT_SCALE).astype(np.float32)
    parts = scales.view(np.uint8), pack_floats(words, "BF12", depth)
    panels = np.concatenate([part.reshape(len(data) // (WEAVE * PANEL), -1) for part in parts], axis=1)

    rows, inputs = np.divmod(np.flatnonzero(is_stray), depth)
    strays = new_table(Stray, len(rows))
    strays["output"] = rows % BLOCK
    strays["input"] = inputs
    strays["weight"] = to_floats(halves[rows, inputs].view(np.uint8), "BF16")
    return Compacted(panels, strays, np.bincount(rows // BLOCK, minlength=len(data) // BLOCK))
