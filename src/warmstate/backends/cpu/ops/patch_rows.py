"""A vision tower's kernels that treat each row alone."""

from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.ops.rowwise import task_rows
from warmstate.backends.cpu.runtime.activations import gelu_tanh
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    Vec,
    absolute,
    exp,
    floats,
    fma,
    inlined,
    load,
    splat,
    store,
    total,
    where_less,
)

# erfc(x) as a polynomial in 1 / (1 + p x), times exp(-x^2), to 1.5e-7 (Abramowitz and Stegun, 7.1.26).
ERFC_P = 0.3275911
ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class LayerNormArgs(NamedTuple):
    x: Buffer  # its width is a multiple of 16
    out: Buffer  # as wide as one or more rows of x
    weight: int
    bias: int
    eps: float


def layer_norm(args: LayerNormArgs, task: int, scratch: int) -> None:
    width = args.x.width
    joined = args.out.width // width
    for row in task_rows(task, args.x.rows):
        source = row_of(args.x, row)
        sums = splat(0.0)
        for column in range(0, width, 16):
            sums = sums + load(source, column)
        mean = splat(total(sums) / np.float32(width))
        squares = splat(0.0)
        for column in range(0, width, 16):
            centred = load(source, column) - mean
            squares = fma(centred, centred, squares)
        factor = splat(np.float32(1) / np.sqrt(total(squares) / np.float32(width) + args.eps))
        target = row_of(args.out, row // joined)
        for column in range(0, width, 16):
            normed = (load(source, column) - mean) * factor
            value = fma(normed, load(floats(args.weight), column), load(floats(args.bias), column))
            store(target, row % joined * width + column, value)


@inlined
def _gelu(x: Vec) -> Vec:
    t = splat(1.0) / fma(absolute(x), splat(ERFC_P * 0.5**0.5), splat(1.0))
    series = splat(0.0)
    for term in ERFC_TERMS:
        series = (series + splat(term)) * t
    tail = splat(0.5) * series * exp(splat(-0.5) * x * x)
    return x * where_less(x, splat(0.0), tail, splat(1.0) - tail)


class BiasedGeluArgs(NamedTuple):
    x: Buffer
    bias: int
    is_tanh: bool


def biased_gelu(args: BiasedGeluArgs, task: int, scratch: int) -> None:
    """x = gelu(x + bias)"""
    for row in task_rows(task, args.x.rows):
        target = row_of(args.x, row)
        for column in range(0, args.x.width, 16):
            value = load(target, column) + load(floats(args.bias), column)
            store(target, column, gelu_tanh(value) if args.is_tanh else _gelu(value))
