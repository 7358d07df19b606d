"""The short causal convolution before a recurrence."""

from typing import NamedTuple

from warmstate.kernels.batch import BatchSpan
from warmstate.kernels.cpu.ops.states import (
    HISTORY,
    SPARE_HISTORY,
    LayerStates,
    restore,
    span_numbers,
    state_of,
)
from warmstate.kernels.cpu.runtime.program import Buffer, row_of
from warmstate.kernels.cpu.runtime.simd import ahead, floats, fma, helper, inlined, load, silu, splat, store
from warmstate.kernels.cpu.runtime.struct_access import read

TASK_CHANNELS = 256


class Convolution(NamedTuple):
    x: Buffer  # a column is a channel
    taps: int  # [CONV_TAPS][channel], oldest first
    bias: int  # or 0 for none


@inlined
def restore_history(
    states: LayerStates, span: BatchSpan, conv: Convolution, state: int, channel: int, width: int
) -> None:
    for tap in range(HISTORY):
        offset = tap * conv.x.width + channel
        restore(states, span, offset, width, state + 4 * offset)


@helper
def convolve_rows(
    conv: Convolution, state: int, channel: int, width: int, start: int, stop: int, out: int, out_stride: int
) -> None:
    """silu(convolution) of `width` channels for the rows [start, stop). It moves the state's history on."""
    channels = conv.x.width
    history = floats(state + 4 * channel)
    taps = floats(conv.taps + 4 * channel)
    for row in range(start, stop):
        source = ahead(row_of(conv.x, row), channel)
        target = floats(out + 4 * (row - start) * out_stride)
        for i in range(0, width, 16):
            value = load(floats(conv.bias), channel + i) if conv.bias else splat(0.0)
            newest = load(source, i)
            for tap in range(HISTORY):
                here = tap * channels + i
                value = fma(load(history, here), load(taps, here), value)
                store(history, here, load(history, here + channels) if tap < HISTORY - 1 else newest)
            store(target, i, silu(fma(newest, load(taps, HISTORY * channels + i), value)))


class ConvolveArgs(NamedTuple):
    states: LayerStates
    conv: Convolution
    out: Buffer
    tasks_per_sequence: int


def convolve(args: ConvolveArgs, task: int, scratch: int) -> None:
    """A task is TASK_CHANNELS channels of one sequence."""
    sequence = task // args.tasks_per_sequence
    channel = task % args.tasks_per_sequence * TASK_CHANNELS
    width = min(TASK_CHANNELS, args.conv.x.width - channel)
    for number in span_numbers(args.states, sequence):
        span = read(BatchSpan, args.states.spans, number)
        state = state_of(args.states, span, 0, scratch + SPARE_HISTORY)
        restore_history(args.states, span, args.conv, state, channel, width)
        target = args.out.address + 4 * (span.first_row * args.out.stride + channel)
        convolve_rows(args.conv, state, channel, width, span.first_row, span.end_row, target, args.out.stride)
