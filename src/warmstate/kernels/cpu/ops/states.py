"""How a recurrent kernel finds its spans and their states.

A layer's state is three rows of convolution history, then for each head [value_dim / 16][key_dim][16].
A task takes one sequence's spans in order, since each may start from the slot of the one before it.
"""

from typing import NamedTuple

from warmstate.kernels.batch import BatchSpan
from warmstate.kernels.cpu.runtime.simd import floats, helper, inlined, load, longs, splat, store
from warmstate.kernels.ops import CONV_TAPS
from warmstate.plan import NO_SLOT

HISTORY = CONV_TAPS - 1


class LayerStates(NamedTuple):
    address: int  # of the layer's state in the first slot
    slot_bytes: int
    spans: int  # [BatchSpan], of all sequences
    first_spans: int  # where each sequence's spans begin among them, and where the last one's end


@inlined
def span_numbers(states: LayerStates, sequence: int) -> range:
    return range(longs(states.first_spans)[sequence], longs(states.first_spans)[sequence + 1])


@inlined
def state_in(states: LayerStates, slot: int) -> int:
    return states.address + slot * states.slot_bytes


@helper
def restore(states: LayerStates, span: BatchSpan, offset: int, count: int) -> None:
    """Gives `count` floats of a span's live slot their initial value: as they are, zero, or a copy."""
    if span.source == span.slot:
        return
    target = floats(state_in(states, span.slot) + 4 * offset)
    if span.source == NO_SLOT:
        for i in range(0, count, 16):
            store(target, i, splat(0.0))
    else:
        source = floats(state_in(states, span.source) + 4 * offset)
        for i in range(0, count, 16):
            store(target, i, load(source, i))
