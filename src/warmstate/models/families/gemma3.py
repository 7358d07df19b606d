"""Gemma 3, for text: most layers attend in a sliding window, and only the others stretch their RoPE."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import Field

from warmstate.backends.memory import AttentionShape
from warmstate.errors import ModelError
from warmstate.models.config import Count, Natural, Positive
from warmstate.models.families.family import FULL_TYPE, SLIDING_TYPE, Config, Family, Scales
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.block import Backbone, Loader, Mixer, numbered
from warmstate.models.layers.gemma import GemmaLayer, LayerPlan
from warmstate.models.layers.residual import Residual, plain_backbone
from warmstate.models.layers.rope import Rope

LAYERS_OF_27B = 62


class Gemma3Config(Config):
    """The published configs of the larger models leave out every value that is transformers' default."""

    norm_offset: ClassVar[float] = 1.0
    activation: ClassVar[str] = "gelu_pytorch_tanh"
    attention_types: ClassVar[tuple[str, ...]] = (FULL_TYPE, SLIDING_TYPE)
    recurrent_types: ClassVar[tuple[str, ...]] = ()

    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    vocab_size: Natural = 262208
    num_attention_heads: Count = 8
    num_key_value_heads: Natural = 4
    head_dim: Natural = 256
    query_pre_attn_scalar: Positive = 256.0
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6
    final_logit_softcapping: float = Field(0.0, ge=0)
    max_position_embeddings: Count = 131072
    rope_parameters: dict[str, dict[str, Any]] | None = None
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4

    @property
    def scales(self) -> Scales:
        return Scales(embedding=self.hidden_size**0.5, logit_cap=self.final_logit_softcapping)

    @property
    def rope_settings(self) -> dict[str, Any]:
        usual = {"rope_theta": self.rope_theta, "max_position_embeddings": self.max_position_embeddings}
        return usual | (self.rope_parameters or {}).get(FULL_TYPE, {}) | (self.rope_scaling or {})

    def window_rope(self, rope: Rope) -> Rope:
        given = (self.rope_parameters or {}).get(SLIDING_TYPE, {})
        return Rope.parse({"rope_theta": self.rope_local_base_freq} | given)

    def mixers(self) -> list[Mixer]:
        """These give only the sizes, since `load_backbone` makes layers of its own."""
        return [Attention(shape) for shape in self._attention_shapes()]

    def load_backbone(self, loader: Loader) -> Backbone:
        shapes, numbers = self._attention_shapes(), numbered(self.mixers())
        blocks = []
        for index, (shape, number) in enumerate(zip(shapes, numbers, strict=True)):
            plan = LayerPlan(shape, number, self.need("intermediate_size"), normalises_values=False)
            layer = GemmaLayer(loader, f"layers.{index}", plan)
            blocks.append(Residual(partial(layer.attend, held={}), mixes=True))
            blocks.append(Residual(partial(layer.feed_forward, own_input=None), mixes=False))
        return plain_backbone(loader, blocks, loader.norm("norm", loader.hidden))

    def _attention_shapes(self) -> list[AttentionShape]:
        full = self.attention_shape(scale=self.query_pre_attn_scalar**-0.5)
        sliding = replace(full, window=self.sliding_window)
        return [sliding if slides else full for slides in self.sliding_layers(self.sliding_window_pattern)]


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
    if len(pattern) < layers:
        raise ModelError("the GGUF file's attention.sliding_window_pattern does not describe each layer")
    return derived | {"layer_types": [SLIDING_TYPE if slides else FULL_TYPE for slides in pattern[:layers]]}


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
