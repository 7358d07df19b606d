"""Defines what a family declares, and the settings that all of them have."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AliasChoices, Field

from warmstate.backends.memory import AttentionShape, MemoryShape, Shape
from warmstate.errors import ModelError
from warmstate.models.config import Count, Natural, Settings
from warmstate.models.formats.gguf_layout import GgufLayout
from warmstate.models.formats.place import Place
from warmstate.models.layers.layer import (
    Backbone,
    Declaration,
    Layer,
    Loader,
    Residual,
    before_norm,
    behind_norm,
    plain_backbone,
)
from warmstate.models.layers.mlp import DenseMlp
from warmstate.models.layers.rope import Rope

FULL_TYPE = "full_attention"
ATTENTION_TYPES = (FULL_TYPE, "attention")
SLIDING_TYPE = "sliding_attention"
RECURRENT_TYPES = ("linear_attention", "mamba")
MAX_HEAD_DIM = 1 << 14  # A damaged size would have RoPE compute its frequencies for minutes.

Replacement = str | Callable[[re.Match[str]], str]


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0
    logit_cap: float = 0.0


class OutputNorms(NamedTuple):
    """These norms follow each layer's token mixer and its feed-forward layer."""

    mixer: str
    feed_forward: str
    eps: float


class Config(Settings):
    """By default each layer is a token mixer and then a feed-forward layer, each behind a norm."""

    norm_offset: ClassVar[float] = 0.0  # Some families store a norm's weight less one.
    activation: ClassVar[str] = "silu"  # The family runs only this `hidden_act`.
    embedding_name: ClassVar[str] = "embed_tokens"
    norm_names: ClassVar[tuple[str, str, str]] = ("input_layernorm", "post_attention_layernorm", "norm")
    attention_types: ClassVar[tuple[str, ...]] = ATTENTION_TYPES
    recurrent_types: ClassVar[tuple[str, ...]] = RECURRENT_TYPES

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
    # A family with an unpadded `vocab_size` may have so many rows in its embedding and its output matrix.
    padded_vocab_size: Natural = 0
    rms_norm_eps: Annotated[float, Field(ge=0)] = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def mixers(self) -> list[Layer]:
        """Returns each layer's token mixer. A family that is built otherwise overrides `declarations`."""
        return []

    def feed_forward(self, layer: int) -> Layer:
        return DenseMlp(self.need("intermediate_size"))

    def declarations(self) -> Mapping[str, Declaration]:
        """Returns every layer that may keep memory, under the name that it gives to its ops."""
        return {f"layers.{number}": mixer for number, mixer in enumerate(self.mixers())}

    def load_backbone(self, loader: Loader) -> Backbone:
        layers = self.load_layers(loader)
        return plain_backbone(
            loader, layers, loader.norm(self.norm_names[2], loader.hidden, self.scales.logits)
        )

    def load_layers(self, loader: Loader) -> list[Residual]:
        layers = []
        for number, mixer in enumerate(self.mixers()):
            name = f"layers.{number}"
            norms = [loader.norm(f"{name}.{part}", loader.hidden) for part in self.norm_names[:2]]
            forwards = [layer.load(loader, name) for layer in (mixer, self.feed_forward(number))]
            if after := self.output_norms:
                forwards = [
                    before_norm(loader, loader.norm(f"{name}.{part}", loader.hidden), after.eps, forward)
                    for part, forward in zip((after.mixer, after.feed_forward), forwards, strict=True)
                ]
            layers.append(behind_norm(loader, norms[0], forwards[0], mixes=True))
            layers.append(behind_norm(loader, norms[1], forwards[1], mixes=False))
        return layers

    @property
    def output_norms(self) -> OutputNorms | None:
        return None

    @property
    def scales(self) -> Scales:
        return Scales()

    def rotates(self, layer: int) -> bool:
        return True

    @property
    def rope_settings(self) -> dict[str, Any]:
        """Returns the RoPE settings of the full attention layers."""
        return (self.rope_scaling or {}) | (self.rope_parameters or {})

    def recurrent_layers(self) -> list[bool]:
        if not self.layer_types:
            return [False] * self.need("num_hidden_layers")
        if unknown := set(self.layer_types) - {*self.attention_types, *self.recurrent_types}:
            raise ModelError(f"layers of type {min(unknown)!r} are not supported")
        return [kind in self.recurrent_types for kind in self.layer_types]

    def sliding_layers(self, period: int) -> list[bool]:
        """Returns which layers have a window: by default, all but the last of each `period`."""
        layers = range(len(self.recurrent_layers()))
        if self.layer_types:
            return [kind == SLIDING_TYPE for kind in self.layer_types]
        return [(layer + 1) % period != 0 for layer in layers]

    def all_layers(self, mixer: Layer) -> list[Layer]:
        """Repeats the mixer for every layer, in a family that has no recurrent layers."""
        if any(layers := self.recurrent_layers()):
            raise ModelError("in the model's config, 'layer_types' has a kind that its family does not")
        return [mixer] * len(layers)

    def attention_shape(self, scale: float | None = None) -> AttentionShape:
        if self.use_sliding_window:
            raise ModelError(
                "sliding-window attention ('use_sliding_window') is not supported in this family"
            )
        self.check_multiple("num_attention_heads", of="num_key_value_heads")
        heads = self.num_attention_heads
        width = self.head_dim or max(1, self.hidden_size // heads)
        if width > MAX_HEAD_DIM:
            raise ModelError(f"in the model's config, 'head_dim' must be at most {MAX_HEAD_DIM}, not {width}")
        return AttentionShape(heads, self.num_key_value_heads or heads, width, scale or width**-0.5)

    def window_rope(self, rope: Rope) -> Rope:
        return rope

    def memory(self, rope: Rope | None = None) -> MemoryShape:
        """Gathers what the layers keep between steps. The sizes are known without `rope`."""

        def rotated(number: int, shape: Shape) -> Shape:
            if not (rope and self.rotates(number) and isinstance(shape, AttentionShape)):
                return shape
            own_rope = self.window_rope(rope) if shape.window else rope
            return replace(shape, rotation=own_rope.rotation(shape.head_dim))

        layers = enumerate(self.declarations().items())
        memory = MemoryShape.gather(
            {name: rotated(n, layer.keeps) for n, (name, layer) in layers if layer.keeps}
        )
        if not memory.paged_groups:
            raise ModelError("models without any full attention layer are not supported")
        return memory

    def needed_ops(self) -> set[str]:
        feed_forwards = map(self.feed_forward, range(len(self.mixers())))
        return {op for layer in (*self.declarations().values(), *feed_forwards) for op in layer.ops}


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    config: type[Config]
    gguf: GgufLayout | None = None  # A family that `replay` can size, but that does not run, has none.
    quantised_safetensors: str | None = None  # The family also reads this `quant_method`.
    # The makers advise these values, which serve a model whose files give none.
    sampling: Mapping[str, float] = field(default_factory=dict)
    # These patterns are replaced, in their order, in the names of safetensors.
    renames: Mapping[str, Replacement] = field(default_factory=dict)

    def renamed(self, places: Mapping[str, Place]) -> dict[str, Place]:
        named: dict[str, Place] = {}
        for name, place in places.items():
            for pattern, replacement in self.renames.items():
                name = re.sub(pattern, replacement, name)
            if named.setdefault(name, place) is not place:
                raise ModelError(
                    f"no supported model has both the tensors {named[name].name} and {place.name}"
                )
        return named
