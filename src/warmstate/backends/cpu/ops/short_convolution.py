"""A causal convolution that stands alone. Its state is its last inputs, oldest first."""

from typing import NamedTuple

from warmstate.backends.batch import BatchSpan
from warmstate.backends.cpu.ops.convolution import TASK_CHANNELS
from warmstate.backends.cpu.ops.states import LayerStates, span_numbers
from warmstate.backends.cpu.runtime.activations import Function, activate
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import Pointer, floats, fma, inlined, load, splat, store
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.cache.spans import NO_SLOT


class ShortConvolutionArgs(NamedTuple):
    states: LayerStates
    x: Buffer
    out: Buffer  # with no rows, only the state is wanted
    taps: int
    tap_count: int
    dilation: int
    function: Function


@inlined
def _history_row(args: ShortConvolutionArgs, slot: int, number: int) -> int:
    return args.states.address + slot * args.states.slot_bytes + 4 * number * args.x.width


@inlined
def _input_row(args: ShortConvolutionArgs, span: BatchSpan, row: int, channel: int, zeros: int) -> Pointer:
    """From `channel` on. Rows before the span are in its source."""
    if row >= span.first_row:
        return floats(args.x.address + 4 * (row * args.x.stride + channel))
    if span.source == NO_SLOT:
        return floats(zeros)
    number = (args.tap_count - 1) * args.dilation + row - span.first_row
    return floats(_history_row(args, span.source, number) + 4 * channel)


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
                weights = floats(args.taps + 4 * (tap * args.x.width + channel))
                for i in range(0, width, 16):
                    value = fma(
                        load(source, i), load(weights, i), load(target, channel + i) if tap else splat(0.0)
                    )
                    store(
                        target,
                        channel + i,
                        activate(args.function, value) if tap == args.tap_count - 1 else value,
                    )
        # Oldest first, so that a slot which is its own source is read before it is overwritten.
        for kept in range(history if span.slot != NO_SLOT else 0):
            source = _input_row(args, span, span.end_row - history + kept, channel, scratch)
            for i in range(0, width, 16):
                store(floats(_history_row(args, span.slot, kept)), channel + i, load(source, i))
