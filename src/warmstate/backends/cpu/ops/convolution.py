"""The short causal convolution before a recurrence."""

import math
from typing import NamedTuple

import numpy as np

from warmstate.backends.batch import BatchSpan
from warmstate.backends.cpu.ops.rowwise import sum_of_squares
from warmstate.backends.cpu.ops.states import (
    HISTORY,
    SPARE_HISTORY,
    LayerStates,
    restore,
    span_numbers,
    state_of,
)
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    ahead,
    floats,
    fma,
    helper,
    inlined,
    load,
    prefetch,
    silu,
    splat,
    store,
)
from warmstate.backends.cpu.runtime.struct_access import read

TASK_CHANNELS = 256
ROWS_AHEAD = 8  # rows lie too far apart for the processor to read ahead


class Convolution(NamedTuple):
    x: Buffer  # a column is a channel
    taps: int  # [CONV_TAPS][channel], oldest first
    bias: int  # or 0 for none


@inlined
def _restore_history(
    states: LayerStates, span: BatchSpan, conv: Convolution, state: int, channel: int, width: int
) -> None:
    for tap in range(HISTORY):
        offset = tap * conv.x.width + channel
        restore(states, span, offset, width, state + 4 * offset)


@helper
def _convolve_rows(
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
            if row + ROWS_AHEAD < stop:
                prefetch(conv.x.address + 4 * ((row + ROWS_AHEAD) * conv.x.stride + channel + i))
                prefetch(out + 4 * ((row + ROWS_AHEAD - start) * out_stride + i))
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
    task_channels: int
    # The delta rule's queries and then its keys come first, and each head of them is one task's channels.
    key_heads: int = 0


@inlined
def _normalise(out: Buffer, span: BatchSpan, channel: int, width: int, length: np.float32) -> None:
    for row in range(span.first_row, span.end_row):
        head = ahead(row_of(out, row), channel)
        factor = splat(length / np.sqrt(sum_of_squares(head, 0, width) + np.float32(1e-6)))
        for i in range(0, width, 16):
            store(head, i, load(head, i) * factor)


def convolve(args: ConvolveArgs, task: int, scratch: int) -> None:
    """A task is some channels of one sequence."""
    parts = (args.conv.x.width + args.task_channels - 1) // args.task_channels
    sequence = task // parts
    part = task % parts
    channel = part * args.task_channels
    width = min(args.task_channels, args.conv.x.width - channel)
    for number in span_numbers(args.states, sequence):
        span = read(BatchSpan, args.states.spans, number)
        state = state_of(args.states, span, 0, scratch + SPARE_HISTORY)
        _restore_history(args.states, span, args.conv, state, channel, width)
        target = args.out.address + 4 * (span.first_row * args.out.stride + channel)
        _convolve_rows(
            args.conv, state, channel, width, span.first_row, span.end_row, target, args.out.stride
        )
        if part < 2 * args.key_heads:
            length = np.float32(1 / math.sqrt(width) if part < args.key_heads else 1)
            _normalise(args.out, span, channel, width, length)
