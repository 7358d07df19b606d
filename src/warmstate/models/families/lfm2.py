"""LFM2 and 2.5, dense or with experts, have gated short convolutions and some attention layers."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field

from warmstate.models.config import Count, Natural, Positive
from warmstate.models.families.family import Config, Family
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import SIGMOID_ROUTING, GgufLayout
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Layer
from warmstate.models.layers.mlp import DenseMlp, MlpKind, SigmoidMixture
from warmstate.models.layers.recurrent import GatedConvolution

MLP = MlpKind(inputs=("w1", "w3"), output="w2")


class Lfm2Config(Config):
    norm_names: ClassVar[tuple[str, str, str]] = ("operator_norm", "ffn_norm", "embedding_norm")
    recurrent_types: ClassVar[tuple[str, ...]] = ("conv", "linear_attention")

    rms_norm_eps: Annotated[float, Field(ge=0)] = Field(
        1e-5, validation_alias=AliasChoices("norm_eps", "rms_norm_eps")
    )
    intermediate_size: Natural = Field(0, validation_alias=AliasChoices("block_ff_dim", "intermediate_size"))
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    rope_theta: Positive = 1e6
    full_attn_idxs: list[int] | None = None
    conv_L_cache: Annotated[Count, Field(ge=2)] = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive = 1.0
    block_multiple_of: Count = 256
    num_experts: Natural = 0
    num_experts_per_tok: Natural = 0
    moe_intermediate_size: Natural = 0
    num_dense_layers: Natural = 2
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    @property
    def rope_settings(self) -> dict[str, Any]:
        return {"rope_theta": self.rope_theta} | super().rope_settings

    def recurrent_layers(self) -> list[bool]:
        if self.layer_types or self.full_attn_idxs is None:
            return super().recurrent_layers()
        return [layer not in self.full_attn_idxs for layer in range(self.need("num_hidden_layers"))]

    def mixers(self) -> list[Layer]:
        attention = Attention(
            self.attention_shape(), qk_norm=True, output_name="out_proj", norm_name="layernorm"
        )
        convolution = GatedConvolution(self.hidden_size, self.conv_L_cache)
        return [convolution if recurrent else attention for recurrent in self.recurrent_layers()]

    def feed_forward(self, layer: int) -> Layer:
        if not self.num_experts or layer < self.num_dense_layers:
            return DenseMlp(self._mlp_width(), "feed_forward", MLP)
        return SigmoidMixture(
            count=self.num_experts,
            top_k=self.need("num_experts_per_tok"),
            width=self.need("moe_intermediate_size"),
            normalise=self.norm_topk_prob,
            name="feed_forward",
            kind=MLP,
            bias_name="expert_bias" if self.use_expert_bias else None,
            scale=self.routed_scaling_factor,
            sum_offset=1e-6,
        )

    def _mlp_width(self) -> int:
        width = self.need("intermediate_size")
        if self.num_experts or not self.block_auto_adjust_ff_dim:
            return width
        scaled = int(self.block_ffn_dim_multiplier * (2 * width // 3))
        return -(-scaled // self.block_multiple_of) * self.block_multiple_of


def _settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    has_bias = any(name.endswith("exp_probs_b.bias") for name in tensors)
    return {"block_auto_adjust_ff_dim": False, "use_expert_bias": has_bias}


GGUF_SETTINGS = {
    "shortconv.l_cache": "conv_L_cache",
    "leading_dense_block_count": "num_dense_layers",
    "expert_weights_scale": "routed_scaling_factor",
}
GGUF_MLP = {"gate": "w1", "up": "w3", "down": "w2"}
GGUF_NAMES = {
    "token_embd_norm": "embedding_norm",
    "output_norm": "embedding_norm",
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    **{f"ffn_{theirs}": f"feed_forward.{ours}" for theirs, ours in GGUF_MLP.items()},
    **{f"ffn_{theirs}_exps.weight": f"feed_forward.experts.{ours}" for theirs, ours in GGUF_MLP.items()},
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
FAMILY = Family(
    ("lfm2", "lfm2_moe"),
    Lfm2Config,
    GgufLayout(
        {"lfm2": "lfm2", "lfm2moe": "lfm2_moe"},
        GGUF_NAMES,
        GGUF_SETTINGS,
        derive=_settings,
        pre_tokenizer="lfm2",
        neutral=SIGMOID_ROUTING,
    ),
)
