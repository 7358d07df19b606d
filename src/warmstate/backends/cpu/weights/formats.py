"""How packed weights lie in memory. The layout is the same on every processor.

A *panel* is 16 outputs, one in each vector lane, for the whole depth. A *block* is four panels.
Two panels are *woven*: their *slices* (a few inputs, a group or a header) alternate in memory, since one
stream is read faster than two.

Floats: for each input, 16 values. In BF16 a lane's 32 bits hold two consecutive inputs. BF12 is described in
compact.py; its panel begins with a float32 scale for each output.

Quantised: for each *group* of 32 inputs, its scales and then `bits` vectors of 64 bytes, in which a lane's
four bytes belong to four consecutive inputs: one *step*. `code_fields` says where each step's bits are. With
factors, every eight groups follow a header of float16 values that multiply their scales.
A weight is unit * scale * (code - offset) - minimum, or unit * scale * table[code].
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

PANEL = 16
BLOCK = 4 * PANEL
WEAVE = 2
GROUP = 32
STEPS = GROUP // 4
GROUPS_PER_HEADER = 8


@dataclass(frozen=True)
class Format:
    bits: int
    # A scale is a float16, a small integer, four bits beside its minimum's four, or an exponent of two.
    scales: Literal["half", "byte", "nibble", "exponent"] | None = None
    offset: int = 0
    factors: int = 0  # in a header, for each output: the scales' factor, and then the minimums'
    has_minimum: bool = False
    scales_per_group: int = 1
    table: tuple[int, ...] = ()
    unit: float = 1.0
    slice_inputs: int = 4
    lead_bytes: int = 0  # before a panel's first slice

    @property
    def quantised(self) -> bool:
        return self.scales is not None

    @property
    def scale_bytes(self) -> int:
        if self.scales is None:
            return 0
        if self.scales == "nibble":
            return PANEL * self.scales_per_group
        values = self.scales_per_group + 1 if self.has_minimum else self.scales_per_group
        value_bytes = 2 if self.scales == "half" else 1
        return PANEL * values * value_bytes

    @property
    def header_bytes(self) -> int:
        return 2 * PANEL * self.factors

    @property
    def group_bytes(self) -> int:
        return self.bits * 64 + self.scale_bytes

    def panel_bytes(self, depth: int) -> int:
        groups = -(-depth // GROUP)
        headers = -(-groups // GROUPS_PER_HEADER)
        return self.lead_bytes + groups * self.group_bytes + headers * self.header_bytes


class Field(NamedTuple):
    """Some bits of a code."""

    vector: int
    position: int  # in each byte of that vector
    width: int
    place: int = 0  # in the code


def code_fields(bits: int, step: int) -> list[Field]:
    """For codes of 2 to 6 bits. Eight bits take a vector for each step."""
    if bits == 2:
        return [Field(step // 4, step % 4 * 2, 2)]
    if bits == 3:  # six steps lie whole, and two are gathered from the bits left over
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
    """A table in which a code's top bit is its sign."""
    return (*magnitudes, *(-value for value in magnitudes))


# The tables are ggml's, as whole numbers.
IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_TABLE = _signed(0, 1, 2, 3, 4, 6, 8, 12)

FORMATS = {
    "BF16": Format(16),
    "BF12": Format(12, slice_inputs=8, lead_bytes=4 * PANEL),
    "BF12_WIDE": Format(16, slice_inputs=8, lead_bytes=4 * PANEL),  # only ever in scratch memory
    "BF16_SCATTERED": Format(16),  # attention's values, where they are stored
    "INT8": Format(8),  # attention's keys, transposed. See backends/int8_kv.py
    "INT8_SCATTERED": Format(8),
    "F16": Format(16),
    "F32": Format(32),
    "Q8_0": Format(8, "half"),
    "Q2_0": Format(2, "half", offset=1),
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

# Tensor types whose values are kept in a wider format. Any other has the format of its own name.
WIDENED = {
    **dict.fromkeys(("Q1_0", "TQ1_0", "TQ2_0"), "Q2_0"),
    **dict.fromkeys(("IQ1_S", "IQ1_M"), "IQ1"),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), "IQ2"),
    "IQ3_XXS": "IQ3_XXS",
    "IQ3_S": "IQ3_S",
}
