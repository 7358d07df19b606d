"""Kernels that treat each row alone. A task is ROWS_PER_TASK rows, and widths are multiples of 16."""

import numpy as np

from warmstate.kernels.cpu.runtime.simd import (
    Pointer,
    Vec,
    as_float,
    floats,
    fma,
    inlined,
    load,
    longs,
    sigmoid,
    splat,
    store,
    total,
    unpack,
)

ROWS_PER_TASK = 8


@inlined
def task_rows(task: int, rows: int) -> range:
    return range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK))


@inlined
def sum_of_squares(x: Pointer, start: int, width: int) -> np.float32:
    squares = splat(0.0)
    for column in range(start, start + width, 16):
        value = load(x, column)
        squares = fma(value, value, squares)
    return total(squares)  # type: ignore[no-any-return]


@inlined
def inverse_rms(x: Pointer, start: int, width: int, eps: np.float32) -> Vec:
    return splat(np.float32(1) / np.sqrt(sum_of_squares(x, start, width) / np.float32(width) + eps))


def rms_norm(job: Pointer, task: int, scratch: int) -> None:
    x, stride, out, out_stride, rows, width, group, weight, weight_length, eps = unpack(job, 10)
    for row in task_rows(task, rows):
        source, target = floats(x + 4 * row * stride), floats(out + 4 * row * out_stride)
        for start in range(0, width, group):
            factor = inverse_rms(source, start, group, as_float(eps))
            weights = floats(weight + 4 * (start % weight_length))
            for i in range(0, group, 16):
                store(target, start + i, load(source, start + i) * factor * load(weights, i))


def gate(job: Pointer, task: int, scratch: int) -> None:
    x, stride, out, out_stride, rows, width, gates, gate_stride, is_silu = unpack(job, 9)
    for row in task_rows(task, rows):
        for column in range(0, width, 16):
            opening = load(floats(gates), row * gate_stride + column)
            factor = sigmoid(opening) * opening if is_silu else sigmoid(opening)
            store(floats(out), row * out_stride + column, load(floats(x), row * stride + column) * factor)


def add_bias(job: Pointer, task: int, scratch: int) -> None:
    x, stride, out, out_stride, rows, width, bias = unpack(job, 7)
    for row in task_rows(task, rows):
        for column in range(0, width, 16):
            value = load(floats(x), row * stride + column) + load(floats(bias), column)
            store(floats(out), row * out_stride + column, value)


def add_gated(job: Pointer, task: int, scratch: int) -> None:
    """out += x * sigmoid(the row's one gate)"""
    x, stride, out, out_stride, rows, width, gates, gate_stride = unpack(job, 8)
    for row in task_rows(task, rows):
        factor, target = sigmoid(splat(floats(gates)[row * gate_stride])), floats(out + 4 * row * out_stride)
        for column in range(0, width, 16):
            store(target, column, fma(load(floats(x), row * stride + column), factor, load(target, column)))


def gather(job: Pointer, task: int, scratch: int) -> None:
    x, stride, out, out_stride, rows, width, sources = unpack(job, 7)
    for row in task_rows(task, rows):
        for column in range(0, width, 16):
            store(
                floats(out), row * out_stride + column, load(floats(x), longs(sources)[row] * stride + column)
            )
