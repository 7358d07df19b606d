"""Mamba2."""

import math
from dataclasses import dataclass

import numpy as np

from warmstate.backends.activation import SILU
from warmstate.backends.ops import Mamba2, Tensor
from warmstate.models.layers.block import Forward, Loader, StateShape
from warmstate.models.layers.recurrent import conv_taps, decay_rates


@dataclass(frozen=True)
class Mamba:
    heads: int
    inner: int
    groups: int
    state_dim: int
    taps: int
    dt_limits: tuple[float, float] = (0.0, math.inf)
    name: str = "mamba"

    @property
    def keeps(self) -> StateShape:
        return StateShape(self.inner + 2 * self.groups * self.state_dim, self.inner * self.state_dim)

    def load(self, loader: Loader, layer: str, number: int) -> Forward:
        ops, name, inner, channels = loader.ops, f"{layer}.{self.name}", self.inner, self.keeps.conv_channels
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
            projected, dt = ops.project(x, wide, narrow)  # [tokens, z | x B C], [tokens, heads]
            mixed = ops.mamba2(ops.columns(projected, inner, inner + channels), dt, scan, number)
            gated = ops.gate(mixed, ops.columns(projected, 0, inner), SILU)
            normed = ops.rms_norm(gated, norm, loader.eps, inner // self.groups)
            ops.add_projection(total, normed, output, loader.residual_scale)

        return forward
