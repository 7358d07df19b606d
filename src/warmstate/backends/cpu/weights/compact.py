"""The format BF12 stores bf16 weights in 12 bits each, with every value kept.

Decode waits for memory, so fewer bytes are faster. Nearly all of a row's weights lie within 15 binades of its
largest, so four exponent bits and a power of two for the row hold them exactly. The few smaller ones, the
*outliers*, are stored as zero, listed apart, and added after the product.

A stored weight is a bf16 whose bits 11 to 14 are clear. Three vectors hold six inputs so, and two more in
those bits.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.cpu.runtime.structs import encoding_of, new_table
from warmstate.backends.cpu.weights.formats import BLOCK, FORMATS, INTERLEAVE, PANEL, pack_floats
from warmstate.backends.matrix import Bytes, Matrix, to_floats

INPUT_SCALE = FORMATS["BF12"].input_scale  # This keeps the products normal.
OWN_BITS = 0x87FF
# Each entry locates some of the fourth pair's bits: the vector, their mask, and their shift to the left.
FOURTH_PAIR_BITS = ((0, 0x000F, 11), (1, 0x00F0, 7), (2, 0x0700, 3), (2, 0x8000, -1))
MAX_OUTLIER_SHARE = 0.002  # Normally distributed weights have a tenth of this share.
SAMPLE_ROWS = 16

Halves = NDArray[np.uint16]


class Outlier(NamedTuple):
    """This struct is stored in the packed file, so its fields must not move."""

    output: np.int32  # This counts from the start of the block.
    input: np.int32
    weight: float


OUTLIER_BYTES = encoding_of(Outlier).size_bytes


@dataclass(frozen=True)
class Compacted:
    panels: Bytes
    outliers: NDArray[np.void]  # This is an array of Outlier.
    outliers_per_block: NDArray[np.int64]


def _classify(halves: Halves) -> tuple[Halves, NDArray[np.bool_], NDArray[np.bool_]]:
    """Returns how far each row's exponents are lowered, which weights then fit, and which are outliers."""
    magnitudes = halves & 0x7FFF
    top_exponents = magnitudes.max(axis=1, keepdims=True) >> 7
    lowered = np.maximum(top_exponents, 15) - 15
    fits = magnitudes >= (lowered + 1) << 7
    return lowered, fits, ~fits & (magnitudes != 0)


def suits(source: Matrix) -> bool:
    """Says whether a matrix has few outliers, which are slow. Dead inputs make many, in any few rows."""
    if source.dtype != "BF16" or source.scales:
        return False
    sample = source.read(np.arange(source.rows // 2, source.rows)[:SAMPLE_ROWS])
    return count_outliers(sample) / (len(sample) * source.columns) <= MAX_OUTLIER_SHARE


def count_outliers(data: Bytes) -> int:
    _, _, is_outlier = _classify(data.view(np.uint16))
    return int(np.count_nonzero(is_outlier))


def compact(data: Bytes, depth: int) -> Compacted:
    """Packs `data`, which has whole blocks of rows and each row's bytes, as BF12."""
    halves = np.pad(data.view(np.uint16), ((0, 0), (0, depth - data.shape[1] // 2)))
    lowered, fits, is_outlier = _classify(halves)
    stored = (halves - (lowered << 7)) * fits  # Outliers become zero.
    pairs = stored.view(np.uint32).reshape(len(data), -1, 4)
    for vector, mask, shift in FOURTH_PAIR_BITS:
        bits = pairs[..., 3] & np.uint32(mask * 0x10001)
        pairs[..., vector] |= bits << shift if shift > 0 else bits >> -shift
    words = np.ascontiguousarray(pairs[..., :3]).reshape(len(data), -1).view(np.uint8)
    with np.errstate(over="ignore"):  # An infinite weight rightly makes its output infinite or NaN.
        scales = (np.exp2(lowered.astype(np.float64)) / INPUT_SCALE).astype(np.float32)
    parts = scales.view(np.uint8), pack_floats(words, "BF12", depth)
    panels = np.concatenate([part.reshape(len(data) // (INTERLEAVE * PANEL), -1) for part in parts], axis=1)

    rows, inputs = np.divmod(np.flatnonzero(is_outlier), depth)
    outliers = new_table(Outlier, len(rows))
    outliers["output"] = rows % BLOCK
    outliers["input"] = inputs
    outliers["weight"] = to_floats(halves[rows, inputs].view(np.uint8), "BF16")
    return Compacted(panels, outliers, np.bincount(rows // BLOCK, minlength=len(data) // BLOCK))
