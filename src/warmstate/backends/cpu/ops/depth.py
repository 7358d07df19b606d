"""These kernels let a token's layers read the outputs of its earlier layers and passes."""

from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.ops.rowwise import dot, inverse_rms, task_rows
from warmstate.backends.cpu.runtime.activations import soft_capped
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import ahead, exp, first, floats, fma, load, splat, store
from warmstate.backends.cpu.runtime.struct_access import read

EPS = 1e-6


class AttendOverDepthArgs(NamedTuple):
    sources: int  # This is a table of Buffer.
    source_count: int
    queries: int
    width: int
    out: Buffer  # A row has the results of all the queries side by side.


def attend_over_depth(args: AttendOverDepthArgs, task: int, scratch: int) -> None:
    count = args.source_count
    width = args.width
    factors = floats(scratch)  # These normalise the sources.
    weights = floats(scratch + 4 * count)
    for row in task_rows(task, args.out.rows):
        for number in range(count):
            source = row_of(read(Buffer, args.sources, number), row)
            factors[number] = first(inverse_rms(source, width, np.float32(EPS)))
        for start in range(0, args.out.width, width):
            peak = np.float32(-np.inf)
            for number in range(count):
                source = row_of(read(Buffer, args.sources, number), row)
                score = dot(source, floats(args.queries + 4 * start), width) * factors[number]
                weights[number] = score / np.sqrt(np.float32(width))
                peak = max(peak, weights[number])
            denominator = np.float32(0)
            for number in range(count):
                weights[number] = first(exp(splat(weights[number] - peak)))
                denominator += weights[number]
            target = ahead(row_of(args.out, row), start)
            for number in range(count):
                source = row_of(read(Buffer, args.sources, number), row)
                weight = splat(weights[number] / denominator * factors[number])
                for column in range(0, width, 16):
                    earlier = load(target, column) if number else splat(0.0)
                    store(target, column, fma(load(source, column), weight, earlier))


class GateMessageArgs(NamedTuple):
    x: Buffer
    message: Buffer
    forget: Buffer
    gain: Buffer
    out: Buffer


def gate_message(args: GateMessageArgs, task: int, scratch: int) -> None:
    for row in task_rows(task, args.out.rows):
        for column in range(0, args.out.width, 16):
            kept = splat(1.0) - soft_capped(load(row_of(args.forget, row), column), 1.0)
            gain = soft_capped(load(row_of(args.gain, row), column), 1.0)
            added = gain * load(row_of(args.message, row), column)
            store(row_of(args.out, row), column, fma(kept, load(row_of(args.x, row), column), added))
