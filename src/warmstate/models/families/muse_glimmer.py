"""Muse Glimmer (text only) has gated attention, mostly in sliding windows. Its full layers have no RoPE."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from warmstate.errors import ModelError
from warmstate.models.config import Count, Natural, Positive
from warmstate.models.families import gemma3
from warmstate.models.families.family import FULL_TYPE, SLIDING_TYPE, Config, Family, OutputNorms, Scales
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout, per_layer
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Backbone, Layer, Loader, plain_backbone

PERIOD = 4  # By default the last layer is full and has no RoPE, and so is every fourth one before it.


class MuseGlimmerConfig(Config):
    norm_offset: ClassVar[float] = 1.0
    norm_names: ClassVar[tuple[str, str, str]] = ("input_layernorm", "pre_feedforward_layernorm", "norm")
    attention_types: ClassVar[tuple[str, ...]] = (FULL_TYPE, SLIDING_TYPE)
    recurrent_types: ClassVar[tuple[str, ...]] = ()

    hidden_act: str = Field("silu", validation_alias="hidden_activation")
    head_dim: Natural = 128
    rms_norm_eps: Annotated[float, Field(ge=0)] = 1e-5
    post_norm_eps: Annotated[float, Field(ge=0)] = 1e-8
    tie_word_embeddings: bool = False
    sliding_window: Count = 2048
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 26**-0.5
    final_logit_softcapping: Annotated[float, Field(ge=0)] = 20.0
    # As in transformers, only the zeros count: they turn RoPE off.
    layer_rope_theta: list[float] | None = None

    @property
    def scales(self) -> Scales:
        return Scales(logits=self.output_multiplier, logit_cap=self.final_logit_softcapping)

    @property
    def output_norms(self) -> OutputNorms:
        return OutputNorms("post_attention_layernorm", "post_feedforward_layernorm", self.post_norm_eps)

    def rotates(self, layer: int) -> bool:
        given = self.layer_rope_theta or self._usual_windows()
        if layer >= len(given):
            raise ModelError("in the model's config, 'layer_rope_theta' must have a value for each layer")
        return bool(given[layer])

    def mixers(self) -> list[Layer]:
        shape = self.attention_shape(self.qk_scale_factor * self.attention_shape().scale)
        full = Attention(
            shape, qk_norm=True, needs_norm_weights=False, gate="channel", interleaved_in_gguf=True
        )
        sliding = replace(full, keeps=replace(shape, window=self.sliding_window))
        windows = self.sliding_layers(PERIOD) if self.layer_types else self._usual_windows()
        return [sliding if slides else full for slides in windows]

    def load_backbone(self, loader: Loader) -> Backbone:
        layers, ones = self.load_layers(loader), loader.ops.vector(np.ones(loader.hidden, np.float32))
        # The last norm alone stores its weight as it is.
        norm = replace(loader, norm_offset=0.0).norm("norm", loader.hidden, self.scales.logits)
        backbone = plain_backbone(loader, layers, norm)
        return lambda embedded, all_rows: backbone(loader.ops.rms_norm(embedded, ones, loader.eps), all_rows)

    def _usual_windows(self) -> list[bool]:
        return [later % PERIOD != 0 for later in reversed(range(len(self.recurrent_layers())))]


def _settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    key = "attention.sliding_window_pattern"
    if isinstance(settings.get(key), list):
        windows = per_layer(settings, key, layers)
    else:
        windows = [(layer + 1) % max(1, settings.typed(key, int, PERIOD)) != 0 for layer in range(layers)]
    return {
        "layer_types": [SLIDING_TYPE if slides else FULL_TYPE for slides in windows],
        "layer_rope_theta": [float(slides) for slides in windows],
        "qk_scale_factor": 1.0,  # The converter has put it into the queries' norm.
        "final_logit_softcapping": settings.get("final_logit_softcapping", 0.0),
    }


GGUF_SETTINGS = {"attention.sliding_window": "sliding_window", "logit_scale": "output_multiplier"}
GGUF_NAMES = {**gemma3.GGUF_NAMES, "attn_gate": "self_attn.gate_proj"}
FAMILY = Family(
    ("muse_glimmer",),
    MuseGlimmerConfig,
    GgufLayout({"muse-glimmer": "muse_glimmer"}, GGUF_NAMES, GGUF_SETTINGS, derive=_settings),
)
