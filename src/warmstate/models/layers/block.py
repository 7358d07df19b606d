"""What a block is, and what it is loaded with."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.memory import AttentionShape
from warmstate.backends.ops import Ops, Role, Tensor, Vector, Weight
from warmstate.errors import ModelError
from warmstate.models.formats.tensors import Tensors

# forward(total, x) adds a block's output for the normalised x to the residual stream `total`.
Forward = Callable[[Tensor, Tensor], None]
# backbone(embedded, all_rows) gives what the head takes: for every row, or for those that need logits.
Backbone = Callable[[Tensor, bool], Tensor]


@dataclass(frozen=True)
class Loader:
    tensors: Tensors
    ops: Ops
    hidden: int
    eps: float
    from_gguf: bool
    norm_offset: float
    residual_scale: float

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        if f"{name}.bias" in self.tensors:
            raise ModelError(f"{name} has a bias, which is not supported")
        return self.tensors.matrix(f"{name}.weight", outputs, inputs)

    def linear(self, name: str, outputs: int, inputs: int, role: Role = "body") -> Weight:
        return self.ops.matrix(self.matrix(name, outputs, inputs), role)

    def parts(self, fused: str, rows: Mapping[str, int], columns: int) -> list[Matrix]:
        """Matrices that a file has either under their own names, or one below the other in `fused`."""
        if fused not in self.tensors:
            return [self.tensors.matrix(name, count, columns) for name, count in rows.items()]
        whole, parts, start = self.tensors.matrix(fused, sum(rows.values()), columns), [], 0
        for count in rows.values():
            parts.append(whole.take(range(start, start + count)))
            start += count
        return parts

    def vector(self, name: str, length: int) -> Vector:
        return self.ops.vector(self.tensors.vector(name, length))

    def norm(self, name: str, length: int, scale: float = 1.0) -> Vector:
        return self.ops.vector(self.norm_values(name, length) * scale)

    def norm_values(self, name: str, length: int) -> Floats:
        offset = 0.0 if self.from_gguf else self.norm_offset  # the converter has added it
        return self.tensors.vector(f"{name}.weight", length) + offset


@dataclass(frozen=True)
class StateShape:
    conv_channels: int
    ssm_floats: int


@dataclass(frozen=True)
class HistoryShape:
    """Of a convolution that stands alone."""

    floats: int


class Mixer(Protocol):
    """A block that carries something from one token to the next."""

    @property
    def keeps(self) -> AttentionShape | StateShape | HistoryShape: ...

    def load(self, loader: Loader, layer: str, number: int) -> Forward:
        """`layer` is like "layers.7". `number` counts the earlier mixers with the same kind of memory."""


def numbered(mixers: Iterable[Mixer]) -> list[int]:
    """For each, its `number`."""
    earlier: Counter[object] = Counter()
    numbers = []
    for mixer in mixers:
        kind = (type(mixer.keeps), isinstance(mixer.keeps, AttentionShape) and mixer.keeps.window)
        numbers.append(earlier[kind])
        earlier[kind] += 1
    return numbers


class FeedForward(Protocol):
    def load(self, loader: Loader, layer: str) -> Forward: ...
