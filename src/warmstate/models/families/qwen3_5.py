"""Qwen3.5 to 3.8, dense or with experts, have Gated DeltaNet with some layers of gated attention."""

from collections.abc import Collection
from typing import Any, ClassVar

from warmstate.models.config import Count, Natural
from warmstate.models.families import qwen3
from warmstate.models.families.family import Family
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout, mlp_names
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Layer
from warmstate.models.layers.mlp import DenseMlp
from warmstate.models.layers.recurrent import DeltaNet


class DeltaNetConfig(qwen3.Qwen3Config):
    """Qwen3.5 shares these settings with Qwen3-Next."""

    norm_offset: ClassVar[float] = 1.0
    tiled_in_gguf: ClassVar[bool] = False

    linear_num_key_heads: Count
    linear_num_value_heads: Count
    linear_key_head_dim: Count
    linear_value_head_dim: Count
    linear_conv_kernel_dim: Count = 4
    full_attention_interval: Count = 4
    shared_expert_intermediate_size: Natural = 0
    norm_topk_prob: bool = True
    partial_rotary_factor: float = 0.25

    @property
    def rope_settings(self) -> dict[str, Any]:
        return {"partial_rotary_factor": self.partial_rotary_factor} | super().rope_settings

    def recurrent_layers(self) -> list[bool]:
        if self.layer_types:
            return super().recurrent_layers()
        numbers = range(1, self.need("num_hidden_layers") + 1)
        return [number % self.full_attention_interval != 0 for number in numbers]

    def mixers(self) -> list[Layer]:
        self.check_multiple("linear_num_value_heads", of="linear_num_key_heads")
        attention = Attention(self.attention_shape(), qk_norm=True, gate="with queries")
        delta_net = DeltaNet(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            tiled_in_gguf=self.tiled_in_gguf,
        )
        return [delta_net if recurrent else attention for recurrent in self.recurrent_layers()]

    @property
    def shared_expert_width(self) -> int:
        return self.need("shared_expert_intermediate_size")


class Qwen35Config(DeltaNetConfig):
    tiled_in_gguf: ClassVar[bool] = True

    def feed_forward(self, layer: int) -> Layer:
        """Qwen3.5, unlike Qwen3-Next, has experts in every layer or in none, and always normalises them."""
        if not self.num_experts:
            return DenseMlp(self.need("intermediate_size"))
        return self.mixture(normalise=True)


def delta_net_settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    heads = max(1, settings.typed("ssm.time_step_rank", int))
    return {"linear_value_head_dim": settings.typed("ssm.inner_size", int) // heads}


GGUF_SETTINGS = {
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
GGUF_NAMES = {
    **qwen3.GGUF_NAMES,
    **mlp_names("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",  # Ollama uses this name.
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
FAMILY = Family(
    ("qwen3_5", "qwen3_5_moe"),
    Qwen35Config,
    GgufLayout(
        {"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"},
        GGUF_NAMES,
        GGUF_SETTINGS,
        derive=delta_net_settings,
        pre_tokenizer="qwen35",
        neutral={"ssm.v_head_reordered": (True,)},
    ),
    sampling={"temperature": 1.0, "top_p": 0.95, "top_k": 20},
)
