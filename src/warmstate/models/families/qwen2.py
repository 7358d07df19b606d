"""Qwen2 and 2.5 have only full attention, with biases on the queries, keys and values."""

from warmstate.models.families.family import Config, Family
from warmstate.models.formats.gguf_layout import GgufLayout
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Layer


class Qwen2Config(Config):
    def mixers(self) -> list[Layer]:
        return self.all_layers(Attention(self.attention_shape()))


FAMILY = Family(
    ("qwen2",),
    Qwen2Config,
    GgufLayout({"qwen2": "qwen2"}, pre_tokenizer="qwen2"),
    sampling={"temperature": 0.7, "top_p": 0.8, "top_k": 20},
)
