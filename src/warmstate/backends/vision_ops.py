"""What a vision tower may ask of a backend. A row is one patch of an image.

An image is encoded alone, and in the same pieces every time, so nothing else can change its bits.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.ops import Origin, Role, Tensor, Vector, Weight

Kept: TypeAlias = Any  # activations that outlive a piece
Heads: TypeAlias = Any  # and so do the queries, keys and values of all rows
Gelu = Literal["none", "gelu", "gelu_tanh"]

MAX_PATCH_HEAD_DIM = 256


@dataclass(frozen=True)
class Affine:
    """A matrix or a norm's weights, with the bias."""

    weight: Weight | Vector
    bias: Vector


class VisionBackend(Protocol):
    def matrix(self, source: Matrix, role: Role = "body") -> Weight:
        """At load."""

    def vector(self, values: Floats) -> Vector:
        """At load."""

    def keep(self, rows: int, width: int) -> Kept: ...

    def heads(self, count: int, head_dim: int, angles: Floats) -> Heads:
        """`angles` is [rows, (cosines, sines), head_dim / 2]."""

    def piece(self) -> AbstractContextManager[None]:
        """The ops inside have run when it ends. Their tensors can be read until the next one begins."""

    def rows(self, kept: Kept, rows: range) -> Tensor:
        """A view."""

    def write(self, kept: Kept, rows: range, values: Floats) -> None:
        """At once, and so before the ops that use those rows."""

    def inputs(self, values: Floats) -> Tensor:
        """Before a piece's other ops."""

    def read(self, x: Tensor) -> Floats: ...

    def layer_norm(self, x: Tensor, norm: Affine, eps: float, joined: int = 1) -> Tensor:
        """Each `joined` rows of the result then lie side by side, as one."""

    def linear(self, x: Tensor, *layers: Affine, activation: Gelu = "none") -> Sequence[Tensor]: ...

    def add_linear(self, total: Tensor, x: Tensor, layer: Affine) -> None: ...

    def store(self, heads: Heads, rows: range, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Rotates q and k."""

    def attend(self, heads: Heads, rows: range) -> Tensor:
        """The queries of these rows, to the keys of all."""

    def finish_loading(self, origin: Origin) -> str: ...

    def progress(self) -> int: ...

    def close(self) -> None: ...
