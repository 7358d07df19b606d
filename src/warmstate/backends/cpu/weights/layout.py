"""This module chooses each matrix's packed format, and says how large it is and where it lies."""

from dataclasses import dataclass
from typing import NamedTuple

from warmstate.backends.cpu.weights import compact
from warmstate.backends.cpu.weights.formats import BLOCK, FORMATS, GROUP, PANEL, WIDENED
from warmstate.backends.matrix import FLOAT_TYPES, Matrix
from warmstate.backends.ops import Role

QUANTISED_FORMATS = {"int8": {"body": "Q8_0", "head": "Q8_0"}, "int4": {"body": "Q4_K", "head": "Q5_K"}}


class Panels(NamedTuple):
    """This struct tells a kernel where a packed matrix is."""

    address: int
    panel_bytes: int
    blocks: int  # Each expert has this many.
    depth: int
    outliers: int  # This points to the array of compact.Outlier that all matrices share.
    outlier_starts: int  # This points to the index of the first outlier of each of this matrix's blocks.
    scales: int  # This points to a float for each output of each block, or is 0.


@dataclass(frozen=True)
class Planned:
    source: Matrix
    format: str  # BF12 may yet become BF16, once all its rows have been seen.
    experts: int

    @property
    def outputs(self) -> int:
        return self.source.rows // self.experts

    @property
    def blocks(self) -> int:
        return -(-self.outputs // BLOCK)

    @property
    def depth(self) -> int:
        return -(-self.source.columns // GROUP) * GROUP

    @property
    def panel_bytes(self) -> int:
        return FORMATS[self.format].panel_bytes(self.depth)

    @property
    def total_bytes(self) -> int:
        return self.experts * self.blocks * (BLOCK // PANEL) * self.panel_bytes


def plan_matrix(source: Matrix, role: Role, experts: int, quantize: str | None) -> Planned:
    if quantize and role != "exact" and source.dtype in FLOAT_TYPES:
        return Planned(source, QUANTISED_FORMATS[quantize][role], experts)
    if compact.suits(source):
        return Planned(source, "BF12", experts)
    return Planned(source, WIDENED.get(source.dtype, source.dtype), experts)
