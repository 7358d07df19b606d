"""Granite has attention, with an MLP or experts or both. Some Granite 4 models also have Mamba2 layers."""

import math
from collections.abc import Collection
from typing import Any

from pydantic import Field

from warmstate.models.config import Count, Limits, Natural, Positive
from warmstate.models.families.family import Config, Family, Scales
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout, expert_names, mlp_names
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Layer
from warmstate.models.layers.mlp import DenseMlp, GraniteMixture
from warmstate.models.layers.recurrent import Mamba

HYBRID = "granitemoehybrid"


class GraniteConfig(Config):
    model_type: str
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float | None = None
    logits_scaling: Positive = 1.0
    position_embedding_type: str = "nope"
    shared_intermediate_size: Natural = 0
    num_local_experts: Natural = 0
    num_experts_per_tok: Natural = 0
    mamba_n_heads: Natural = 0
    mamba_n_groups: Natural = 0
    mamba_d_state: Natural = 0
    mamba_d_conv: Count = 4
    mamba_expand: Positive = 2.0
    time_step_limit: Limits = Field([0.0, math.inf])

    def mixers(self) -> list[Layer]:
        scale = self.attention_multiplier or (None if self.model_type == HYBRID else 1.0)
        attention = Attention(self.attention_shape(scale), interleaved_in_gguf=True)
        return [self._mamba() if recurrent else attention for recurrent in self.recurrent_layers()]

    def feed_forward(self, layer: int) -> Layer:
        if self.model_type == "granite":
            return super().feed_forward(layer)
        if not self.num_local_experts:
            return DenseMlp(self.need("shared_intermediate_size"), "shared_mlp")
        top_k, width = self.need("num_experts_per_tok"), self.need("intermediate_size")
        return GraniteMixture(self.num_local_experts, top_k, width, True, self.shared_intermediate_size)

    @property
    def scales(self) -> Scales:
        return Scales(self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling)

    def rotates(self, layer: int) -> bool:
        return self.model_type != HYBRID or self.position_embedding_type == "rope"

    def _mamba(self) -> Mamba:
        self.check_multiple("mamba_n_heads", of="mamba_n_groups")
        return Mamba(
            heads=self.need("mamba_n_heads"),
            inner=int(self.mamba_expand * self.hidden_size),
            groups=self.need("mamba_n_groups"),
            state_dim=self.need("mamba_d_state"),
            taps=self.mamba_d_conv,
            dt_limits=(self.time_step_limit[0], self.time_step_limit[1]),
        )


def _settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    # llama.cpp has made this flag the switch for RoPE.
    rotates = settings.typed("rope.scaling.finetuned", bool, True)
    derived: dict[str, Any] = {"position_embedding_type": "rope" if rotates else "nope"}
    if inner := settings.typed("ssm.inner_size", int, 0):
        # Half a channel is added, so that rounding down gives the count back.
        derived["mamba_expand"] = (inner + 0.5) / max(1, settings.typed("embedding_length", int))
    if not settings.get("expert_count") and not settings.get("expert_shared_feed_forward_length"):
        derived["shared_intermediate_size"] = settings["feed_forward_length"]
    return derived


def mamba_names(name: str) -> dict[str, str]:
    parts = {
        "ssm_in": "in_proj",
        "ssm_conv1d": "conv1d",
        "ssm_conv1d.bias": "conv1d.bias",
        "ssm_dt.bias": "dt_bias",
        "ssm_dt": "dt_bias",
        "ssm_a": "A_log",
        "ssm_d": "D",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    }
    return {theirs: f"{name}.{ours}" for theirs, ours in parts.items()}


GGUF_SETTINGS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}
GGUF_NAMES = {
    **mlp_names("shared_mlp"),
    **mlp_names("shared_mlp", "_shexp"),
    **expert_names("block_sparse_moe.experts"),
    "ffn_gate_inp": "block_sparse_moe.router",
    **mamba_names("mamba"),
}
# The converter names a Granite 4 without Mamba2 layers after its forerunners, which compute the same.
ARCHITECTURES = dict.fromkeys(("granitehybrid", "granite", "granitemoe"), HYBRID)
FAMILY = Family(
    (HYBRID, "granite", "granitemoe", "granitemoeshared"),
    GraniteConfig,
    GgufLayout(ARCHITECTURES, GGUF_NAMES, GGUF_SETTINGS, derive=_settings),
)
