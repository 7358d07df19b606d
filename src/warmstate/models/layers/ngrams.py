"""In Qwen4's n-gram embedding, hashes of the last few tokens choose rows of a very large table."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.activation import SILU
from warmstate.backends.batch import NO_TOKEN
from warmstate.backends.matrix import Matrix, Rows, stack
from warmstate.backends.memory import StateShape, convolution_history
from warmstate.backends.ops import NgramTable, Tensor
from warmstate.errors import ModelError
from warmstate.models.formats.tensors import Tensors
from warmstate.models.layers.layer import Forward, Loader
from warmstate.models.layers.recurrent import load_convolution

SAMPLED_ROWS = 1024
GGUF_TABLE = "embed_ngrams.weight"


@dataclass(frozen=True)
class Hashes:
    """The heads for pairs of tokens come first, then those for three, and so on."""

    multipliers: list[int]  # The newest token's comes first.
    sizes: list[int]  # Each head has so many rows.
    offsets: list[int]
    end_token: int  # No n-gram reaches past this token.

    def rows(self, ids: NDArray[np.int32]) -> Rows:
        tokens = ids[:, : len(self.multipliers)].astype(np.int64)
        earlier = tokens[:, 1:]
        is_end = (earlier == self.end_token) | (earlier == NO_TOKEN)
        earlier[np.logical_or.accumulate(is_end, axis=1)] = self.end_token
        hashes = np.bitwise_xor.accumulate(tokens * self.multipliers, axis=1)[:, 1:]
        by_head = hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1)
        return np.asarray(by_head % self.sizes + self.offsets)


@dataclass(frozen=True)
class NgramLayer:
    streams: int
    hidden: int
    width: int  # All the heads' rows together are this wide.
    order: int  # The longest n-gram has so many tokens.
    heads_per_order: int
    taps: int
    end_token: int
    hashes: Hashes | None = None  # GGUF files have these in their settings, and safetensors in tensors.
    ops = frozenset({"embed_ngrams", "gate_streams", "convolve"})

    @property
    def keeps(self) -> StateShape:
        return convolution_history((self.taps - 1) * self.order, self.streams * self.hidden)

    def load(self, loader: Loader, name: str) -> tuple[NgramTable, Forward]:
        """Returns the table, and a layer that takes the streams and what `Ops.embed_ngrams` gives."""
        ops, hidden = loader.ops, self.hidden
        wide = self.streams * hidden
        inputs = [
            loader.linear(f"{name}.key_proj", wide, self.width),
            loader.linear(f"{name}.value_proj", hidden, self.width),
        ]
        norms = {part: loader.norm(f"{name}.norm_{part}", wide) for part in ("key", "query", "conv")}
        convolution = load_convolution(loader, f"{name}.conv1d", wide, self.taps, self.order, SILU)

        def norm(x: Tensor, part: str) -> Tensor:
            return ops.rms_norm(x, norms[part], loader.eps, hidden)

        def forward(total: Tensor, embedded: Tensor) -> None:
            keys, value = ops.project(embedded, *inputs)
            gated = ops.gate_streams(value, norm(keys, "key"), norm(total, "query"))
            ops.add(gated, ops.convolve(norm(gated, "conv"), convolution, name))
            ops.add(total, gated)

        return self._table(loader, f"{name}.ple_embedding"), forward

    def _table(self, loader: Loader, name: str) -> NgramTable:
        tensors, heads = loader.tensors, (self.order - 1) * self.heads_per_order
        hashes = self.hashes or Hashes(
            tensors.integers(f"{name}.layer_multipliers", self.order),
            tensors.integers(f"{name}.ngram_heads_vocab_sizes", heads),
            tensors.integers(f"{name}.ngram_heads_offsets", heads),
            self.end_token,
        )
        source = self._source(loader, f"{name}.ngram_embedding", self.width // heads)
        counts = (len(hashes.multipliers), len(hashes.sizes), len(hashes.offsets))
        ranges = zip(hashes.offsets, hashes.sizes, strict=False)
        if counts != (self.order, heads, heads) or not all(0 <= a < a + n <= source.rows for a, n in ranges):
            raise ModelError("the hashes of the n-gram table do not fit its size")
        # A sample is part of the fingerprint, which names a cache subfolder. A digest of all guards it.
        sample = np.unique(np.linspace(0, source.rows - 1, SAMPLED_ROWS).astype(np.int64))
        loader.ops.vector(source.floats(sample))
        loader.ops.vector(np.array([*hashes.multipliers, *hashes.sizes, *hashes.offsets], np.float32))
        return NgramTable(source, hashes.rows, heads)

    def _source(self, loader: Loader, name: str, columns: int) -> Matrix:
        tensors = loader.tensors
        shards = takewhile(tensors.__contains__, (f"{name}.shard_{number}.weight" for number in count()))
        names = list(shards) or [GGUF_TABLE if loader.from_gguf else f"{name}.weight"]
        return stack([tensors.watched(each, columns) for each in names])


def table_contents(tensors: Tensors, names: Iterable[str]) -> tuple[list[Matrix], list[list[int]]]:
    """Finds among these tensors the n-gram tables' shards, in order, and the numbers of their hashes."""
    own = [name for name in names if name == GGUF_TABLE or ".ple.ple_embedding." in name]
    own.sort(key=lambda name: (len(name), name))  # Shard 2 comes before shard 10.
    shards = [tensors.watched(name, tensors.shape(name)[-1]) for name in own if name.endswith(".weight")]
    hashes = [tensors.integers(name, tensors.shape(name)[0]) for name in own if not name.endswith(".weight")]
    return shards, hashes
