"""This kernel rotates the input of a matrix that has a Hadamard rotation folded into it."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir

from warmstate.backends.cpu.matmul.inputs import Inputs, read_input
from warmstate.backends.cpu.ops.rowwise import task_rows
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    FLOATS,
    INT,
    LANES,
    VEC,
    Builder,
    Value,
    emit_fma,
    floats,
    load,
    longs,
    primitive,
    shuffle,
    splat,
    store,
)


@primitive(VEC, VEC, INT)
def hadamard_lanes(b: Builder, x: Value, block: Value) -> Value:
    """Multiplies each `block` lanes, or all 16 if that is fewer, by an unnormalised Hadamard matrix."""
    for distance in (1, 2, 4, 8):
        signs = ir.Constant(FLOATS, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        mixed = emit_fma(b, x, signs, shuffle(b, x, x, [lane ^ distance for lane in range(LANES)]))
        x = b.select(b.icmp_signed(">", block, block.type(distance)), mixed, x)
    return x


class RotateArgs(NamedTuple):
    inputs: Inputs
    out: Buffer
    block: int  # `Hadamard` describes this field and the next two.
    signs: int
    sources: int


def rotate(args: RotateArgs, task: int, scratch: int) -> None:
    width = args.out.width
    factor = splat(args.inputs.scale / np.sqrt(np.float32(args.block)))
    for row in task_rows(task, args.out.rows):
        target = row_of(args.out, row)
        for start in range(0, width, max(LANES, args.block)):
            for column in range(start, start + args.block, LANES):
                value = read_input(args.inputs, row, longs(args.sources)[column], factor)
                store(target, column, hadamard_lanes(value * load(floats(args.signs), column), args.block))
            distance = LANES
            while distance < args.block:
                for first in range(start, start + args.block, 2 * distance):
                    for column in range(first, first + distance, LANES):
                        low = load(target, column)
                        high = load(target, column + distance)
                        store(target, column, low + high)
                        store(target, column + distance, low - high)
                distance *= 2
