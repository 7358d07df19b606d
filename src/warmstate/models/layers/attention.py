"""Grouped-query attention sees all earlier tokens, a window of them, or those that an indexer picks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from warmstate.backends.activation import SIGMOID
from warmstate.backends.matrix import Rows
from warmstate.backends.memory import AttentionShape, IndexerShape
from warmstate.backends.ops import Tensor, Vector
from warmstate.models.layers.layer import Loader


@dataclass(frozen=True)
class Attention:
    keeps: AttentionShape
    qk_norm: bool = False
    # If this is off, the norms of queries and keys have weights of 1 by default.
    needs_norm_weights: bool = True
    # The output's gate has a matrix with a row for each head or channel, or follows each head's query rows.
    gate: Literal["head", "channel", "with queries"] | None = None
    interleaved_in_gguf: bool = False  # The converter makes each rotated pair neighbours.
    has_sinks: bool = False
    name: str = "self_attn"
    output_name: str = "o_proj"
    norm_name: str = "norm"  # This follows "q_" or "k_".

    @property
    def ops(self) -> set[str]:
        ops = {"attention(window)" if self.keeps.window else "attention"}
        if self.has_sinks:
            ops.add("attention(sinks)")
        return ops | {"pick_keys"} if self.keeps.indexer else ops

    def load(self, loader: Loader, layer: str) -> "LoadedAttention":
        return LoadedAttention(self, loader, layer)

    @property
    def has_gate_in_queries(self) -> bool:
        return self.gate == "with queries"

    def channel_order(self, loader: Loader) -> Rows:
        """Returns the place in the file of each channel of a query or key."""
        order = np.arange(self.keeps.head_dim)
        return (
            np.concatenate([order[::2], order[1::2]])
            if self.interleaved_in_gguf and loader.from_gguf
            else order
        )

    def rows(self, loader: Loader) -> list[tuple[int, Rows]]:
        """Returns the stored matrix and the rows in it for the queries, keys, values and gate."""
        heads, kv_heads, width = self.keeps.heads, self.keeps.kv_heads, self.keeps.head_dim
        order = self.channel_order(loader)
        queries = np.arange(heads * (1 + self.has_gate_in_queries) * width).reshape(heads, -1, width)
        keys = np.arange(kv_heads * width).reshape(kv_heads, width)
        rows = [(0, queries[:, 0, order].ravel()), (1, keys[:, order].ravel()), (2, keys.ravel())]
        if self.has_gate_in_queries:
            rows.append((0, queries[:, 1].ravel()))
        return rows


class LoadedAttention:
    def __init__(self, config: Attention, loader: Loader, layer: str) -> None:
        self.config, self.loader, self.layer = config, loader, layer
        ops, tensors, shape, name = loader.ops, loader.tensors, config.keeps, f"{layer}.{config.name}"
        inner, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        sizes = {"q_proj": 2 * inner if config.has_gate_in_queries else inner, "k_proj": keys, "v_proj": keys}
        weights = {f"{name}.{part}.weight": size for part, size in sizes.items()}
        matrices, rows = loader.parts(f"{name}.qkv_proj.weight", weights, loader.hidden), config.rows(loader)
        self.inputs = [ops.matrix(matrices[part].take(chosen)) for part, chosen in rows]
        if config.gate == "head":
            self.inputs.append(loader.linear(f"{name}.gate_proj", shape.heads, loader.hidden, "exact"))
        elif config.gate == "channel":
            self.inputs.append(loader.linear(f"{name}.gate_proj", inner, loader.hidden))
        self.output = ops.matrix(tensors.matrix(f"{name}.{config.output_name}.weight", loader.hidden, inner))
        normed = "qk" if config.qk_norm else ""
        self.norms = [self._load_norm(f"{name}.{part}_{config.norm_name}") for part in normed]
        self.biases: list[Vector] = []
        if any(f"{name}.{part}.bias" in tensors for part in (*sizes, "qkv_proj")):
            names = {f"{name}.{part}.bias": size for part, size in sizes.items()}
            columns = loader.parts(f"{name}.qkv_proj.bias", names, 1)
            self.biases = [ops.vector(columns[part].floats(chosen).ravel()) for part, chosen in rows]
        self.output_bias = None
        if f"{name}.{config.output_name}.bias" in tensors:
            stored = tensors.vector(f"{name}.{config.output_name}.bias", loader.hidden)
            self.output_bias = ops.vector(stored * np.float32(loader.residual_scale))
        self.sinks = loader.vector(f"{name}.sinks", shape.heads) if config.has_sinks else None
        self.indexer = self._load_indexer(f"{name}.indexer", shape.indexer) if shape.indexer else None

    def _load_norm(self, name: str) -> Vector:
        config, loader = self.config, self.loader
        if not config.needs_norm_weights and f"{name}.weight" not in loader.tensors:
            return loader.ops.vector(np.ones(config.keeps.head_dim, np.float32))
        return loader.ops.vector(
            loader.norm_values(name, config.keeps.head_dim)[config.channel_order(loader)]
        )

    def _load_indexer(self, name: str, shape: IndexerShape) -> Callable[[Tensor], Tensor]:
        loader, ops, width = self.loader, self.loader.ops, shape.head_dim
        sizes = {f"{name}.q_proj.weight": shape.heads * width, f"{name}.k_proj.weight": width}
        queries, keys = loader.parts(f"{name}.index_qk_proj.weight", sizes, loader.hidden)
        inputs = [ops.matrix(queries), ops.matrix(keys, "exact")]
        query_norm, key_norm = (loader.norm(f"{name}.{part}_layernorm", width) for part in "qk")

        def pick(x: Tensor) -> Tensor:
            q, k = ops.project(x, *inputs)
            q = ops.rms_norm(q, query_norm, loader.eps, width)
            return ops.pick_keys(q, k, key_norm, loader.eps, self.layer)

        return pick

    def __call__(self, total: Tensor, x: Tensor) -> None:
        ops = self.loader.ops
        q, k, v, *gate = self._project(x, slice(None))
        q, k = self._norm(q, 0), self._norm(k, 1)
        mixed = ops.attention(q, k, v, self.layer, self.sinks, self.indexer(x) if self.indexer else None)
        if gate:
            mixed = ops.gate(mixed, gate[0], SIGMOID)
        ops.add_projection(total, mixed, self.output, self.loader.residual_scale)
        if self.output_bias is not None:
            ops.add_bias(total, self.output_bias)

    def store_kv(self, x: Tensor) -> None:
        """Stores the keys and values, which is all that later tokens need of these rows."""
        k, v = self._project(x, slice(1, 3))
        self.loader.ops.store_kv(self._norm(k, 1), v, self.layer)

    def _project(self, x: Tensor, parts: slice) -> Sequence[Tensor]:
        projected = self.loader.ops.project(x, *self.inputs[parts])
        for values, bias in zip(projected, self.biases[parts], strict=False):
            self.loader.ops.add_bias(values, bias)
        return projected

    def _norm(self, x: Tensor, which: int) -> Tensor:
        if not self.norms:
            return x
        return self.loader.ops.rms_norm(x, self.norms[which], self.loader.eps, self.config.keeps.head_dim)
