"""What a family declares, and the settings that all of them have."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field

from warmstate.errors import ModelError
from warmstate.kernels.ops import AttentionShape, MemoryShape
from warmstate.models.blocks.block import FeedForward, Mixer, StateShape
from warmstate.models.blocks.mlp import DenseMlp
from warmstate.models.config import Count, Natural, Settings
from warmstate.models.gguf_layout import GgufLayout
from warmstate.models.rope import Rope

ATTENTION_TYPES = ("full_attention", "attention")
RECURRENT_TYPES = ("linear_attention", "mamba")


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


class Config(Settings):
    """A decoder whose every layer is a mixer and then a feed-forward block, each behind a norm."""

    norm_offset: ClassVar[float] = 0.0  # some families store a norm's weight less one

    hidden_size: Count
    num_attention_heads: Count
    num_key_value_heads: Natural = 0
    head_dim: Natural = 0
    num_hidden_layers: Annotated[Natural, Field(le=4096)] = 0
    layer_types: list[str] | None = Field(
        None, validation_alias=AliasChoices("layer_types", "layers_block_type")
    )
    intermediate_size: Natural = 0
    vocab_size: Natural = 0
    rms_norm_eps: Annotated[float, Field(ge=0)] = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def mixers(self) -> list[Mixer]:
        raise NotImplementedError

    def feed_forward(self, layer: int) -> FeedForward:
        return DenseMlp(self.need("intermediate_size"))

    @property
    def scales(self) -> Scales:
        return Scales()

    @property
    def rotates(self) -> bool:
        return True

    @property
    def rope_settings(self) -> dict[str, Any]:
        """Those of the layers that keep all their keys."""
        return (self.rope_scaling or {}) | (self.rope_parameters or {})

    def recurrent_layers(self) -> list[bool]:
        if not self.layer_types:
            return [False] * self.need("num_hidden_layers")
        if unknown := set(self.layer_types) - {*ATTENTION_TYPES, *RECURRENT_TYPES}:
            raise ModelError(f"layers of type {min(unknown)!r} are not supported")
        return [kind in RECURRENT_TYPES for kind in self.layer_types]

    def all_layers(self, mixer: Mixer) -> list[Mixer]:
        """For a family with no recurrent layers."""
        if any(layers := self.recurrent_layers()):
            raise ModelError("in the model's config, 'layer_types' has a kind that its family does not")
        return [mixer] * len(layers)

    def attention_shape(self, scale: float | None = None) -> AttentionShape:
        if self.use_sliding_window:
            raise ModelError("sliding-window attention is not supported")
        self.check_multiple("num_attention_heads", of="num_key_value_heads")
        heads = self.num_attention_heads
        width = self.head_dim or max(1, self.hidden_size // heads)
        return AttentionShape(heads, self.num_key_value_heads or heads, width, scale or width**-0.5)

    def memory(self, rope: Rope | None = None) -> MemoryShape:
        """What the mixers keep between steps. Sizes need no `rope`."""
        kept = [mixer.keeps for mixer in self.mixers()]
        attention = [each for each in kept if isinstance(each, AttentionShape)]
        states = [each for each in kept if isinstance(each, StateShape)]
        if not attention:
            raise ModelError("models without any attention layer are not supported")
        shape, state = attention[0], states[0] if states else StateShape(0, 0)
        if rope and self.rotates:
            shape = replace(shape, rotation=rope.rotation(shape.head_dim))
        return MemoryShape(shape, len(attention), len(states), state.conv_channels, state.ssm_floats)


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    config: type[Config]
    gguf: GgufLayout | None = None  # None for a family that `replay` can size, but that does not run
    # Its makers' advice, for a model that has none.
    sampling: Mapping[str, float] = field(default_factory=dict)
