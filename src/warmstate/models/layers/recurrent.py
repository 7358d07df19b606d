"""Defines the layers whose state has a fixed size: Gated DeltaNet, Mamba2 and the gated convolution."""

import math
from dataclasses import dataclass

import numpy as np

from warmstate.backends.activation import IDENTITY, SILU, Activation
from warmstate.backends.matrix import Matrix
from warmstate.backends.memory import CONV_TAPS, StateShape, convolution_history, recurrent_state
from warmstate.backends.ops import DeltaRule, Mamba2, ShortConvolution, Tensor, Vector
from warmstate.errors import ModelError
from warmstate.models.layers.layer import Forward, Loader


def conv_taps(loader: Loader, name: str, channels: int, taps: int) -> Vector:
    if taps > CONV_TAPS:
        raise ModelError(f"convolutions of more than {CONV_TAPS} taps are not supported")
    if loader.tensors.shape(f"{name}.conv1d.weight") == (channels, taps, 1) and taps > 1:
        # MLX also rewrites the norms, which nothing in the file would show.
        raise ModelError("these weights were converted for MLX: use the original model, or a GGUF file")
    weights = loader.tensors.vector(f"{name}.conv1d.weight", channels * taps).reshape(channels, taps).T
    return loader.ops.vector(np.pad(weights, ((CONV_TAPS - taps, 0), (0, 0))))


def decay_rates(loader: Loader, name: str, heads: int) -> Vector:
    rates = loader.tensors.vector(f"{name}.A_log", heads)
    if not loader.from_gguf:  # The converter has done this already.
        rates = (-np.exp(rates.astype(np.float64))).astype(np.float32)
    return loader.ops.vector(rates)


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    tiled_in_gguf: bool  # The converter has reordered the value heads: see `DeltaRule.tiled`.
    gate: Activation = SILU
    ops = frozenset({"delta_rule"})

    @property
    def keeps(self) -> StateShape:
        return recurrent_state(self._channels, self._values * self.key_dim)

    @property
    def _channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self._values

    @property
    def _values(self) -> int:
        return self.value_heads * self.value_dim

    def load(self, loader: Loader, layer: str) -> Forward:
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
            conv=conv_taps(loader, name, self._channels, self.taps),
            decay=decay_rates(loader, name, self.value_heads),
            dt_bias=loader.vector(f"{name}.dt_bias", self.value_heads),
            norm=loader.vector(f"{name}.norm.weight", self.value_dim),
            eps=loader.eps,
            gate=self.gate,
        )

        def forward(total: Tensor, x: Tensor) -> None:
            qkv, z, beta, dt = ops.project(x, *inputs)
            ops.add_projection(total, ops.delta_rule(qkv, z, beta, dt, rule, layer), output)

        return forward

    def _wide_inputs(self, loader: Loader, name: str) -> list[Matrix]:
        """Returns the matrices of qkv and z. Qwen3-Next has them in one, grouped by key head."""
        sizes = {f"{name}_qkv.weight": self._channels, f"{name}_z.weight": self._values}
        if f"{name}_qkvz.weight" not in loader.tensors:
            return loader.parts(f"{name}_qkv_z.weight", sizes, loader.hidden)
        grouped = loader.matrix(f"{name}_qkvz", sum(sizes.values()), loader.hidden)
        bounds = np.cumsum([self.key_dim, self.key_dim, self._values // self.key_heads])
        q, k, v, z = np.split(np.arange(grouped.rows).reshape(self.key_heads, -1), bounds, axis=1)
        return [grouped.take(np.concatenate([q.ravel(), k.ravel(), v.ravel()])), grouped.take(z)]

    def _narrow_inputs(self, loader: Loader, name: str) -> list[Matrix]:
        """Returns the matrices of beta and dt, which may be fused in the same way."""
        sizes = {f"{name}_b.weight": self.value_heads, f"{name}_a.weight": self.value_heads}
        if f"{name}_ba.weight" not in loader.tensors:
            return loader.parts(f"{name}_b_a.weight", sizes, loader.hidden)
        grouped = loader.matrix(f"{name}_ba", 2 * self.value_heads, loader.hidden)
        halves = np.split(np.arange(grouped.rows).reshape(self.key_heads, -1), 2, axis=1)
        return [grouped.take(rows) for rows in halves]


@dataclass(frozen=True)
class Mamba:
    heads: int
    inner: int
    groups: int
    state_dim: int
    taps: int
    dt_limits: tuple[float, float] = (0.0, math.inf)
    name: str = "mamba"
    ops = frozenset({"mamba2"})

    @property
    def keeps(self) -> StateShape:
        return recurrent_state(self._channels, self.inner * self.state_dim)

    @property
    def _channels(self) -> int:
        return self.inner + 2 * self.groups * self.state_dim

    def load(self, loader: Loader, layer: str) -> Forward:
        ops, name, inner, channels = loader.ops, f"{layer}.{self.name}", self.inner, self._channels
        fused = loader.matrix(f"{name}.in_proj", inner + channels + self.heads, loader.hidden)
        wide = ops.matrix(fused.take(range(inner + channels)))
        narrow = ops.matrix(fused.take(range(inner + channels, fused.rows)), "exact")
        conv_bias = np.zeros(channels, np.float32)
        if f"{name}.conv1d.bias" in loader.tensors:
            conv_bias = loader.tensors.vector(f"{name}.conv1d.bias", channels)
        scan = Mamba2(
            heads=self.heads,
            head_dim=inner // self.heads,
            groups=self.groups,
            state_dim=self.state_dim,
            conv=conv_taps(loader, name, channels, self.taps),
            conv_bias=ops.vector(conv_bias),
            decay=decay_rates(loader, name, self.heads),
            dt_bias=loader.vector(f"{name}.dt_bias", self.heads),
            skip=loader.vector(f"{name}.D", self.heads),
            dt_limits=self.dt_limits,
        )
        norm = loader.norm(f"{name}.norm", inner)
        output = loader.linear(f"{name}.out_proj", loader.hidden, inner)

        def forward(total: Tensor, x: Tensor) -> None:
            projected, dt = ops.project(x, wide, narrow)  # The columns are z | x B C, and heads.
            mixed = ops.mamba2(ops.columns(projected, inner, inner + channels), dt, scan, layer)
            gated = ops.gate(mixed, ops.columns(projected, 0, inner), SILU)
            normed = ops.rms_norm(gated, norm, loader.eps, inner // self.groups)
            ops.add_projection(total, normed, output, loader.residual_scale)

        return forward


def load_convolution(
    loader: Loader, name: str, channels: int, taps: int, dilation: int, activation: Activation
) -> ShortConvolution:
    if f"{name}.bias" in loader.tensors:
        raise ModelError(f"{name} has a bias, which is not supported")
    weights = loader.tensors.vector(f"{name}.weight", channels * taps).reshape(channels, taps).T
    return ShortConvolution(loader.ops.vector(weights), taps, dilation, activation)


@dataclass(frozen=True)
class GatedConvolution:
    """LFM2's mixer computes C * convolution(B * x)."""

    channels: int
    taps: int
    ops = frozenset({"convolve"})

    @property
    def keeps(self) -> StateShape:
        return convolution_history(self.taps - 1, self.channels)

    def load(self, loader: Loader, layer: str) -> Forward:
        ops, name, width = loader.ops, f"{layer}.conv", self.channels
        inputs = loader.linear(f"{name}.in_proj", 3 * width, loader.hidden)
        convolution = load_convolution(loader, f"{name}.conv", width, self.taps, 1, IDENTITY)
        output = loader.linear(f"{name}.out_proj", loader.hidden, width)

        def forward(total: Tensor, x: Tensor) -> None:
            (projected,) = ops.project(x, inputs)
            b, c, x = (ops.columns(projected, start, start + width) for start in range(0, 3 * width, width))
            mixed = ops.convolve(ops.gate(x, b, IDENTITY), convolution, layer)
            ops.add_projection(total, ops.gate(mixed, c, IDENTITY), output)

        return forward
