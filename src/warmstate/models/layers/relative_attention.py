"""Inkling's attention has no RoPE. Each token computes its own bias for each distance, and its own sinks.

Keys and values pass through a short convolution. In a full layer, each token adds taps of its own to that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from warmstate.backends.activation import IDENTITY, SIGMOID
from warmstate.backends.memory import AttentionShape
from warmstate.backends.ops import RelativeBias, ShortConvolution, Tensor, Weight
from warmstate.models.layers.layer import Loader


def load_residual_convolution(
    loader: Loader, name: str, channels: int, count: int, is_dynamic: bool = False
) -> ShortConvolution:
    """Loads taps that compute (x + convolution(x)) / sqrt(the number of terms in that sum)."""
    if f"{name}.static_weight" in loader.tensors:  # These begin with the newest tap.
        taps = loader.tensors.vector(f"{name}.static_weight", count * channels).reshape(count, channels)[::-1]
    else:
        taps = loader.tensors.vector(f"{name}.conv1d.weight", count * channels).reshape(channels, count).T
    taps[-1] += 1
    scale = ((2 if is_dynamic else 1) * count + 1) ** -0.5
    return ShortConvolution(loader.ops.vector(taps * np.float32(scale)), count, 1, IDENTITY, scale)


@dataclass(frozen=True)
class RelativeAttention:
    keeps: AttentionShape
    taps: int
    profiles: int  # A token's bias is a weighted sum of so many learned functions of the distance.
    extent: int  # From this distance on, there is no bias.
    qk_limit: float  # A head's query and key are cut to this length.
    relative_limit: float  # So are the weights of its profiles to this one.
    ops = frozenset({"relative_attention"})

    @property
    def kv_width(self) -> int:
        return self.keeps.kv_heads * self.keeps.head_dim


class LoadedRelativeAttention:
    def __init__(self, config: RelativeAttention, loader: Loader, name: str) -> None:
        self._config, self._ops, self._eps = config, loader.ops, loader.eps
        shape, hidden, bias = config.keeps, loader.hidden, f"{name}.relative_position_bias"
        inner, relative = shape.heads * shape.head_dim, shape.heads * config.profiles
        # These three lists of matrices read the inputs for the queries, the keys and the values.
        self._inputs: list[list[Weight]] = [
            [
                loader.linear(f"{name}.q_proj.linear", inner, hidden),
                loader.linear(f"{name}.o_proj.gate_proj", inner, hidden),
                loader.linear(f"{bias}.linear", relative, hidden),
                loader.linear(f"{name}.sink_proj", shape.heads, hidden, "exact"),
            ]
        ]
        self._convolutions = []
        for part in (f"{name}.k_proj", f"{name}.v_proj"):
            matrices = [loader.linear(f"{part}.linear", config.kv_width, hidden)]
            if is_dynamic := not shape.window:
                outputs = shape.kv_heads * config.taps
                matrices.append(loader.linear(f"{part}.sconv.weight_proj", outputs, hidden, "exact"))
            self._inputs.append(matrices)
            self._convolutions.append(
                load_residual_convolution(loader, f"{part}.sconv", config.kv_width, config.taps, is_dynamic)
            )
        self._output = loader.linear(f"{name}.o_proj.linear", hidden, inner)
        self._query_scales = loader.vector(f"{name}.q_proj.norm.scale", inner)
        self._relative_scales = loader.vector(f"{bias}.norm.scale", relative)
        self._ones = loader.ops.vector(np.ones(config.kv_width, np.float32))
        stored = loader.tensors.vector(f"{bias}.proj", config.profiles * config.extent)
        profiles = (
            stored.reshape(config.extent, -1).T if loader.from_gguf else stored.reshape(-1, config.extent)
        )
        self._profiles = loader.ops.vector(RelativeBias.lay_out(profiles))

    def __call__(self, inputs: Sequence[Tensor], log_scales: Tensor, layer: str) -> Tensor:
        """Takes the inputs of the queries, keys and values. `layer` names the memory to use."""
        ops, config, width = self._ops, self._config, self._config.keeps.head_dim
        (q, gate, weights, sinks), *projected = self._project(inputs)
        k, v = (
            ops.convolve(x, convolution, f"{layer}.{part}", *taps)
            for (x, *taps), convolution, part in zip(projected, self._convolutions, "kv", strict=True)
        )
        q = ops.clip_norm(q, self._query_scales, config.qk_limit, width)
        weights = ops.clip_norm(weights, self._relative_scales, config.relative_limit, config.profiles)
        if not config.keeps.window:
            q, weights = ops.gate(q, log_scales, IDENTITY), ops.gate(weights, log_scales, IDENTITY)
        k = ops.clip_norm(k, self._ones, config.qk_limit, width)
        v = ops.rms_norm(v, self._ones, self._eps, width)
        mixed = ops.relative_attention(q, k, v, layer, sinks, RelativeBias(weights, self._profiles))
        return ops.project(ops.gate(mixed, gate, SIGMOID), self._output)[0]

    def _project(self, inputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        if any(x is not inputs[0] for x in inputs):
            return [self._ops.project(x, *own) for x, own in zip(inputs, self._inputs, strict=True)]
        outputs = iter(self._ops.project(inputs[0], *(matrix for own in self._inputs for matrix in own)))
        return [[next(outputs) for _ in own] for own in self._inputs]
