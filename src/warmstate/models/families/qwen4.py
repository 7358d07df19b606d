"""Qwen4 has the layers of Qwen3.5 on hyper-connections, with sparse attention and an n-gram table."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from warmstate.backends.activation import Activation
from warmstate.backends.memory import AttentionShape, IndexerShape, MemoryShape, RecentShape
from warmstate.backends.ops import NgramTable, Tensor
from warmstate.errors import ModelError
from warmstate.models.config import Count, Natural, TokenIds
from warmstate.models.families import qwen3_5
from warmstate.models.families.family import ATTENTION_TYPES, Family
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout, common_size
from warmstate.models.layers.layer import (
    Backbone,
    Declaration,
    Forward,
    HyperConnection,
    Layer,
    Loader,
    Residual,
    run_layers,
    with_input,
)
from warmstate.models.layers.mlp import DenseMlp
from warmstate.models.layers.ngrams import Hashes, NgramLayer
from warmstate.models.layers.recurrent import DeltaNet
from warmstate.models.layers.rope import Rope

Word = Annotated[int, Field(ge=0, lt=1 << 63)]


class _Backbone(NamedTuple):
    """The indexers and the n-gram layers all read one record of the recent tokens, which is declared here."""

    keeps: RecentShape
    ops: frozenset[str] = frozenset({"mix_streams"})


class Qwen4Config(qwen3_5.DeltaNetConfig):
    tiled_in_gguf: ClassVar[bool] = True
    attention_types: ClassVar[tuple[str, ...]] = (*ATTENTION_TYPES, "indexed_attention")

    tie_word_embeddings: bool = False
    output_gate_type: Literal["sigmoid", "silu"] = "silu"
    partial_rotary_factor: float = 1.0
    hc_count: Count = 4
    hc_lowrank: Count = 320
    indexer_n_heads: Count
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Count = 256
    indexer_budget: Count = 2048
    indexer_compress_ratio: Count = 4
    ple_layer_ids: list[int] = Field(default_factory=list)  # These count from 1.
    ple_embed_dim: Natural = 0
    ple_conv_kernel_size: Count = 4
    ngram_size: Annotated[Count, Field(ge=2)] = 3
    heads_per_ngram: Count = 8
    eos_token_id: TokenIds = Field(default_factory=list)
    # Only GGUF files give the next four.
    ple_eos_token_id: int | None = None
    ple_multipliers: list[Word] | None = None
    ple_head_sizes: list[Word] = Field(default_factory=list)
    ple_head_offsets: list[Word] = Field(default_factory=list)

    def attention_shape(self, scale: float | None = None) -> AttentionShape:
        self.check_multiple("indexer_budget", of="indexer_compress_ratio")
        indexer = IndexerShape(
            self.indexer_n_heads, self.indexer_head_dim, self.indexer_compress_ratio, self.indexer_budget
        )
        return replace(super().attention_shape(scale), indexer=indexer)

    def mixers(self) -> list[Layer]:
        gate = Activation(self.output_gate_type)
        return [replace(each, gate=gate) if isinstance(each, DeltaNet) else each for each in super().mixers()]

    def feed_forward(self, layer: int) -> Layer:
        if not self.num_experts:
            return DenseMlp(self.need("intermediate_size"))
        return self.mixture(self.norm_topk_prob)

    def declarations(self) -> Mapping[str, Declaration]:
        ngrams = {f"layers.{number - 1}.ple": self._ngrams() for number in sorted(self.ple_layer_ids)}
        backbone = _Backbone(RecentShape(max(self.indexer_compress_ratio, self.ngram_size)))
        return {**super().declarations(), **ngrams, "backbone": backbone}

    def memory(self, rope: Rope | None = None) -> MemoryShape:
        memory = super().memory(rope)
        if any(2 * len(shape.rotation.frequencies) > self.indexer_head_dim for shape in memory.paged_groups):
            raise ModelError("in the model's config, 'indexer_head_dim' is less than what RoPE rotates")
        return memory

    def load_backbone(self, loader: Loader) -> Backbone:
        ops = loader.ops
        connect = partial(HyperConnection, loader, streams=self.hc_count, rank=self.hc_lowrank)
        layers: list[Residual] = []
        ngram_layers: list[tuple[int, NgramTable, Forward]] = []  # Each begins with its place in `layers`.
        for number, mixer in enumerate(self.mixers()):
            name = f"layers.{number}"
            if number + 1 in self.ple_layer_ids:
                ngram_layers.append((len(layers), *self._ngrams().load(loader, f"{name}.ple")))
            mix = mixer.load(loader, name)
            layers.append(connect(f"{name}.attn_hyper_connection").around(mix, mixes=True))
            feed_forward = self.feed_forward(number).load(loader, name)
            layers.append(connect(f"{name}.mlp_hyper_connection").around(feed_forward, mixes=False))
        last = connect("hyper_connection_mixer", writes=False)

        def backbone(embedded: Tensor, all_rows: bool) -> Tensor:
            all_layers = list(layers)
            for place, table, forward in reversed(ngram_layers):
                all_layers.insert(place, with_input(forward, ops.embed_ngrams(table)))
            return last.read(run_layers(ops, all_layers, ops.repeat(embedded, self.hc_count), all_rows))[0]

        return backbone

    def _ngrams(self) -> NgramLayer:
        ends = self.eos_token_id if self.ple_eos_token_id is None else [self.ple_eos_token_id]
        if not ends:
            raise ModelError("the model's config has no 'eos_token_id', which its n-gram table needs")
        hashes = None
        if self.ple_multipliers is not None:
            hashes = Hashes(self.ple_multipliers, self.ple_head_sizes, self.ple_head_offsets, ends[0])
        return NgramLayer(
            streams=self.hc_count,
            hidden=self.hidden_size,
            width=self.ple_embed_dim or self.hidden_size,
            order=self.ngram_size,
            heads_per_order=self.heads_per_ngram,
            taps=self.ple_conv_kernel_size,
            end_token=ends[0],
            hashes=hashes,
        )


def _settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    derived = qwen3_5.delta_net_settings(settings, tensors, layers) | {"tie_word_embeddings": True}
    # llama.cpp has this gate for every such file.
    derived["output_gate_type"] = "sigmoid"
    # Beside a transformers that knows Qwen4, the converter writes only zeros. The usual ratio then stands.
    derived["indexer_compress_ratio"] = common_size(settings, "attention.compress_ratios") or None
    if ngram_layers := settings.typed("ple.layers", list, []):
        derived["ple_layer_ids"] = [layer + 1 for layer in ngram_layers]
        heads = len(settings.typed("ple.head_offsets", list))
        derived["ple_embed_dim"] = heads * settings.typed("embedding_length_per_layer_input", int)
    return derived


def _connection_names(theirs: str, ours: str) -> dict[str, str]:
    parts = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "inject": "block_inject_weight",
        "down_inject": "down_inject",
    }
    return {f"{theirs}_{part}": f"{ours}.{name}" for part, name in parts.items()}


GGUF_SETTINGS = {
    **qwen3_5.GGUF_SETTINGS,
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "ple_eos_token_id",
    "ple.layer_multipliers": "ple_multipliers",
    "ple.head_vocab_sizes": "ple_head_sizes",
    "ple.head_offsets": "ple_head_offsets",
}
GGUF_NAMES = {
    **qwen3_5.GGUF_NAMES,
    **_connection_names("hc_attn", "attn_hyper_connection"),
    **_connection_names("hc_ffn", "mlp_hyper_connection"),
    **_connection_names("output_hc", "hyper_connection_mixer"),
    **{f"indexer.{part}_proj": f"self_attn.indexer.{part}_proj" for part in "qk"},
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "per_layer_token_embd": "embed_ngrams",
}
FAMILY = Family(
    ("qwen4", "qwen4_moe", "qwen4_exp"),
    Qwen4Config,
    GgufLayout(
        {"qwen4exp": "qwen4_exp"}, GGUF_NAMES, GGUF_SETTINGS, derive=_settings, pre_tokenizer="qwen35"
    ),
    sampling=qwen3_5.FAMILY.sampling,
)
