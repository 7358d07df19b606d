"""Grouped-query attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from warmstate.kernels.matrix import Rows
from warmstate.kernels.ops import AttentionShape, Tensor, Vector, Weight
from warmstate.models.blocks.block import Loader


@dataclass(frozen=True)
class Attention:
    keeps: AttentionShape
    qk_norm: bool = False
    gated: bool = False  # each head's query rows are followed by a gate's
    interleaved_in_gguf: bool = False  # the converter makes each rotated pair neighbours

    def load(self, loader: Loader, layer: str, number: int) -> "LoadedAttention":
        ops, name, width = loader.ops, f"{layer}.self_attn", self.keeps.head_dim
        inner, keys = self.keeps.heads * width, self.keeps.kv_heads * width
        sizes = {"q_proj": 2 * inner if self.gated else inner, "k_proj": keys, "v_proj": keys}
        rows = self._rows(loader)
        weights = {f"{name}.{part}.weight": size for part, size in sizes.items()}
        matrices = loader.parts(f"{name}.qkv_proj.weight", weights, loader.hidden)
        inputs = [ops.matrix(matrices[part].take(chosen)) for part, chosen in rows]
        output = ops.matrix(loader.tensors.matrix(f"{name}.o_proj.weight", loader.hidden, inner))
        norms = [loader.norm(f"{name}.{part}_norm", width) for part in "qk"] if self.qk_norm else []

        biases: list[Vector] = []
        if any(f"{name}.{part}.bias" in loader.tensors for part in (*sizes, "qkv_proj")):
            names = {f"{name}.{part}.bias": size for part, size in sizes.items()}
            columns = loader.parts(f"{name}.qkv_proj.bias", names, 1)
            biases = [ops.vector(columns[part].floats(chosen).ravel()) for part, chosen in rows]
        output_bias = None
        if f"{name}.o_proj.bias" in loader.tensors:
            stored = loader.tensors.vector(f"{name}.o_proj.bias", loader.hidden)
            output_bias = ops.vector(stored * np.float32(loader.residual_scale))

        return LoadedAttention(loader, self, number, inputs, biases, norms, output, output_bias)

    def _rows(self, loader: Loader) -> list[tuple[int, Rows]]:
        """For the queries, keys, values and gate: which of the three stored matrices has them, and where."""
        heads, kv_heads, width = self.keeps.heads, self.keeps.kv_heads, self.keeps.head_dim
        order = np.arange(width)
        if self.interleaved_in_gguf and loader.from_gguf:
            order = np.concatenate([order[::2], order[1::2]])
        queries = np.arange(heads * (1 + self.gated) * width).reshape(heads, -1, width)
        keys = np.arange(kv_heads * width).reshape(kv_heads, width)
        rows = [(0, queries[:, 0, order].ravel()), (1, keys[:, order].ravel()), (2, keys.ravel())]
        if self.gated:
            rows.append((0, queries[:, 1].ravel()))
        return rows


@dataclass(frozen=True, eq=False)
class LoadedAttention:
    loader: Loader
    block: Attention
    number: int
    inputs: list[Weight]  # for queries, keys, values and, if there is one, the gate
    biases: list[Vector]  # likewise, or none
    norms: list[Vector]  # for queries and keys, or none
    output: Weight
    output_bias: Vector | None

    def __call__(self, total: Tensor, x: Tensor) -> None:
        ops = self.loader.ops
        q, k, v, *gate = self._project(x, slice(None))
        mixed = ops.attention(self._norm(q, 0), self._norm(k, 1), v, self.number)
        if self.block.gated:
            mixed = ops.gate(mixed, gate[0], "sigmoid")
        ops.add_projection(total, mixed, self.output, self.loader.residual_scale)
        if self.output_bias is not None:
            ops.add_bias(total, self.output_bias)

    def store_kv(self, x: Tensor) -> None:
        """All that later tokens need of these."""
        k, v = self._project(x, slice(1, 3))
        self.loader.ops.store_kv(self._norm(k, 1), v, self.number)

    def _project(self, x: Tensor, parts: slice) -> Sequence[Tensor]:
        projected = self.loader.ops.project(x, *self.inputs[parts])
        for values, bias in zip(projected, self.biases[parts], strict=False):
            self.loader.ops.add_bias(values, bias)
        return projected

    def _norm(self, x: Tensor, which: int) -> Tensor:
        if not self.norms:
            return x
        return self.loader.ops.rms_norm(x, self.norms[which], self.loader.eps, self.block.keeps.head_dim)
