"""Llama-style models, such as SmolLM2, have only full attention layers."""

from warmstate.models.families.family import Config, Family
from warmstate.models.formats.gguf_layout import GgufLayout
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Layer


class LlamaConfig(Config):
    def mixers(self) -> list[Layer]:
        return self.all_layers(Attention(self.attention_shape(), interleaved_in_gguf=True))


FAMILY = Family(("llama",), LlamaConfig, GgufLayout({"llama": "llama"}))
