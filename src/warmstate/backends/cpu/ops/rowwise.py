"""Kernels that treat each row alone. Widths are multiples of 16."""

from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.runtime.activations import SILU, Function, gated
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    Pointer,
    Vec,
    floats,
    fma,
    inlined,
    load,
    longs,
    sigmoid,
    splat,
    store,
    total,
)

MAX_ROW_TASKS = 128


def row_tasks(rows: int) -> int:
    return min(rows, MAX_ROW_TASKS)


@inlined
def task_rows(task: int, rows: int) -> range:
    tasks = min(rows, MAX_ROW_TASKS)
    return range(task * rows // tasks, (task + 1) * rows // tasks)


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


class RmsNormArgs(NamedTuple):
    x: Buffer
    out: Buffer
    gates: Buffer  # if it has rows, the result is multiplied by their `function`
    group: int  # columns that are normalised together
    weight: int
    weight_length: int
    eps: float
    function: Function = Function(SILU)


@inlined
def norm_group(args: RmsNormArgs, row: int, start: int) -> None:
    """The group that begins at column `start`."""
    source = row_of(args.x, row)
    target = row_of(args.out, row)
    factor = inverse_rms(source, start, args.group, args.eps)
    weights = floats(args.weight + 4 * (start % args.weight_length))
    for i in range(0, args.group, 16):
        value = load(source, start + i) * factor * load(weights, i)
        if args.gates.rows:
            value = gated(args.function, load(row_of(args.gates, row), start + i), value)
        store(target, start + i, value)


def rms_norm(args: RmsNormArgs, task: int, scratch: int) -> None:
    for row in task_rows(task, args.out.rows):
        for start in range(0, args.x.width, args.group):
            norm_group(args, row, start)


class GateArgs(NamedTuple):
    x: Buffer
    gates: Buffer
    out: Buffer
    function: Function


def gate(args: GateArgs, task: int, scratch: int) -> None:
    for row in task_rows(task, args.out.rows):
        source = row_of(args.x, row)
        gates = row_of(args.gates, row)
        target = row_of(args.out, row)
        for column in range(0, args.x.width, 16):
            store(target, column, gated(args.function, load(gates, column), load(source, column)))


class AddArgs(NamedTuple):
    x: Buffer
    out: Buffer
    scale: float


def add(args: AddArgs, task: int, scratch: int) -> None:
    """out = (out + x) * scale"""
    for row in task_rows(task, args.out.rows):
        source = row_of(args.x, row)
        target = row_of(args.out, row)
        for column in range(0, args.x.width, 16):
            store(target, column, (load(target, column) + load(source, column)) * splat(args.scale))


class FillArgs(NamedTuple):
    x: Buffer  # is repeated along each row. With no rows, it stands for zeros
    out: Buffer


def fill(args: FillArgs, task: int, scratch: int) -> None:
    for row in task_rows(task, args.out.rows):
        target = row_of(args.out, row)
        for column in range(0, args.out.width, 16):
            value = load(row_of(args.x, row), column % args.x.width) if args.x.rows else splat(0.0)
            store(target, column, value)


class SoftCapArgs(NamedTuple):
    x: Buffer
    cap: float


def soft_cap(args: SoftCapArgs, task: int, scratch: int) -> None:
    cap = splat(args.cap)
    slope = splat(2.0) / cap
    for row in task_rows(task, args.x.rows):
        target = row_of(args.x, row)
        for column in range(0, args.x.width, 16):
            store(target, column, fma(sigmoid(load(target, column) * slope), cap + cap, splat(-args.cap)))


class AddBiasArgs(NamedTuple):
    x: Buffer
    bias: int


def add_bias(args: AddBiasArgs, task: int, scratch: int) -> None:
    for row in task_rows(task, args.x.rows):
        target = row_of(args.x, row)
        for column in range(0, args.x.width, 16):
            store(target, column, load(target, column) + load(floats(args.bias), column))


class AddGatedArgs(NamedTuple):
    x: Buffer
    gates: Buffer  # one column
    out: Buffer


def add_gated(args: AddGatedArgs, task: int, scratch: int) -> None:
    """out += x * sigmoid(the row's gate)"""
    for row in task_rows(task, args.out.rows):
        source = row_of(args.x, row)
        target = row_of(args.out, row)
        factor = sigmoid(splat(row_of(args.gates, row)[0]))
        for column in range(0, args.x.width, 16):
            store(target, column, fma(load(source, column), factor, load(target, column)))


class GatherArgs(NamedTuple):
    x: Buffer
    out: Buffer
    sources: int  # for each row of `out`, its row of x


def gather(args: GatherArgs, task: int, scratch: int) -> None:
    for row in task_rows(task, args.out.rows):
        source = row_of(args.x, longs(args.sources)[row])
        target = row_of(args.out, row)
        for column in range(0, args.x.width, 16):
            store(target, column, load(source, column))
