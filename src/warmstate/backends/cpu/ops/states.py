"""How a recurrent kernel finds its spans and their states.

A layer's state is three rows of convolution history, then for each head [value_dim / 16][key_dim][16].
A task takes one sequence's spans in order, since each may start from the slot of the one before it.
"""

from typing import NamedTuple

from warmstate.backends.batch import BatchSpan
from warmstate.backends.cpu.ops.scan import BUFFER_BYTES, MAX_STATE_DIM
from warmstate.backends.cpu.runtime.simd import floats, helper, inlined, load, longs, splat, store
from warmstate.backends.cpu.runtime.threads import SCRATCH_BYTES
from warmstate.backends.memory import CONV_TAPS
from warmstate.cache.spans import NO_SLOT

HISTORY = CONV_TAPS - 1

# Where, in a thread's scratch memory, drafts have their copy of one head's state and of the history.
SPARE_HEAD = 2 * BUFFER_BYTES
SPARE_HISTORY = SPARE_HEAD + 4 * MAX_STATE_DIM**2
MAX_CHANNELS = (SCRATCH_BYTES - SPARE_HISTORY) // (4 * HISTORY)


class LayerStates(NamedTuple):
    address: int  # of the layer's state in the first slot
    slot_bytes: int
    spans: int  # [BatchSpan], of all sequences
    first_spans: int  # where each sequence's spans begin among them, and where the last one's end


@inlined
def span_numbers(states: LayerStates, sequence: int) -> range:
    return range(longs(states.first_spans)[sequence], longs(states.first_spans)[sequence + 1])


@inlined
def state_of(states: LayerStates, span: BatchSpan, offset: int, spare: int) -> int:
    """The address of the span's state from float `offset` on. Drafts have no slot, and use `spare`."""
    if span.slot == NO_SLOT:
        return spare
    return states.address + span.slot * states.slot_bytes + 4 * offset


@helper
def restore(states: LayerStates, span: BatchSpan, offset: int, count: int, address: int) -> None:
    """Gives `count` floats of a span's state, at `address`, their initial value: as is, zero, or a copy."""
    if span.source == span.slot:
        return
    target = floats(address)
    if span.source == NO_SLOT:
        for i in range(0, count, 16):
            store(target, i, splat(0.0))
    else:
        source = floats(states.address + span.source * states.slot_bytes + 4 * offset)
        for i in range(0, count, 16):
            store(target, i, load(source, i))
