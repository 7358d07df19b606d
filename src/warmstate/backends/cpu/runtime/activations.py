"""This module applies an `Activation` inside a kernel."""

import math
from typing import NamedTuple

from warmstate.backends.activation import Activation
from warmstate.backends.cpu.runtime.simd import Vec, fma, inlined, maximum, minimum, sigmoid, silu, splat

IDENTITY, SIGMOID, SILU, GELU, RELU2, SWISH, CLAMPED, SOFT_CAPPED = range(8)
KINDS = ("identity", "sigmoid", "silu", "gelu", "relu2", "swish", "clamped", "soft_capped")
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(x)) / 2 equals sigmoid(2 x).


class Function(NamedTuple):
    kind: int
    sharpness: float = 1.0
    limit: float = math.inf
    gated_limit: float = math.inf


def function_of(activation: Activation) -> Function:
    return Function(
        KINDS.index(activation.kind), activation.sharpness, activation.limit, activation.gated_limit
    )


@inlined
def gelu_tanh(x: Vec) -> Vec:
    return x * sigmoid(x * (splat(GELU_SLOPE) + splat(0.044715 * GELU_SLOPE) * x * x))


@inlined
def soft_capped(x: Vec, cap: float) -> Vec:
    """Returns cap * tanh(x / cap)."""
    caps = splat(cap)
    return fma(sigmoid(x * (splat(2.0) / caps)), caps + caps, splat(-cap))


@inlined
def activate(function: Function, x: Vec) -> Vec:
    if function.kind == SILU:
        return silu(x)
    if function.kind == IDENTITY:
        return x
    if function.kind == SIGMOID:
        return sigmoid(x)
    if function.kind == RELU2:
        positive = maximum(x, splat(0.0))
        return positive * positive
    if function.kind == GELU:
        return gelu_tanh(x)
    if function.kind == SOFT_CAPPED:
        return soft_capped(x, function.limit) * sigmoid(x)
    capped = minimum(x, splat(function.limit))
    return capped * sigmoid(capped * splat(function.sharpness))


@inlined
def gated(function: Function, gate: Vec, x: Vec) -> Vec:
    if function.kind == CLAMPED:
        x = maximum(minimum(x, splat(function.limit)), splat(-function.limit)) + splat(1.0)
    elif function.kind == SOFT_CAPPED:
        x = soft_capped(x, function.gated_limit)
    return activate(function, gate) * x
