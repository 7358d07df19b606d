"""The gated delta rule's recurrence. Its convolution is a stage of its own."""

from typing import NamedTuple

from warmstate.backends.batch import BatchSpan
from warmstate.backends.cpu.ops.rowwise import RmsNormArgs, norm_group
from warmstate.backends.cpu.ops.scan import (
    BUFFER_BYTES,
    STRIDE,
    TOKENS,
    Gates,
    ScanInputs,
    delta_scan,
    softplus,
)
from warmstate.backends.cpu.ops.states import (
    HISTORY,
    SPARE_HEAD,
    LayerStates,
    restore,
    span_numbers,
    state_of,
)
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    ahead,
    exp,
    first,
    floats,
    load,
    prefetch,
    sigmoid,
    splat,
    store,
)
from warmstate.backends.cpu.runtime.struct_access import read, write


class DeltaRuleArgs(NamedTuple):
    """`ops.DeltaRule` describes the parameters."""

    states: LayerStates
    qkv: Buffer  # side by side, after the convolution
    beta: Buffer
    dt: Buffer
    out: Buffer  # with no rows, only the state is wanted
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    strips: int  # of each head's values
    decay: int
    dt_bias: int
    tiled: bool
    norm: RmsNormArgs  # of `out`. It needs whole heads, so with several strips it is left to a later stage


def delta_rule(args: DeltaRuleArgs, task: int, scratch: int) -> None:
    """A task is one strip of one head of one sequence: no value's state depends on another's."""
    states = args.states
    qkv = args.qkv
    z = args.norm.gates
    key_dim = args.key_dim
    width = args.value_dim // args.strips
    sequence = task // (args.value_heads * args.strips)
    column = task % (args.value_heads * args.strips) * width
    head = column // args.value_dim
    key_head = head % args.key_heads if args.tiled else head // (args.value_heads // args.key_heads)
    offset = HISTORY * qkv.width + column * key_dim
    y = scratch
    gates = scratch + BUFFER_BYTES
    for number in span_numbers(states, sequence):
        span = read(BatchSpan, states.spans, number)
        state = state_of(states, span, offset, scratch + SPARE_HEAD)
        restore(states, span, offset, width * key_dim, state)
        for start in range(span.first_row, span.end_row, TOKENS):
            tokens = min(TOKENS, span.end_row - start)
            for t in range(tokens):
                dt = softplus(row_of(args.dt, start + t)[head] + floats(args.dt_bias)[head])
                decay = first(exp(splat(floats(args.decay)[head] * dt)))
                gain = first(sigmoid(splat(row_of(args.beta, start + t)[head])))
                write(gates, t, Gates(decay=decay, gain=gain))
                for i in range(column, column + width if args.out.rows else 0, 16):
                    prefetch(args.out.address + 4 * ((start + t) * args.out.stride + i))
                    prefetch(z.address + 4 * ((start + t) * z.stride + i))
            first_row = qkv.address + 4 * start * qkv.stride
            inputs = ScanInputs(
                k=first_row + 4 * (args.key_heads + key_head) * key_dim,
                q=first_row + 4 * key_head * key_dim,
                v=first_row + 4 * (2 * args.key_heads * key_dim + column),
                stride=qkv.stride,
                gates=gates,
                tokens=tokens,
                tokens_left=span.end_row - start,
            )
            delta_scan(state, key_dim, width, inputs, y)
            for t in range(tokens if args.out.rows else 0):
                target = ahead(row_of(args.out, start + t), column)
                for i in range(0, width, 16):
                    store(target, i, load(floats(y), t * STRIDE + i))
                if args.strips == 1:
                    norm_group(args.norm, start + t, column)
