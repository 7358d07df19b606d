"""How packed weights lie in memory. The layout is the same on every processor.

A *panel* is 16 outputs, one in each vector lane, for the whole depth. A *block* is four panels.
Two panels take turns in memory, by a few inputs, a group or a header: one stream is read faster than two.

Floats: for each input, 16 values. In BF16 a lane's 32 bits hold two consecutive inputs. BF12 is described in
compact.py; its panel begins with a float32 scale for each output.

Quantised: for each *group* of 32 inputs, 32 bytes of scales and then `bits` vectors of 64 bytes, in which
a lane's four bytes belong to four consecutive inputs: one *step*. Up to 6 bits, vector j < 4 holds the low
nibbles of steps j and j + 4, and the vectors after them the high bits. With two-level scales, every eight
groups follow a header of float16 factors. A weight is scale * (code - offset) - minimum.
"""

from dataclasses import dataclass

PANEL = 16
BLOCK = 4 * PANEL
WEAVE = 2
GROUP = 32
GROUPS_PER_HEADER = 8
HEADER_BYTES = 64
SCALE_BYTES = 32

# Packed activations: rows go in tiles. Floats: [depth / 16][tile rows][16].
# Bytes: [group][tile rows] records of 32 codes, the scale, the scaled sum and two int32 offset corrections.
RECORD_BYTES = 48


@dataclass(frozen=True)
class Format:
    bits: int
    quantised: bool = False
    offset: int = 0
    two_level: bool = False
    has_minimum: bool = False
    scales_per_group: int = 1
    turn_inputs: int = 4
    lead_bytes: int = 0

    @property
    def group_bytes(self) -> int:
        return self.bits * 64 + SCALE_BYTES * self.quantised

    def panel_bytes(self, depth: int) -> int:
        groups = -(-depth // GROUP)
        headers = self.two_level * -(-groups // GROUPS_PER_HEADER)
        return self.lead_bytes + groups * self.group_bytes + headers * HEADER_BYTES


FORMATS = {
    "BF16": Format(16),
    "BF12": Format(12, turn_inputs=8, lead_bytes=4 * PANEL),
    "BF12_WIDE": Format(16, turn_inputs=8, lead_bytes=4 * PANEL),  # only ever in scratch memory
    "F16": Format(16),
    "F32": Format(32),
    "Q8_0": Format(8, True),
    "Q4_0": Format(4, True, offset=8),
    "Q5_0": Format(5, True, offset=16),
    "Q4_K": Format(4, True, two_level=True, has_minimum=True),
    "Q5_K": Format(5, True, two_level=True, has_minimum=True),
    "Q6_K": Format(6, True, offset=32, two_level=True, scales_per_group=2),
}
