"""Convolutions that stand alone."""

from dataclasses import dataclass

from warmstate.backends.activation import IDENTITY, Activation
from warmstate.backends.memory import StateShape, convolution_history
from warmstate.backends.ops import ShortConvolution, Tensor
from warmstate.errors import ModelError
from warmstate.models.layers.layer import Forward, Loader


def load_convolution(
    loader: Loader, name: str, channels: int, taps: int, dilation: int, activation: Activation
) -> ShortConvolution:
    if f"{name}.bias" in loader.tensors:
        raise ModelError(f"{name} has a bias, which is not supported")
    weights = loader.tensors.vector(f"{name}.weight", channels * taps).reshape(channels, taps).T
    return ShortConvolution(loader.ops.vector(weights), taps, dilation, activation)


@dataclass(frozen=True)
class GatedConvolution:
    """LFM2's mixer: C * convolution(B * x)."""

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
