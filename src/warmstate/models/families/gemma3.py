"""In Gemma 3 (text only), most layers attend in a sliding window, and only the others stretch their RoPE."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from warmstate.models.config import Count, Natural, Positive
from warmstate.models.families.family import FULL_TYPE, SLIDING_TYPE, Config, Family, Scales
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout, per_layer
from warmstate.models.layers.gemma import LayerPlan, gemma_backbone
from warmstate.models.layers.layer import Backbone, Loader
from warmstate.models.layers.rope import Rope

LAYERS_OF_27B = 62


class GemmaConfig(Config):
    """Gemma 3 and Gemma 4 share these settings."""

    activation: ClassVar[str] = "gelu_pytorch_tanh"
    attention_types: ClassVar[tuple[str, ...]] = (FULL_TYPE, SLIDING_TYPE)
    recurrent_types: ClassVar[tuple[str, ...]] = ()

    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    head_dim: Natural = 256
    final_logit_softcapping: float = Field(0.0, ge=0)
    rope_parameters: dict[str, dict[str, Any]] | None = None

    @property
    def scales(self) -> Scales:
        return Scales(embedding=self.hidden_size**0.5, logit_cap=self.final_logit_softcapping)


class Gemma3Config(GemmaConfig):
    """The published configs of the larger models leave out every value that is transformers' default."""

    norm_offset: ClassVar[float] = 1.0

    vocab_size: Natural = 262208
    num_attention_heads: Count = 8
    num_key_value_heads: Natural = 4
    query_pre_attn_scalar: Positive = 256.0
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6
    max_position_embeddings: Count = 131072
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4

    @property
    def rope_settings(self) -> dict[str, Any]:
        usual = {"rope_theta": self.rope_theta, "max_position_embeddings": self.max_position_embeddings}
        return usual | (self.rope_parameters or {}).get(FULL_TYPE, {}) | (self.rope_scaling or {})

    def window_rope(self, rope: Rope) -> Rope:
        given = (self.rope_parameters or {}).get(SLIDING_TYPE, {})
        return Rope.parse({"rope_theta": self.rope_local_base_freq} | given)

    def declarations(self) -> dict[str, LayerPlan]:
        full = self.attention_shape(scale=self.query_pre_attn_scalar**-0.5)
        plans = {}
        for number, slides in enumerate(self.sliding_layers(self.sliding_window_pattern)):
            name, shape = f"layers.{number}", replace(full, window=self.sliding_window if slides else 0)
            plans[name] = LayerPlan(name, shape, name, self.intermediate_size, normalises_values=False)
        return plans

    def load_backbone(self, loader: Loader) -> Backbone:
        self.need("intermediate_size")
        return gemma_backbone(loader, list(self.declarations().values()), self.vocab_size)


def _settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    # No file stores the scale of the queries. As in llama.cpp, the 27B is known by its depth.
    width = settings.typed("attention.key_length", int)
    if layers == LAYERS_OF_27B:
        width = settings.typed("embedding_length", int) // max(1, settings.typed("attention.head_count", int))
    derived: dict[str, Any] = {"query_pre_attn_scalar": width}
    pattern = settings.get("attention.sliding_window_pattern", 6)
    if not (window := settings.get("attention.sliding_window")):
        return derived | {"sliding_window_pattern": 1}
    derived["sliding_window"] = window
    if not isinstance(pattern, list):
        return derived | {"sliding_window_pattern": pattern}
    windows = per_layer(settings, "attention.sliding_window_pattern", layers)
    return derived | {"layer_types": [SLIDING_TYPE if slides else FULL_TYPE for slides in windows]}


GGUF_SETTINGS = {
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
}
GGUF_NAMES = {
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
FAMILY = Family(
    ("gemma3",),
    Gemma3Config,
    GgufLayout({"gemma3": "gemma3"}, GGUF_NAMES, GGUF_SETTINGS, derive=_settings),
    sampling={"temperature": 1.0, "top_p": 0.95, "top_k": 64},
)
