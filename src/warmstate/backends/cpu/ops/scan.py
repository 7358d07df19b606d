"""Runs the recurrence of one head, token by token, with its state held in the processor's cache.

A layer's state is three rows of convolution history, then for each head [value_dim / 16][key_dim][16].
A task takes one sequence's spans in order, since each may start from the slot of the one before it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from warmstate.backends.batch import BatchSpan
from warmstate.backends.cpu.matmul.tile_parts import new_sums
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.prefetching import FIRST_LEVEL
from warmstate.backends.cpu.runtime.simd import (
    F32,
    FLOAT_POINTER,
    FLOATS,
    I64,
    INT,
    LANES,
    Builder,
    Value,
    at,
    broadcast,
    emit_fma,
    emit_prefetch,
    floats,
    helper,
    inlined,
    load,
    longs,
    prefetch,
    primitive,
    splat,
    store,
)
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.backends.cpu.runtime.threads import SCRATCH_BYTES
from warmstate.backends.memory import CONV_TAPS
from warmstate.cache.spans import NO_SLOT

TOKENS = 32  # So many go together, so that a strip of the state stays in the first-level cache.
TOKENS_AHEAD = 4
MAX_STATE_DIM = 256
STRIP = {16: 4, 8: 2, 4: 2}[HOST.lanes]  # So many panels of 16 state columns fill the registers.
STRIDE = MAX_STATE_DIM + 16  # The rows of a scratch buffer lie so far apart.
BUFFER_BYTES = 4 * TOKENS * STRIDE


class Gates(NamedTuple):
    decay: float
    gain: float


class ScanInputs(NamedTuple):
    k: int
    q: int
    v: int
    stride: int  # The rows of all three lie so far apart.
    gates: int  # This table has the Gates of each token.
    tokens: int
    tokens_left: int  # The count includes these tokens.


@inlined
def softplus(x: np.float32) -> np.float32:
    return x if x > 20 else np.float32(math.log1p(math.exp(np.float64(x))))


def _state_step(panels: int, corrects: bool) -> Any:
    """Makes one token's update of some panels: the delta rule's if it `corrects`, or else Mamba2's.

    S = decay * S + k (gain * (v - decay * S'k))'  or  S = decay * S + k (gain * v)';   out = S'q

    It reads S at `before` and writes it at `after`. If it `fetches_next`, it prefetches the following panels.
    """

    def emit(
        b: Builder,
        before: Value,
        after: Value,
        fetches_next: Value,
        depth: Value,
        k: Value,
        q: Value,
        v: Value,
        out: Value,
        decay: Value,
        gain: Value,
    ) -> None:
        decay = broadcast(b, decay, LANES)
        gain = broadcast(b, gain, LANES)

        def cells(state: Value, index: Value) -> list[Value]:
            """Returns what each panel holds for one element of the key."""
            starts = [b.gep(state, [b.mul(depth, I64(LANES * panel))]) for panel in range(panels)]
            return [at(b, start, b.mul(index, I64(LANES)), FLOATS) for start in starts]

        def element(vector: Value, index: Value) -> Value:
            return broadcast(b, b.load(at(b, vector, index, F32)), LANES)

        values = [b.load(at(b, v, LANES * panel, FLOATS), align=4) for panel in range(panels)]
        if corrects:
            # S'k is summed apart over even and odd elements, since two chains hide the latency of an FMA.
            recalled = new_sums(b, FLOATS, 2, panels)
            with cgutils.for_range(b, b.udiv(depth, I64(2))) as loop:
                for parity, sums in enumerate(recalled):
                    index = b.add(b.mul(loop.index, I64(2)), I64(parity))
                    key = element(k, index)
                    for cell, running in zip(cells(before, index), sums, strict=True):
                        b.store(emit_fma(b, b.load(cell, align=4), key, b.load(running)), running)
            values = [
                emit_fma(b, b.fneg(decay), b.fadd(b.load(even), b.load(odd)), value)
                for value, even, odd in zip(values, *recalled, strict=True)
            ]
        changes = [b.fmul(value, gain) for value in values]
        (outputs,) = new_sums(b, FLOATS, 1, panels)
        with cgutils.for_range(b, depth) as loop:
            key = element(k, loop.index)
            query = element(q, loop.index)
            with b.if_then(fetches_next):
                for cell in cells(b.gep(before, [b.mul(depth, I64(LANES * panels))]), loop.index):
                    emit_prefetch(b, cell, FIRST_LEVEL)
            # Panels may lie whole pages apart, and then a load from one would wait for a store to another.
            earlier = [b.load(cell, align=4) for cell in cells(before, loop.index)]
            b.fence("release", "singlethread")  # This emits no instruction, but keeps LLVM to that order.
            targets = cells(after, loop.index)
            for old, cell, change, running in zip(earlier, targets, changes, outputs, strict=True):
                updated = emit_fma(b, key, change, b.fmul(old, decay))
                b.store(updated, cell, align=4)
                b.store(emit_fma(b, updated, query, b.load(running)), running)
        for panel, running in enumerate(outputs):
            b.store(b.load(running), at(b, out, LANES * panel, FLOATS), align=4)

    states, vectors = [FLOAT_POINTER] * 2, [FLOAT_POINTER] * 4
    return primitive(types.void, *states, types.boolean, INT, *vectors, types.float32, types.float32)(emit)


@inlined
def _prefetch_token(inputs: ScanInputs, token: int, depth: int, width: int) -> None:
    """Rows lie too far apart for the processor to read ahead."""
    row = 4 * token * inputs.stride
    for offset in range(row, row + 4 * depth, 64):
        prefetch(inputs.k + offset)
        prefetch(inputs.q + offset)
    for offset in range(row, row + 4 * width, 64):
        prefetch(inputs.v + offset)


def _head_scan(corrects: bool) -> Any:
    wide_step = _state_step(STRIP, corrects)
    narrow_step = _state_step(1, corrects)

    def scan(source: int, state: int, depth: int, width: int, inputs: ScanInputs, out: int) -> None:
        """Advances the state at `source`, and leaves it at `state`, which may be the same address.

        `depth` is the size of a key, and `width` that of a value. Rows of `out` are STRIDE apart.
        """
        column = 0
        while column < width:
            is_wide = column + 16 * STRIP <= width
            strip = floats(state + 4 * column * depth)
            for t in range(inputs.tokens):
                before = strip if t else floats(source + 4 * column * depth)
                key = floats(inputs.k + 4 * t * inputs.stride)
                query = floats(inputs.q + 4 * t * inputs.stride)
                value = floats(inputs.v + 4 * (t * inputs.stride + column))
                target = floats(out + 4 * (t * STRIDE + column))
                decay, gain = read(Gates, inputs.gates, t)
                if not column and t + TOKENS_AHEAD < inputs.tokens_left:
                    _prefetch_token(inputs, t + TOKENS_AHEAD, depth, width)
                if is_wide:
                    fetches_next = t == 0 and column + 16 * STRIP < width
                    wide_step(before, strip, fetches_next, depth, key, query, value, target, decay, gain)
                else:
                    narrow_step(before, strip, False, depth, key, query, value, target, decay, gain)
            column += 16 * STRIP if is_wide else 16

    # The two would otherwise share a symbol.
    scan.__name__ = scan.__qualname__ = "delta_scan" if corrects else "mamba_scan"
    return helper(scan)


delta_scan: Callable[[int, int, int, int, ScanInputs, int], None] = _head_scan(corrects=True)
mamba_scan: Callable[[int, int, int, int, ScanInputs, int], None] = _head_scan(corrects=False)


HISTORY = CONV_TAPS - 1

# Draft tokens keep their copy of one head's state, and of the history, here in a thread's scratch memory.
SPARE_HEAD = 2 * BUFFER_BYTES
SPARE_HISTORY = SPARE_HEAD + 4 * MAX_STATE_DIM**2
MAX_CHANNELS = (SCRATCH_BYTES - SPARE_HISTORY) // (4 * HISTORY)


class LayerStates(NamedTuple):
    address: int  # This is the address of the layer's state in the first slot.
    slot_bytes: int
    spans: int  # This table has the BatchSpans of all sequences.
    first_spans: int  # This says where each sequence's spans begin among them, and where the last one's end.


@inlined
def span_numbers(states: LayerStates, sequence: int) -> range:
    return range(longs(states.first_spans)[sequence], longs(states.first_spans)[sequence + 1])


@inlined
def state_of(states: LayerStates, span: BatchSpan, offset: int, spare: int) -> int:
    """Returns the address of a span's state from float `offset` on. Draft tokens use `spare` instead."""
    if span.slot == NO_SLOT:
        return spare
    return states.address + span.slot * states.slot_bytes + 4 * offset


@inlined
def source_of(states: LayerStates, span: BatchSpan, offset: int, count: int, address: int) -> int:
    """Returns where a span's first token finds its state. That token makes the copy that `restore` would."""
    if span.source == NO_SLOT or span.first_row == span.end_row:
        restore(states, span, offset, count, address)
        return address
    return states.address + span.source * states.slot_bytes + 4 * offset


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
