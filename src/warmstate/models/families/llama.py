"""Llama-style models, such as SmolLM2: attention only."""

from warmstate.models.families.family import Config, Family
from warmstate.models.formats.gguf_layout import GgufLayout
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.block import Mixer


class LlamaConfig(Config):
    def mixers(self) -> list[Mixer]:
        return self.all_layers(Attention(self.attention_shape(), interleaved_in_gguf=True))


FAMILY = Family(("llama",), LlamaConfig, GgufLayout({"llama": "llama"}), has_triton_kernels=True)
