"""The gated delta rule: convolution, recurrence and gated norm in one kernel."""

import math
from typing import NamedTuple

import numpy as np

from warmstate.kernels.batch import BatchSpan
from warmstate.kernels.cpu.ops.convolution import Convolution, convolve_rows, restore_history
from warmstate.kernels.cpu.ops.rowwise import inverse_rms, sum_of_squares
from warmstate.kernels.cpu.ops.scan import (
    BUFFER_BYTES,
    STRIDE,
    TOKENS,
    Gates,
    ScanInputs,
    delta_scan,
    softplus,
)
from warmstate.kernels.cpu.ops.states import (
    HISTORY,
    SPARE_HEAD,
    SPARE_HISTORY,
    LayerStates,
    restore,
    span_numbers,
    state_of,
)
from warmstate.kernels.cpu.runtime.program import Buffer, row_of
from warmstate.kernels.cpu.runtime.simd import (
    ahead,
    exp,
    first,
    floats,
    helper,
    load,
    sigmoid,
    silu,
    splat,
    store,
)
from warmstate.kernels.cpu.runtime.struct_access import read, write


class DeltaRuleArgs(NamedTuple):
    """`ops.DeltaRule` describes the parameters."""

    states: LayerStates
    conv: Convolution  # of the queries, keys and values, side by side
    z: Buffer
    beta: Buffer
    dt: Buffer
    out: Buffer  # with no rows, only the state is wanted
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    decay: int
    dt_bias: int
    norm: int
    eps: float
    tiled: bool


@helper
def _normalise(x: int, tokens: int, width: int, length: np.float32) -> None:
    for t in range(tokens):
        row = ahead(floats(x), t * STRIDE)
        factor = splat(length / np.sqrt(sum_of_squares(row, 0, width) + np.float32(1e-6)))
        for i in range(0, width, 16):
            store(row, i, load(row, i) * factor)


def delta_rule(args: DeltaRuleArgs, task: int, scratch: int) -> None:
    """A task is one key head of one sequence, with the value heads that read it."""
    states = args.states
    conv = args.conv
    key_dim = args.key_dim
    value_dim = args.value_dim
    sequence = task // args.key_heads
    key_head = task % args.key_heads
    group = args.value_heads // args.key_heads
    q_channel = key_head * key_dim
    k_channel = (args.key_heads + key_head) * key_dim
    q = scratch
    k = scratch + BUFFER_BYTES
    v = scratch + 2 * BUFFER_BYTES
    y = scratch + 3 * BUFFER_BYTES
    gates = scratch + 4 * BUFFER_BYTES
    for number in span_numbers(states, sequence):
        span = read(BatchSpan, states.spans, number)
        state = state_of(states, span, 0, scratch + SPARE_HISTORY)
        restore_history(states, span, conv, state, q_channel, key_dim)
        restore_history(states, span, conv, state, k_channel, key_dim)
        for start in range(span.first_row, span.end_row, TOKENS):
            stop = min(span.end_row, start + TOKENS)
            tokens = stop - start
            convolve_rows(conv, state, q_channel, key_dim, start, stop, q, STRIDE)
            convolve_rows(conv, state, k_channel, key_dim, start, stop, k, STRIDE)
            _normalise(q, tokens, key_dim, np.float32(1 / math.sqrt(key_dim)))
            _normalise(k, tokens, key_dim, np.float32(1))
            for member in range(group):
                head = member * args.key_heads + key_head if args.tiled else key_head * group + member
                v_channel = 2 * args.key_heads * key_dim + head * value_dim
                head_offset = HISTORY * conv.x.width + head * key_dim * value_dim
                head_state = state_of(states, span, head_offset, scratch + SPARE_HEAD)
                if start == span.first_row:
                    restore_history(states, span, conv, state, v_channel, value_dim)
                    restore(states, span, head_offset, key_dim * value_dim, head_state)
                convolve_rows(conv, state, v_channel, value_dim, start, stop, v, STRIDE)
                for t in range(tokens):
                    dt = softplus(row_of(args.dt, start + t)[head] + floats(args.dt_bias)[head])
                    decay = first(exp(splat(floats(args.decay)[head] * dt)))
                    gain = first(sigmoid(splat(row_of(args.beta, start + t)[head])))
                    write(gates, t, Gates(decay=decay, gain=gain))
                inputs = ScanInputs(k=k, q=q, v=v, stride=STRIDE, gates=gates, tokens=tokens)
                delta_scan(head_state, key_dim, value_dim, inputs, y)
                if not args.out.rows:
                    continue
                for t in range(tokens):
                    factor = inverse_rms(floats(y), t * STRIDE, value_dim, args.eps)
                    z = ahead(row_of(args.z, start + t), head * value_dim)
                    target = ahead(row_of(args.out, start + t), head * value_dim)
                    for i in range(0, value_dim, 16):
                        value = load(floats(y), t * STRIDE + i) * factor * load(floats(args.norm), i)
                        store(target, i, value * silu(load(z, i)))
