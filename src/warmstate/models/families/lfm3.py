"""LFM3 adds to LFM2 sliding windows, a gate for each attention head, and a norm after each layer's output."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field

from warmstate.models.config import Count, Natural
from warmstate.models.families import lfm2
from warmstate.models.families.family import FULL_TYPE, SLIDING_TYPE, Config, Family, OutputNorms
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout, per_layer
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Layer
from warmstate.models.layers.mlp import DenseMlp
from warmstate.models.layers.recurrent import GatedConvolution
from warmstate.models.layers.rope import Rope

CONVOLUTION_TYPE = "conv"
USUAL_ROPES: dict[str, dict[str, Any]] = {
    SLIDING_TYPE: {"rope_theta": 1e4},
    FULL_TYPE: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


class Lfm3Config(Config):
    norm_names: ClassVar[tuple[str, str, str]] = lfm2.Lfm2Config.norm_names
    attention_types: ClassVar[tuple[str, ...]] = (FULL_TYPE, SLIDING_TYPE)
    recurrent_types: ClassVar[tuple[str, ...]] = (CONVOLUTION_TYPE,)

    rms_norm_eps: Annotated[float, Field(ge=0)] = Field(
        1e-5, validation_alias=AliasChoices("rms_norm_eps", "norm_eps")
    )
    head_dim: Natural = 128
    sliding_window: Count = 256
    conv_L_cache: Annotated[Count, Field(ge=2)] = 7
    use_sandwich_norm: bool = True
    use_attention_gate: bool = True
    rope_parameters: dict[str, dict[str, Any]] | None = None

    @property
    def rope_settings(self) -> dict[str, Any]:
        return (self.rope_parameters or USUAL_ROPES).get(FULL_TYPE, {})

    def window_rope(self, rope: Rope) -> Rope:
        return Rope.parse((self.rope_parameters or USUAL_ROPES).get(SLIDING_TYPE, {}))

    @property
    def output_norms(self) -> OutputNorms | None:
        norms = OutputNorms("post_operator_norm", "post_ffn_norm", self.rms_norm_eps)
        return norms if self.use_sandwich_norm else None

    def mixers(self) -> list[Layer]:
        full = Attention(
            self.attention_shape(), qk_norm=True, gate="head" if self.use_attention_gate else None
        )
        mixers: dict[str, Layer] = {
            FULL_TYPE: full,
            SLIDING_TYPE: replace(full, keeps=replace(full.keeps, window=self.sliding_window)),
            CONVOLUTION_TYPE: GatedConvolution(self.hidden_size, self.conv_L_cache),
        }
        layers = range(len(self.recurrent_layers()))
        return [mixers[kind] for kind in self.layer_types or map(_usual_type, layers)]

    def feed_forward(self, layer: int) -> Layer:
        return DenseMlp(self.need("intermediate_size"), "feed_forward", lfm2.MLP)


def _usual_type(layer: int) -> str:
    if layer % 2 or not layer:
        return CONVOLUTION_TYPE
    return FULL_TYPE if layer % 4 else SLIDING_TYPE


def _settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    keys = "attention.head_count_kv", "attention.sliding_window_pattern"
    kinds = zip(*(per_layer(settings, key, layers) for key in keys), strict=True)
    return {
        "layer_types": [
            (SLIDING_TYPE if slides else FULL_TYPE) if kv_heads else CONVOLUTION_TYPE
            for kv_heads, slides in kinds
        ],
        "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in tensors,
        "use_attention_gate": any(name.endswith(".attn_gate.weight") for name in tensors),
        # The full layers' RoPE is the file's own.
        "rope_parameters": {FULL_TYPE: {}, SLIDING_TYPE: {"rope_theta": settings["rope.freq_base_swa"]}},
    }


GGUF_SETTINGS = {"shortconv.l_cache": "conv_L_cache", "attention.sliding_window": "sliding_window"}
GGUF_NAMES = {
    **lfm2.GGUF_NAMES,
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_gate": "self_attn.gate_proj",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}
FAMILY = Family(
    ("lfm3",),
    Lfm3Config,
    GgufLayout({"lfm3": "lfm3"}, GGUF_NAMES, GGUF_SETTINGS, derive=_settings),
    renames={r"\.g_proj\.": ".gate_proj."},
)
