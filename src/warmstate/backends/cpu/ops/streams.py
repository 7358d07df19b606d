"""Hyper-connections. A row holds several residual streams side by side."""

from typing import NamedTuple

import numpy as np

from warmstate.backends.activation import Activation
from warmstate.backends.cpu.matmul.products import Products
from warmstate.backends.cpu.ops.rowwise import row_tasks, task_rows
from warmstate.backends.cpu.runtime.program import Buffer, Program, address_of, row_of
from warmstate.backends.cpu.runtime.simd import (
    Pointer,
    ahead,
    first,
    floats,
    fma,
    inlined,
    load,
    sigmoid,
    splat,
    store,
    total,
)
from warmstate.backends.ops import StreamMix


@inlined
def _dot(x: Pointer, y: Pointer, width: int) -> np.float32:
    products = splat(0.0)
    for column in range(0, width, 16):
        products = fma(load(x, column), load(y, column), products)
    return total(products)  # type: ignore[no-any-return]


class MixArgs(NamedTuple):
    normed: Buffer
    gates: Buffer
    out: Buffer
    inject: int  # or 0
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
            score = _dot(normed, weights, args.normed.width) * share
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
            score = _dot(ahead(row_of(args.keys, row), start), ahead(row_of(args.queries, row), start), width)
            root = np.sqrt(max(abs(score) / np.sqrt(np.float32(width)), np.float32(1e-6)))
            factor = sigmoid(splat(root * np.sign(score)))
            for column in range(0, width, 16):
                store(row_of(args.out, row), start + column, load(row_of(args.value, row), column) * factor)


def mix_streams(
    program: Program, products: Products, normed: Buffer, how: StreamMix
) -> tuple[Buffer, Buffer]:
    out = program.buffer(normed.rows, normed.width // how.streams)
    shares = program.buffer(normed.rows, how.streams)
    with program.scope():
        (low,) = products.project(normed, [how.down])
        gates = program.buffer(normed.rows, normed.width)
        swish = Activation("swish", sharpness=1 / how.streams)  # scaled, it is silu(low / streams)
        products.project_into(gates, low, None, how.up, 1 / how.streams, add=False, activation=swish)
        program.add(mix, row_tasks(out.rows), MixArgs(normed, gates, out, address_of(how.inject), shares))
    return out, shares
