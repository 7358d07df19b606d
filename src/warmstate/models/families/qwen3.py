"""Qwen3, dense or with experts, has only full attention, with a norm on each query and key head."""

from collections.abc import Collection
from typing import Any

from pydantic import AliasChoices, Field

from warmstate.models.config import Count, Natural
from warmstate.models.families.family import Config, Family
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout, expert_names
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Layer
from warmstate.models.layers.mlp import QwenMixture


class Qwen3Config(Config):
    num_experts: Natural = Field(0, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: Natural = 0
    moe_intermediate_size: Natural = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] = Field(default_factory=list)

    def mixers(self) -> list[Layer]:
        return self.all_layers(Attention(self.attention_shape(), qk_norm=True))

    def feed_forward(self, layer: int) -> Layer:
        if not self.num_experts or (layer + 1) % self.decoder_sparse_step or layer in self.mlp_only_layers:
            return super().feed_forward(layer)
        return self.mixture(self.norm_topk_prob)

    def mixture(self, normalise: bool) -> QwenMixture:
        top_k, width = self.need("num_experts_per_tok"), self.need("moe_intermediate_size")
        return QwenMixture(self.num_experts, top_k, width, normalise, self.shared_expert_width)

    @property
    def shared_expert_width(self) -> int:
        return 0


def mixture_settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    """Derives two settings that llama.cpp's converter omits. It always normalises; Ollama's files say."""
    if not settings.get("expert_count"):
        return {}
    return {
        "norm_topk_prob": settings.get("norm_top_k_prob", True),
        "mlp_only_layers": [layer for layer in range(layers) if f"blk.{layer}.ffn_down.weight" in tensors],
    }


GGUF_NAMES = {
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate_inp": "mlp.gate",
    **expert_names("mlp.experts"),
}
FAMILY = Family(
    ("qwen3", "qwen3_moe"),
    Qwen3Config,
    GgufLayout(
        {"qwen3": "qwen3", "qwen3moe": "qwen3_moe"},
        GGUF_NAMES,
        derive=mixture_settings,
        pre_tokenizer="qwen2",
    ),
    sampling={"temperature": 0.6, "top_p": 0.95, "top_k": 20},
)
