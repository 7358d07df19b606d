"""Defines the feed-forward layers: the MLP, gated or not, and the mixtures of experts."""

from dataclasses import dataclass, replace

import numpy as np

from warmstate.backends.activation import SILU, Activation
from warmstate.backends.matrix import Matrix, stack
from warmstate.backends.ops import Experts, Mlp, Tensor
from warmstate.errors import ModelError
from warmstate.models.layers.layer import Forward, Loader

# In these tensors each expert's gate rows are followed by its up rows. Each maps to its down projection.
FUSED_NAMES = {
    "gate_up_proj": "down_proj",
    "input_linear.weight": "output_linear.weight",
    "w13_weight": "w2_weight",
}
INTERLEAVED = "w13_weight"  # In this one, gate rows and up rows take turns.


@dataclass(frozen=True)
class MlpKind:
    activation: Activation = SILU
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")  # An MLP that is not gated has only one.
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
    """Loads an MLP as the file has it: fused, stacked, or a tensor for each projection of each expert."""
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
        if fused == INTERLEAVED:
            rows = rows.reshape(experts, width, 2).swapaxes(1, 2)
        parts = [both.take(rows[:, 0]), both.take(rows[:, 1]), projection(FUSED_NAMES[fused], hidden, width)]
    else:
        parts = [projection(part, width, hidden) for part in kind.inputs]
        parts.append(projection(kind.output, hidden, width))
    gate, *up, down = (loader.ops.matrix(part, experts=experts) for part in parts)
    return Mlp(gate, up[0] if up else None, down, kind.activation)


@dataclass(frozen=True)
class Mixture:
    count: int
    top_k: int
    width: int
    normalise: bool = True
    shared_width: int = 0  # Every token also goes to a shared expert of this width, unless it is 0.
    kind: MlpKind = SWIGLU
    keeps = None

    @property
    def ops(self) -> set[str]:
        return {f"add_experts({self.kind.activation.kind})"}

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise ModelError(f"in the model's config, 'num_experts_per_tok' must be at most {self.count}")


@dataclass(frozen=True)
class QwenMixture(Mixture):
    """Qwen's shared expert is behind a gate."""

    def load(self, loader: Loader, layer: str) -> Forward:
        name = f"{layer}.mlp"
        router = loader.linear(f"{name}.gate", self.count, loader.hidden, "exact")
        shared = gate = None
        if self.shared_width:
            gate = loader.linear(f"{name}.shared_expert_gate", 1, loader.hidden, "exact")
        routed = load_mlp(loader, f"{name}.experts", self.width, self.count)
        if self.shared_width:
            shared = load_mlp(loader, f"{name}.shared_expert", self.shared_width)
        experts = Experts(router, routed, self.top_k, self.normalise, shared, gate)
        return lambda total, x: loader.ops.add_experts(total, x, experts)


@dataclass(frozen=True)
class GraniteMixture(Mixture):
    def load(self, loader: Loader, layer: str) -> Forward:
        name = f"{layer}.block_sparse_moe"
        shared = load_mlp(loader, f"{layer}.shared_mlp", self.shared_width) if self.shared_width else None
        experts_name, router_name = name, f"{name}.router.layer"
        if f"{name}.experts.down_proj" in loader.tensors:  # transformers uses these names in memory.
            experts_name, router_name = f"{name}.experts", f"{name}.router"
        routed = load_mlp(loader, experts_name, self.width, self.count)
        router = loader.linear(router_name, self.count, loader.hidden, "exact")
        experts = Experts(router, routed, self.top_k, self.normalise, shared)
        return lambda total, x: loader.ops.add_experts(total, x, experts, loader.residual_scale)


@dataclass(frozen=True)
class SigmoidMixture(Mixture):
    """The experts' weights are sigmoids, and a bias that balances the load takes part in the choice."""

    name: str = "mlp"
    bias_name: str | None = None
    scale: float = 1.0
    sum_offset: float = 0.0
    latent_width: int = 0  # Unless this is 0, the routed experts work in a space this narrow.

    @property
    def ops(self) -> set[str]:
        return super().ops | {"add_experts(sigmoid routing)"}

    def load(self, loader: Loader, layer: str) -> Forward:
        ops, name = loader.ops, f"{layer}.{self.name}"
        bias = np.zeros(self.count, np.float32)
        if self.bias_name:
            bias = loader.tensors.vector(f"{name}.{self.bias_name}", self.count)
        inner = replace(loader, hidden=self.latent_width or loader.hidden)
        experts = Experts(
            router=loader.linear(f"{name}.gate", self.count, loader.hidden, "exact"),
            routed=load_mlp(inner, f"{name}.experts", self.width, self.count, self.kind),
            top_k=self.top_k,
            normalise=self.normalise,
            choice_bias=ops.vector(bias),
            sum_offset=self.sum_offset,
            scales=ops.vector(np.full(self.count, self.scale, np.float32)),
        )
        shared = None
        if self.shared_width:
            shared = load_mlp(loader, f"{name}.shared_experts", self.shared_width, kind=self.kind)
        if not self.latent_width:
            with_shared = replace(experts, shared=shared)
            return lambda total, x: ops.add_experts(total, x, with_shared)
        narrow = loader.linear(f"{name}.fc1_latent_proj", inner.hidden, loader.hidden)
        widen = loader.linear(f"{name}.fc2_latent_proj", loader.hidden, inner.hidden)

        def forward(total: Tensor, x: Tensor) -> None:
            (latent,) = ops.project(x, narrow)
            out = ops.zeros(latent)
            ops.add_experts(out, latent, experts, routed_by=x)
            ops.add_projection(total, out, widen)
            if shared:
                ops.add_mlp(total, x, shared)

        return forward
