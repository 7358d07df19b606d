"""A place says where a tensor lies in a model's files, and what else it takes to get its values."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from warmstate.backends.hadamard import Hadamard
from warmstate.errors import ModelError


@dataclass(frozen=True)
class Place:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    name: str  # This is the tensor's name in the file.
    # Each of these tensors has a value for the whole tensor, for each expert, or for each row.
    factors: tuple["Place", ...] = ()
    divisors: tuple["Place", ...] = ()
    block_scales: "BlockScales | None" = None  # If there are any, `offset` locates only the codes.
    hadamard: Hadamard | None = None

    @property
    def scale_places(self) -> list["Place"]:
        return [*self.factors, *self.divisors, *([self.block_scales.place] if self.block_scales else [])]


@dataclass(frozen=True)
class BlockScales:
    """This tensor has a scale for each block of so many rows and columns of a weight."""

    place: Place
    rows: int
    columns: int


def check_apart(extents: Iterable[tuple[Place, int]]) -> None:
    """Refuses tensors of one file that share bytes. Each comes with its size."""
    ordered = sorted((each for each in extents if each[1]), key=lambda each: each[0].offset)
    for (first, size), (second, _) in pairwise(ordered):
        if first.offset + size > second.offset:
            raise ModelError(f"{first.path} is damaged: the tensors {first.name} and {second.name} overlap")
