"""The MLP, gated or not."""

from dataclasses import dataclass

import numpy as np

from warmstate.backends.activation import SILU, Activation
from warmstate.backends.matrix import Matrix, stack
from warmstate.backends.ops import Mlp
from warmstate.models.layers.layer import Forward, Loader

# Tensors in which each expert's gate rows are followed by its up rows, and the down projections beside them.
FUSED_NAMES = {"gate_up_proj": "down_proj", "input_linear.weight": "output_linear.weight"}


@dataclass(frozen=True)
class MlpKind:
    activation: Activation = SILU
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")  # only one if it is not gated
    output: str = "down_proj"


SWIGLU = MlpKind()


@dataclass(frozen=True)
class DenseMlp:
    width: int
    name: str = "mlp"
    kind: MlpKind = SWIGLU
    keeps = None

    @property
    def ops(self) -> set[str]:
        return {f"add_mlp({self.kind.activation.kind})"}

    def load(self, loader: Loader, layer: str) -> Forward:
        mlp = load_mlp(loader, f"{layer}.{self.name}", self.width, kind=self.kind)
        return lambda total, x: loader.ops.add_mlp(total, x, mlp, loader.residual_scale)


def load_mlp(loader: Loader, name: str, width: int, experts: int = 1, kind: MlpKind = SWIGLU) -> Mlp:
    """In whichever way the file has it: fused, stacked, or a tensor for each projection of each expert."""
    tensors, hidden = loader.tensors, loader.hidden

    def projection(part: str, rows: int, columns: int) -> Matrix:
        if f"{name}.{part}" in tensors:
            return tensors.matrix(f"{name}.{part}", experts * rows, columns)
        if f"{name}.0.{part}.weight" in tensors:
            return stack([loader.matrix(f"{name}.{each}.{part}", rows, columns) for each in range(experts)])
        return loader.matrix(f"{name}.{part}", experts * rows, columns)

    if fused := next((each for each in FUSED_NAMES if f"{name}.{each}" in tensors), None):
        both = projection(fused, 2 * width, hidden)
        rows = np.arange(both.rows).reshape(experts, 2, width)
        parts = [both.take(rows[:, 0]), both.take(rows[:, 1]), projection(FUSED_NAMES[fused], hidden, width)]
    else:
        parts = [projection(part, width, hidden) for part in kind.inputs]
        parts.append(projection(kind.output, hidden, width))
    gate, *up, down = (loader.ops.matrix(part, experts=experts) for part in parts)
    return Mlp(gate, up[0] if up else None, down, kind.activation)
