"""Defines what a vision tower may ask of a backend. A row is one patch of an image.

An image is encoded alone, and in the same pieces every time, so nothing else can change its bits.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.ops import Origin, Role, Tensor, Vector, Weight

Kept: TypeAlias = Any  # These activations outlive a piece.
Heads: TypeAlias = Any  # The queries, keys and values of all rows do too.
Gelu = Literal["none", "gelu", "gelu_tanh"]

MAX_PATCH_HEAD_DIM = 256


@dataclass(frozen=True)
class Affine:
    """This pairs a matrix, or a norm's weights, with the bias."""

    weight: Weight | Vector
    bias: Vector


class VisionBackend(Protocol):
    def matrix(self, source: Matrix, role: Role = "body") -> Weight: ...

    def vector(self, values: Floats) -> Vector: ...

    def keep(self, rows: int, width: int) -> Kept: ...

    def heads(self, count: int, head_dim: int, angles: Floats) -> Heads:
        """`angles` is [rows, (cosines, sines), head_dim / 2]."""

    def piece(self) -> AbstractContextManager[None]:
        """Runs the ops inside by the time it ends. Their tensors can be read until the next piece."""

    def rows(self, kept: Kept, rows: range) -> Tensor:
        """Returns a view of these rows."""

    def write(self, kept: Kept, rows: range, values: Floats) -> None:
        """Writes at once, and so before the ops that use those rows."""

    def inputs(self, values: Floats) -> Tensor:
        """Brings values in. Call it before a piece's other ops."""

    def read(self, x: Tensor) -> Floats: ...

    def layer_norm(self, x: Tensor, norm: Affine, eps: float, joined: int = 1) -> Tensor:
        """Normalises each row, and then lays each `joined` rows side by side as one."""

    def linear(self, x: Tensor, *layers: Affine, activation: Gelu = "none") -> Sequence[Tensor]: ...

    def add_linear(self, total: Tensor, x: Tensor, layer: Affine) -> None: ...

    def store(self, heads: Heads, rows: range, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Rotates q and k, and stores them with v."""

    def attend(self, heads: Heads, rows: range) -> Tensor:
        """Lets the queries of these rows attend to the keys of all rows."""

    def finish_loading(self, origin: Origin) -> str: ...

    def progress(self) -> int: ...

    def close(self) -> None: ...
