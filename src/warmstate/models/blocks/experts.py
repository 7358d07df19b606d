"""Mixtures of experts."""

from dataclasses import dataclass

from warmstate.errors import ModelError
from warmstate.kernels.ops import Experts
from warmstate.models.blocks.block import Forward, Loader
from warmstate.models.blocks.mlp import load_mlp


@dataclass(frozen=True)
class Mixture:
    count: int
    top_k: int
    width: int
    normalise: bool = True
    shared_width: int = 0  # of an expert that every token meets

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise ModelError(f"in the model's config, 'num_experts_per_tok' must be at most {self.count}")


@dataclass(frozen=True)
class QwenMixture(Mixture):
    """Its shared expert is behind a gate."""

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
        if f"{name}.experts.down_proj" in loader.tensors:  # the names that transformers uses in memory
            experts_name, router_name = f"{name}.experts", f"{name}.router"
        routed = load_mlp(loader, experts_name, self.width, self.count)
        router = loader.linear(router_name, self.count, loader.hidden, "exact")
        experts = Experts(router, routed, self.top_k, self.normalise, shared)
        return lambda total, x: loader.ops.add_experts(total, x, experts, loader.residual_scale)
