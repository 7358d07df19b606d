"""Holds the kernels of the gated delta rule and of Mamba2. The convolution is a stage before them."""

from typing import NamedTuple

from warmstate.backends.batch import BatchSpan
from warmstate.backends.cpu.ops.rowwise import RmsNormArgs, norm_group
from warmstate.backends.cpu.ops.scan import (
    BUFFER_BYTES,
    HISTORY,
    SPARE_HEAD,
    STRIDE,
    TOKENS,
    Gates,
    LayerStates,
    ScanInputs,
    delta_scan,
    mamba_scan,
    softplus,
    source_of,
    span_numbers,
    state_of,
)
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    ahead,
    exp,
    first,
    floats,
    fma,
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
    qkv: Buffer  # These lie side by side, after the convolution.
    beta: Buffer
    dt: Buffer
    out: Buffer  # If this has no rows, only the state is wanted.
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    strips: int  # Each head's values are cut into so many strips.
    decay: int
    dt_bias: int
    tiled: bool
    norm: RmsNormArgs  # The norm needs whole heads, so with several strips a later stage does it.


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
        source = source_of(states, span, offset, width * key_dim, state)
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
            delta_scan(source, state, key_dim, width, inputs, y)
            source = state
            for t in range(tokens if args.out.rows else 0):
                target = ahead(row_of(args.out, start + t), column)
                for i in range(0, width, 16):
                    store(target, i, load(floats(y), t * STRIDE + i))
                if args.strips == 1:
                    norm_group(args.norm, start + t, column)


class Mamba2Args(NamedTuple):
    """`ops.Mamba2` describes the parameters."""

    states: LayerStates
    xbc: Buffer  # These are x, B and C side by side, after the convolution.
    dt: Buffer
    out: Buffer  # If this has no rows, only the state is wanted.
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    decay: int
    dt_bias: int
    skip: int
    dt_min: float
    dt_max: float


def mamba2(args: Mamba2Args, task: int, scratch: int) -> None:
    """A task is one head of one sequence."""
    states = args.states
    xbc = args.xbc
    head_dim = args.head_dim
    state_dim = args.state_dim
    sequence = task // args.heads
    head = task % args.heads
    group = head // (args.heads // args.groups)
    x_column = head * head_dim
    b_column = args.heads * head_dim + group * state_dim
    c_column = b_column + args.groups * state_dim
    head_offset = HISTORY * xbc.width + head * head_dim * state_dim
    y = scratch
    gates = scratch + BUFFER_BYTES
    for number in span_numbers(states, sequence):
        span = read(BatchSpan, states.spans, number)
        state = state_of(states, span, head_offset, scratch + SPARE_HEAD)
        source = source_of(states, span, head_offset, head_dim * state_dim, state)
        for start in range(span.first_row, span.end_row, TOKENS):
            tokens = min(TOKENS, span.end_row - start)
            for t in range(tokens):
                dt = softplus(row_of(args.dt, start + t)[head] + floats(args.dt_bias)[head])
                dt = min(max(dt, args.dt_min), args.dt_max)
                decay = first(exp(splat(floats(args.decay)[head] * dt)))
                write(gates, t, Gates(decay=decay, gain=dt))
            first_row = xbc.address + 4 * start * xbc.stride
            inputs = ScanInputs(
                k=first_row + 4 * b_column,
                q=first_row + 4 * c_column,
                v=first_row + 4 * x_column,
                stride=xbc.stride,
                gates=gates,
                tokens=tokens,
                tokens_left=span.end_row - start,
            )
            mamba_scan(source, state, state_dim, head_dim, inputs, y)
            source = state
            if not args.out.rows:
                continue
            for t in range(tokens):
                x = ahead(row_of(xbc, start + t), x_column)
                target = ahead(row_of(args.out, start + t), x_column)
                skip = splat(floats(args.skip)[head])
                for i in range(0, head_dim, 16):
                    store(target, i, fma(load(x, i), skip, load(floats(y), t * STRIDE + i)))
