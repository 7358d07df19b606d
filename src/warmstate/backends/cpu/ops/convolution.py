"""Holds the causal convolutions: the one before a recurrence, and the one that stands alone.

The state of either is its last inputs, oldest first.
"""

import math
from typing import NamedTuple

import numpy as np

from warmstate.backends.batch import BatchSpan
from warmstate.backends.cpu.ops.rowwise import dot
from warmstate.backends.cpu.ops.scan import (
    HISTORY,
    SPARE_HISTORY,
    LayerStates,
    restore,
    span_numbers,
    state_of,
)
from warmstate.backends.cpu.runtime.activations import Function, activate
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    Pointer,
    Vec,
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
from warmstate.cache.spans import NO_SLOT

TASK_CHANNELS = 256
ROWS_AHEAD = 8  # Rows lie too far apart for the processor to read ahead.


class Convolution(NamedTuple):
    x: Buffer  # A column is a channel.
    taps: int  # The layout is [CONV_TAPS][channel], oldest first.
    bias: int  # The address 0 means no bias.


@helper
def _convolve_rows(
    conv: Convolution, state: int, channel: int, width: int, start: int, stop: int, out: int, out_stride: int
) -> None:
    """Writes silu(convolution) of `width` channels for the rows [start, stop), and advances the history."""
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
        factor = splat(length / np.sqrt(dot(head, head, width) + np.float32(1e-6)))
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
        for tap in range(HISTORY):
            offset = tap * args.conv.x.width + channel
            restore(args.states, span, offset, width, state + 4 * offset)
        target = args.out.address + 4 * (span.first_row * args.out.stride + channel)
        _convolve_rows(
            args.conv, state, channel, width, span.first_row, span.end_row, target, args.out.stride
        )
        if part < 2 * args.key_heads:
            length = np.float32(1 / math.sqrt(width) if part < args.key_heads else 1)
            _normalise(args.out, span, channel, width, length)


class ShortConvolutionArgs(NamedTuple):
    states: LayerStates
    x: Buffer
    out: Buffer  # If this has no rows, only the state is wanted.
    taps: int
    tap_count: int
    dilation: int
    function: Function
    own_taps: Buffer  # `Ops.convolve` describes these, if they have rows.
    own_taps_scale: float


@inlined
def _history_row(args: ShortConvolutionArgs, slot: int, number: int) -> int:
    return args.states.address + slot * args.states.slot_bytes + 4 * number * args.x.width


@inlined
def _input_row(args: ShortConvolutionArgs, span: BatchSpan, row: int, channel: int, zeros: int) -> Pointer:
    """Returns an input row from `channel` on. Rows before the span are in the span's source slot."""
    if row >= span.first_row:
        return floats(args.x.address + 4 * (row * args.x.stride + channel))
    if span.source == NO_SLOT:
        return floats(zeros)
    number = (args.tap_count - 1) * args.dilation + row - span.first_row
    return floats(_history_row(args, span.source, number) + 4 * channel)


@inlined
def _taps_at(args: ShortConvolutionArgs, row: int, tap: int, channel: int) -> Vec:
    taps = load(floats(args.taps), tap * args.x.width + channel)
    if not args.own_taps.rows:
        return taps
    head = channel // (args.x.width * args.tap_count // args.own_taps.width)
    own = row_of(args.own_taps, row)[(head + 1) * args.tap_count - 1 - tap]
    return taps + splat(own * args.own_taps_scale)


def short_convolution(args: ShortConvolutionArgs, task: int, scratch: int) -> None:
    """A task is some channels of one sequence."""
    parts = (args.x.width + TASK_CHANNELS - 1) // TASK_CHANNELS
    channel = task % parts * TASK_CHANNELS
    width = min(TASK_CHANNELS, args.x.width - channel)
    history = (args.tap_count - 1) * args.dilation
    for i in range(0, width, 16):
        store(floats(scratch), i, splat(0.0))
    for number in span_numbers(args.states, task // parts):
        span = read(BatchSpan, args.states.spans, number)
        for row in range(span.first_row, span.end_row if args.out.rows else 0):
            target = row_of(args.out, row)
            for tap in range(args.tap_count):
                source = _input_row(args, span, row - history + tap * args.dilation, channel, scratch)
                for i in range(0, width, 16):
                    earlier = load(target, channel + i) if tap else splat(0.0)
                    value = fma(load(source, i), _taps_at(args, row, tap, channel + i), earlier)
                    is_last = tap == args.tap_count - 1
                    store(target, channel + i, activate(args.function, value) if is_last else value)
        # The oldest goes first, so that a slot which is its own source is read before it is overwritten.
        for kept in range(history if span.slot != NO_SLOT else 0):
            source = _input_row(args, span, span.end_row - history + kept, channel, scratch)
            for i in range(0, width, 16):
                store(floats(_history_row(args, span.slot, kept)), channel + i, load(source, i))
