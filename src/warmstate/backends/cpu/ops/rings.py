"""The keys and values of a sliding window.

A layer's ring is [kv head][K, V][token % window][head_dim].
A step's own are rows of [kv head][K, V][head_dim].
"""

from typing import NamedTuple

from warmstate.backends.batch import BatchSpan
from warmstate.backends.cpu.ops.states import LayerStates, restore, span_numbers, state_of
from warmstate.backends.cpu.runtime.program import Buffer
from warmstate.backends.cpu.runtime.simd import ints, longs
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.cache.spans import NO_SLOT


class SlideArgs(NamedTuple):
    states: LayerStates
    keys: Buffer  # of the step. Its floats are only bytes here
    starts: int  # for each sequence, the number of its first token in the step
    window: int
    row_floats: int  # what one key's bytes come to


def slide(args: SlideArgs, task: int, scratch: int) -> None:
    """A task is the keys or the values of one head of one sequence."""
    states = args.states
    parts = args.keys.width // args.row_floats
    sequence = task // parts
    offset = task % parts * args.window * args.row_floats
    token = longs(args.starts)[sequence]
    for number in span_numbers(states, sequence):
        span = read(BatchSpan, states.spans, number)
        if span.slot == NO_SLOT:
            return
        ring = state_of(states, span, offset, 0)
        restore(states, span, offset, args.window * args.row_floats, ring)
        token += span.end_row - span.first_row
        for row in range(max(span.first_row, span.end_row - args.window), span.end_row):
            source = ints(args.keys.address + 4 * (row * args.keys.stride + task % parts * args.row_floats))
            target = ints(ring + 4 * ((token + row - span.end_row) % args.window) * args.row_floats)
            for i in range(args.row_floats):
                target[i] = source[i]
