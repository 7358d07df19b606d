"""Defines what a layer declares, how it is loaded, and how layers read and write the residual stream."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.memory import Shape
from warmstate.backends.ops import Ops, Role, StreamMix, Tensor, Vector, Weight
from warmstate.errors import ModelError
from warmstate.models.formats.tensors import Tensors

# `forward(total, x)` adds a layer's output for the normalised x to the residual stream `total`.
Forward = Callable[[Tensor, Tensor], None]
# `backbone(embedded, all_rows)` gives the final hidden states of every row, or of those that need logits.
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
        """Returns matrices that a file has either under their own names, or stacked in `fused`."""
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
        offset = 0.0 if self.from_gguf else self.norm_offset  # The converter has added it.
        return self.tensors.vector(f"{name}.weight", length) + offset


class Declaration(Protocol):
    """A layer says what it needs from a backend, before any weight is read."""

    @property
    def keeps(self) -> Shape | None:
        """Returns the shape of what the layer carries from one token to the next, if anything."""

    @property
    def ops(self) -> Set[str]:
        """Returns the ops that set the layer apart, as backends/support.py names them."""


class Layer(Declaration, Protocol):
    def load(self, loader: Loader, layer: str) -> Forward:
        """Loads the weights under a name like "layers.7". Ops find the layer's memory by the same name."""


class Residual(NamedTuple):
    add_to: Callable[[Tensor], None]  # This adds the layer's output to the residual stream.
    mixes: bool  # The layer carries something from one token to the next.


def behind_norm(loader: Loader, norm: Vector, forward: Forward, mixes: bool) -> Residual:
    return Residual(lambda total: forward(total, loader.ops.rms_norm(total, norm, loader.eps)), mixes)


def before_norm(loader: Loader, norm: Vector, eps: float, forward: Forward) -> Forward:
    """Normalises a layer's output before it is added to the residual stream."""

    def normed(total: Tensor, x: Tensor) -> None:
        out = loader.ops.zeros(total)
        forward(out, x)
        loader.ops.add(total, loader.ops.rms_norm(out, norm, eps))

    return normed


def with_input(forward: Forward, x: Tensor) -> Residual:
    """Binds a layer to x for one step. x has a row for each token."""
    return Residual(lambda total: forward(total, x), mixes=True)


def run_layers(ops: Ops, layers: Sequence[Residual], total: Tensor, all_rows: bool) -> Tensor:
    last_mixer = max(number for number, layer in enumerate(layers) if layer.mixes)
    for number, layer in enumerate(layers):
        with ops.scope():
            layer.add_to(total)
        if number == last_mixer and not all_rows:
            total = ops.output_rows(total)  # Nothing after it reaches another token.
    return total


def plain_backbone(loader: Loader, layers: Sequence[Residual], norm: Vector) -> Backbone:
    def backbone(embedded: Tensor, all_rows: bool) -> Tensor:
        return loader.ops.rms_norm(run_layers(loader.ops, layers, embedded, all_rows), norm, loader.eps)

    return backbone


class HyperConnection:
    """Hyper-connections make the residual several streams, and each layer reads a gated mean of them."""

    def __init__(self, loader: Loader, name: str, streams: int, rank: int, writes: bool = True) -> None:
        self.loader = loader
        ops, width = loader.ops, streams * loader.hidden
        sizes = {f"{name}.input_mix_weight_down.weight": rank}
        if writes:
            sizes[f"{name}.block_inject_weight.weight"] = streams
        down, *inject = loader.parts(f"{name}.down_inject.weight", sizes, width)
        self.mix = StreamMix(
            streams=streams,
            down=ops.matrix(down),
            up=loader.linear(f"{name}.input_mix_weight_up", width, rank),
            inject=ops.vector(inject[0].floats()) if writes else None,
        )
        self.norm = loader.norm(f"{name}.hc_norm", width)

    def read(self, total: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the layer's input, and each stream's share of its output."""
        ops = self.loader.ops
        return ops.mix_streams(ops.rms_norm(total, self.norm, self.loader.eps, self.loader.hidden), self.mix)

    def around(self, forward: Forward, mixes: bool) -> Residual:
        def add_to(total: Tensor) -> None:
            x, shares = self.read(total)
            out = self.loader.ops.zeros(x)
            forward(out, x)
            self.loader.ops.inject(total, out, shares)

        return Residual(add_to, mixes)
