"""Gated DeltaNet."""

from dataclasses import dataclass

import numpy as np

from warmstate.backends.activation import SILU, Activation
from warmstate.backends.matrix import Matrix
from warmstate.backends.ops import DeltaRule, Tensor
from warmstate.models.layers.block import Forward, Loader, StateShape
from warmstate.models.layers.recurrent import conv_taps, decay_rates


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    tiled_in_gguf: bool  # the converter has reordered the value heads: see DeltaRule.tiled
    gate: Activation = SILU

    @property
    def keeps(self) -> StateShape:
        return StateShape(2 * self.key_heads * self.key_dim + self._values, self._values * self.key_dim)

    @property
    def _values(self) -> int:
        return self.value_heads * self.value_dim

    def load(self, loader: Loader, layer: str, number: int) -> Forward:
        ops, name = loader.ops, f"{layer}.linear_attn"
        inputs = [ops.matrix(matrix) for matrix in self._wide_inputs(loader, f"{name}.in_proj")]
        inputs += [ops.matrix(matrix, "exact") for matrix in self._narrow_inputs(loader, f"{name}.in_proj")]
        output = loader.linear(f"{name}.out_proj", loader.hidden, self._values)
        rule = DeltaRule(
            key_heads=self.key_heads,
            value_heads=self.value_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            tiled=self.tiled_in_gguf and loader.from_gguf,
            conv=conv_taps(loader, name, self.keeps.conv_channels, self.taps),
            decay=decay_rates(loader, name, self.value_heads),
            dt_bias=loader.vector(f"{name}.dt_bias", self.value_heads),
            norm=loader.vector(f"{name}.norm.weight", self.value_dim),
            eps=loader.eps,
            gate=self.gate,
        )

        def forward(total: Tensor, x: Tensor) -> None:
            qkv, z, beta, dt = ops.project(x, *inputs)
            ops.add_projection(total, ops.delta_rule(qkv, z, beta, dt, rule, number), output)

        return forward

    def _wide_inputs(self, loader: Loader, name: str) -> list[Matrix]:
        """qkv and z. Qwen3-Next has them in one matrix, grouped by key head."""
        sizes = {f"{name}_qkv.weight": self.keeps.conv_channels, f"{name}_z.weight": self._values}
        if f"{name}_qkvz.weight" not in loader.tensors:
            return loader.parts(f"{name}_qkv_z.weight", sizes, loader.hidden)
        grouped = loader.matrix(f"{name}_qkvz", sum(sizes.values()), loader.hidden)
        bounds = np.cumsum([self.key_dim, self.key_dim, self._values // self.key_heads])
        q, k, v, z = np.split(np.arange(grouped.rows).reshape(self.key_heads, -1), bounds, axis=1)
        return [grouped.take(np.concatenate([q.ravel(), k.ravel(), v.ravel()])), grouped.take(z)]

    def _narrow_inputs(self, loader: Loader, name: str) -> list[Matrix]:
        """beta and dt, likewise."""
        sizes = {f"{name}_b.weight": self.value_heads, f"{name}_a.weight": self.value_heads}
        if f"{name}_ba.weight" not in loader.tensors:
            return loader.parts(f"{name}_b_a.weight", sizes, loader.hidden)
        grouped = loader.matrix(f"{name}_ba", 2 * self.value_heads, loader.hidden)
        halves = np.split(np.arange(grouped.rows).reshape(self.key_heads, -1), 2, axis=1)
        return [grouped.take(rows) for rows in halves]
