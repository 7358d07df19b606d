"""Holds the kernels that treat each row alone. Widths are multiples of 16."""

from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.runtime.activations import SILU, Function, gated, soft_capped
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    Pointer,
    Vec,
    ahead,
    first,
    floats,
    fma,
    inlined,
    keep_first,
    load,
    longs,
    sigmoid,
    splat,
    store,
    total,
)
from warmstate.backends.matrix import Floats

MAX_ROW_TASKS = 128


def row_tasks(rows: int) -> int:
    return min(rows, MAX_ROW_TASKS)


@inlined
def task_rows(task: int, rows: int) -> range:
    tasks = min(rows, MAX_ROW_TASKS)
    return range(task * rows // tasks, (task + 1) * rows // tasks)


@inlined
def dot(x: Pointer, y: Pointer, width: int) -> np.float32:
    products = splat(0.0)
    for column in range(0, width, 16):
        products = fma(load(x, column), load(y, column), products)
    return total(products)  # type: ignore[no-any-return]


@inlined
def inverse_rms(x: Pointer, width: int, eps: np.float32) -> Vec:
    return splat(np.float32(1) / np.sqrt(dot(x, x, width) / np.float32(width) + eps))


class RmsNormArgs(NamedTuple):
    x: Buffer
    out: Buffer
    gates: Buffer  # If this has rows, the result is multiplied by their `function`.
    group: int  # So many columns are normalised together.
    weight: int
    weight_length: int
    eps: float
    function: Function = Function(SILU)


@inlined
def norm_group(args: RmsNormArgs, row: int, start: int) -> None:
    """Normalises the group that begins at column `start`."""
    source = row_of(args.x, row)
    target = row_of(args.out, row)
    factor = inverse_rms(ahead(source, start), args.group, args.eps)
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


class ClipNormArgs(NamedTuple):
    x: Buffer
    out: Buffer
    # This need not be a multiple of 16: what a group stores past its end, the next group overwrites.
    group: int
    weight: int
    limit: float


def clip_norm(args: ClipNormArgs, task: int, scratch: int) -> None:
    for row in task_rows(task, args.out.rows):
        target = row_of(args.out, row)
        for start in range(0, args.x.width, args.group):
            squares = splat(0.0)
            for i in range(0, args.group, 16):
                value = load(row_of(args.x, row), start + i) * load(floats(args.weight), start + i)
                value = keep_first(value, args.group - i, 0.0)
                squares = fma(value, value, squares)
                store(target, start + i, value)
            factor = splat(min(args.limit / (np.sqrt(total(squares)) + np.float32(1e-6)), np.float32(1)))
            for column in range(start, start + args.group, 16):
                store(target, column, load(target, column) * factor)


class GateArgs(NamedTuple):
    x: Buffer
    gates: Buffer  # If these are fewer than the columns of x, each serves a run of them.
    out: Buffer
    function: Function


def gate(args: GateArgs, task: int, scratch: int) -> None:
    run = args.x.width // args.gates.width
    for row in task_rows(task, args.out.rows):
        source = row_of(args.x, row)
        gates = row_of(args.gates, row)
        target = row_of(args.out, row)
        for column in range(0, args.x.width, 16):
            own = load(gates, column) if run == 1 else splat(gates[column // run])
            store(target, column, gated(args.function, own, load(source, column)))


class AddArgs(NamedTuple):
    x: Buffer
    out: Buffer
    scale: float


def add(args: AddArgs, task: int, scratch: int) -> None:
    """Computes out = (out + x) * scale."""
    for row in task_rows(task, args.out.rows):
        source = row_of(args.x, row)
        target = row_of(args.out, row)
        for column in range(0, args.x.width, 16):
            store(target, column, (load(target, column) + load(source, column)) * splat(args.scale))


def bias_args(x: Buffer, bias: Floats) -> AddArgs:
    """Makes `add` add one vector to every row of x, by giving that vector a stride of zero."""
    return AddArgs(Buffer(bias.ctypes.data, x.rows, x.width, stride=0), x, 1.0)


class FillArgs(NamedTuple):
    x: Buffer  # This is repeated along each row. If it has no rows, it stands for zeros.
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
    for row in task_rows(task, args.x.rows):
        target = row_of(args.x, row)
        for column in range(0, args.x.width, 16):
            store(target, column, soft_capped(load(target, column), args.cap))


class AddGatedArgs(NamedTuple):
    x: Buffer
    gates: Buffer  # Each row has one gate.
    out: Buffer


def add_gated(args: AddGatedArgs, task: int, scratch: int) -> None:
    """Computes out += x * sigmoid(the row's gate)."""
    for row in task_rows(task, args.out.rows):
        source = row_of(args.x, row)
        target = row_of(args.out, row)
        factor = sigmoid(splat(row_of(args.gates, row)[0]))
        for column in range(0, args.x.width, 16):
            store(target, column, fma(load(source, column), factor, load(target, column)))


class GatherArgs(NamedTuple):
    x: Buffer
    out: Buffer
    sources: int  # Each row of `out` names its row of x here.


def gather(args: GatherArgs, task: int, scratch: int) -> None:
    for row in task_rows(task, args.out.rows):
        source = row_of(args.x, longs(args.sources)[row])
        target = row_of(args.out, row)
        for column in range(0, args.x.width, 16):
            store(target, column, load(source, column))


class MixArgs(NamedTuple):
    normed: Buffer
    gates: Buffer
    out: Buffer
    inject: int  # The address 0 means that no shares are wanted.
    shares: Buffer


def mix(args: MixArgs, task: int, scratch: int) -> None:
    width = args.out.width
    streams = args.normed.width // width
    share = np.float32(1) / np.float32(streams)
    for row in task_rows(task, args.out.rows):
        normed = row_of(args.normed, row)
        gates = row_of(args.gates, row)
        for column in range(0, width, 16):
            mixed = splat(0.0)
            for i in range(column, args.normed.width, width):
                mixed = fma(sigmoid(load(gates, i)), load(normed, i), mixed)
            store(row_of(args.out, row), column, mixed * splat(share))
        for stream in range(streams if args.inject else 0):
            weights = floats(args.inject + 4 * stream * args.normed.width)
            score = dot(normed, weights, args.normed.width) * share
            row_of(args.shares, row)[stream] = np.float32(2) * first(sigmoid(splat(score)))


class InjectArgs(NamedTuple):
    streams: Buffer
    x: Buffer
    shares: Buffer


def inject(args: InjectArgs, task: int, scratch: int) -> None:
    for row in task_rows(task, args.x.rows):
        source = row_of(args.x, row)
        for stream in range(args.shares.width):
            target = ahead(row_of(args.streams, row), stream * args.x.width)
            share = splat(row_of(args.shares, row)[stream])
            for column in range(0, args.x.width, 16):
                store(target, column, fma(load(source, column), share, load(target, column)))


class GateStreamsArgs(NamedTuple):
    value: Buffer
    keys: Buffer
    queries: Buffer
    out: Buffer


def gate_streams(args: GateStreamsArgs, task: int, scratch: int) -> None:
    width = args.value.width
    for row in task_rows(task, args.out.rows):
        for start in range(0, args.out.width, width):
            score = dot(ahead(row_of(args.keys, row), start), ahead(row_of(args.queries, row), start), width)
            root = np.sqrt(max(abs(score) / np.sqrt(np.float32(width)), np.float32(1e-6)))
            factor = sigmoid(splat(root * np.sign(score)))
            for column in range(0, width, 16):
                store(row_of(args.out, row), start + column, load(row_of(args.value, row), column) * factor)
