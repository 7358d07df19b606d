"""This module lays packed weights out in memory. The layout is the same on every processor.

A *panel* is 16 outputs, one in each vector lane, for the whole depth. A *block* is four panels.
Two panels are *interleaved*: their *slices* (a few inputs, a group or a header) alternate in memory, since
one stream is read faster than two.

Float formats have 16 values for each input. In BF16 a lane's 32 bits hold two consecutive inputs. BF12 is
described in compact.py; its panel begins with a float32 scale for each output. FP8 may have a float32
scale for each output in a header before every few groups.

Quantised formats give each *group* of 32 inputs its scales and then `bits` vectors of 64 bytes, in which
a lane's four bytes belong to four consecutive inputs: one *step*. `code_fields` says where each step's bits
are. If there are factors, every few groups follow a header of float16 values that multiply their scales.
A weight is unit * scale * (code - offset) - minimum, or unit * scale * table[code].
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from warmstate.backends.matrix import FP8_IN_HALF, Bytes

PANEL = 16
BLOCK = 4 * PANEL
INTERLEAVE = 2
GROUP = 32
STEPS = GROUP // 4
GROUPS_PER_HEADER = 8


@dataclass(frozen=True)
class Format:
    bits: int
    # A scale is a float16, a small integer, four bits beside its minimum's four, or an exponent of two.
    # Groups that share their header's factor have no scale of their own.
    scales: Literal["half", "byte", "nibble", "exponent", "shared"] | None = None
    offset: int = 0
    factors: int = 0  # A header has this many for each output: the scales' factor, then the minimums'.
    groups_per_header: int = GROUPS_PER_HEADER
    has_minimum: bool = False
    scales_per_group: int = 1
    table: tuple[int, ...] = ()
    unit: float = 1.0
    slice_inputs: int = 4
    lead_bytes: int = 0  # These bytes come before a panel's first slice.
    input_scale: float = 1.0  # Inputs are multiplied by this, since the weights are read so much too small.

    @property
    def quantised(self) -> bool:
        return self.scales is not None

    @property
    def scale_bytes(self) -> int:
        if self.scales in (None, "shared"):
            return 0
        if self.scales == "nibble":
            return PANEL * self.scales_per_group
        values = self.scales_per_group + self.has_minimum
        return PANEL * values * (2 if self.scales == "half" else 1)

    @property
    def header_bytes(self) -> int:
        return PANEL * self.factors * (2 if self.quantised else 4)

    @property
    def group_bytes(self) -> int:
        return self.bits * 64 + self.scale_bytes

    def panel_bytes(self, depth: int) -> int:
        groups = -(-depth // GROUP)
        headers = -(-groups // self.groups_per_header)
        return self.lead_bytes + groups * self.group_bytes + headers * self.header_bytes


class Field(NamedTuple):
    """A field is a run of bits that holds a part of a code."""

    vector: int
    position: int  # The bits start here in each byte of that vector.
    width: int
    place: int = 0  # They start here in the code.


def code_fields(bits: int, step: int) -> list[Field]:
    """Returns where a step's codes of 1 to 6 bits are. Codes of eight bits take a vector for each step."""
    if bits == 1:  # The codes are 0 and 2.
        return [Field(0, step, 1, 1)]
    if bits == 2:
        return [Field(step // 4, step % 4 * 2, 2)]
    if bits == 3:  # Six steps lie whole, and two are gathered from the bits left over.
        if step < 6:
            return [Field(step % 3, step // 3 * 3, 3)]
        return [Field(step - 6, 6, 2), Field(2, step, 1, 2)]
    fields = [Field(step % 4, step // 4 * 4, 4)]
    if bits == 5:
        fields.append(Field(4, step, 1, 4))
    if bits == 6:
        fields.append(Field(4 + step // 4, step % 4 * 2, 2, 4))
    return fields


def _signed(*magnitudes: int) -> tuple[int, ...]:
    """Returns a table in which a code's top bit is its sign."""
    return (*magnitudes, *(-value for value in magnitudes))


# The tables are ggml's, as whole numbers.
IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_TABLE = _signed(0, 1, 2, 3, 4, 6, 8, 12)

FORMATS = {
    "BF16": Format(16),
    "BF12": Format(12, slice_inputs=8, lead_bytes=4 * PANEL, input_scale=2.0**80),  # Weights are near 2^-120.
    "BF12_WIDE": Format(16, slice_inputs=8, lead_bytes=4 * PANEL),  # Only scratch memory has it.
    "BF16_SCATTERED": Format(16),  # Attention's values are read where they are stored.
    "INT8": Format(8),  # Attention's keys are transposed. See backends/int8_kv.py.
    "INT8_SCATTERED": Format(8),
    "F16": Format(16),
    "F32": Format(32),
    "F8_E4M3": Format(8, input_scale=FP8_IN_HALF),
    "F8_E4M3_32": Format(8, factors=1, groups_per_header=1, input_scale=FP8_IN_HALF),
    "F8_E4M3_128": Format(8, factors=1, groups_per_header=4, input_scale=FP8_IN_HALF),
    "Q8_0": Format(8, "half"),
    "Q1_0": Format(1, "shared", offset=1, factors=1, groups_per_header=4),
    "Q2_0": Format(2, "shared", offset=1, factors=1, groups_per_header=2),
    "PQ2_0": Format(2, "shared", offset=1, factors=1, groups_per_header=4),
    "TERNARY": Format(2, "half", offset=1),  # This holds any ternary type, with a scale for each group.
    "Q4_0": Format(4, "half", offset=8),
    "Q5_0": Format(5, "half", offset=16),
    "Q4_1": Format(4, "half", has_minimum=True),
    "Q5_1": Format(5, "half", has_minimum=True),
    "Q2_K": Format(2, "nibble", factors=2, has_minimum=True, scales_per_group=2),
    "Q3_K": Format(3, "byte", offset=4, factors=1, scales_per_group=2),
    "Q4_K": Format(4, "byte", factors=2, has_minimum=True),
    "Q5_K": Format(5, "byte", factors=2, has_minimum=True),
    "Q6_K": Format(6, "byte", offset=32, factors=2, scales_per_group=2),
    "IQ4_NL": Format(4, "half", table=IQ4_TABLE),
    "IQ4_XS": Format(4, "byte", factors=1, table=IQ4_TABLE),
    "MXFP4": Format(4, "exponent", table=FP4_TABLE),
    "NVFP4": Format(4, "half", scales_per_group=2, table=FP4_TABLE),
    "IQ3_S": Format(4, "byte", factors=1, table=_signed(1, 3, 5, 7, 9, 11, 13, 15)),
    "IQ3_XXS": Format(4, "byte", factors=1, table=_signed(2, 6, 10, 14, 18, 22, 26, 31), unit=1 / 2),
    "IQ2": Format(3, "byte", factors=1, scales_per_group=2, table=_signed(8, 25, 43, 0), unit=1 / 8),
    "IQ1": Format(3, "byte", factors=1, scales_per_group=2, table=(-7, 1, 9, 0, -9, -1, 7, 0), unit=1 / 8),
}

# These tensor types keep their values in a wider format. Any other has the format of its own name.
WIDENED = {
    **dict.fromkeys(("TQ1_0", "TQ2_0", "PTQ1_0"), "PQ2_0"),
    **dict.fromkeys(("IQ1_S", "IQ1_M"), "IQ1"),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), "IQ2"),
    "IQ3_XXS": "IQ3_XXS",
    "IQ3_S": "IQ3_S",
}


@dataclass(frozen=True)
class Codes:
    """These are the parts of quantised rows. Every field holds raw bytes."""

    codes: Bytes  # The shape is [rows, depth].
    scales: Bytes  # The shape is [rows, groups, bytes], with the scales before the minimum.
    factors: Bytes | None = None  # The shape is [rows, headers, bytes].


def pack_floats(data: Bytes, format_name: str, depth: int) -> Bytes:
    """Rearranges `data`, which has whole blocks of rows and each row's bytes, into panels."""
    layout = FORMATS[format_name]
    factors = None
    if layout.factors:
        blocks = data.reshape(len(data), -1, 4 + GROUP * layout.groups_per_header)
        factors, data = blocks[..., :4], blocks[..., 4:].reshape(len(data), -1)[:, :depth]
    data = np.pad(data, ((0, 0), (0, depth * layout.bits // 8 - data.shape[1])))
    units = data.view({"F16": np.uint16}.get(format_name, np.uint8 if layout.bits == 8 else np.uint32))
    slices = units.reshape(
        len(units) // (INTERLEAVE * PANEL), INTERLEAVE, PANEL, depth // layout.slice_inputs, -1
    )
    # The axes become [pair of panels, slice, panel, unit, lane].
    panels = np.ascontiguousarray(slices.transpose(0, 3, 1, 4, 2)).view(np.uint8)
    if factors is None:
        return panels
    return _with_headers(panels.reshape(len(panels), depth // GROUP, -1), _by_lane(factors, 4), layout)


def pack_codes(parts: Codes, format_name: str) -> Bytes:
    layout = FORMATS[format_name]
    panels = len(parts.codes) // PANEL
    groups = parts.codes.shape[1] // GROUP
    steps = np.ascontiguousarray(parts.codes).view(np.uint32).reshape(panels, PANEL, groups, STEPS)
    vectors = np.ascontiguousarray(steps.transpose(3, 0, 2, 1))  # The axes are [step, panel, group, lane].
    if layout.bits < 8:
        whole = vectors
        vectors = np.zeros((layout.bits, *whole.shape[1:]), np.uint32)
        for step in range(STEPS):
            for field in code_fields(layout.bits, step):
                mask = (2**field.width - 1) * 0x01010101
                vectors[field.vector] |= (whole[step] >> field.place & mask) << field.position
    vectors = np.ascontiguousarray(vectors.transpose(1, 2, 0, 3))
    slices, factors = vectors.view(np.uint8).reshape(panels, groups, -1), parts.factors
    if layout.scales == "shared":
        factors = parts.scales[:, :: layout.groups_per_header]
    else:
        scales = _by_lane(parts.scales, 2 if layout.scales == "half" else 1)
        slices = np.concatenate([scales.reshape(panels, groups, -1), slices], axis=2)
    slices = _interleave(slices)
    return slices if factors is None else _with_headers(slices, _by_lane(factors, 2), layout)


def _with_headers(groups: Bytes, factors: Bytes, layout: Format) -> Bytes:
    """Puts each header before its groups, which are [pairs of panels, groups, bytes]."""
    headers, count = _interleave(factors), layout.groups_per_header
    padding = headers.shape[1] * count - groups.shape[1]
    runs = np.pad(groups, ((0, 0), (0, padding), (0, 0))).reshape(*headers.shape[:2], -1)
    joined = np.concatenate([headers, runs], axis=2).reshape(len(groups), -1)
    return joined[:, : joined.shape[1] - padding * groups.shape[2]]


def _by_lane(values: Bytes, value_bytes: int) -> Bytes:
    """Turns [rows, slices, bytes] into [panels, slices, values, lane, bytes of a value]."""
    rows, slices, _ = values.shape
    return values.reshape(rows // PANEL, PANEL, slices, -1, value_bytes).transpose(0, 2, 3, 1, 4)


def _interleave(slices: Bytes) -> Bytes:
    """Turns [panels, slices, ...] into [panels / INTERLEAVE, slices, bytes]."""
    pairs = len(slices) // INTERLEAVE
    count = slices.shape[1]
    return slices.reshape(pairs, INTERLEAVE, count, -1).transpose(0, 2, 1, 3).reshape(pairs, count, -1)
