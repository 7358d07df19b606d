"""Runs the delta rule and Mamba2 token by token in float32, so that a span may end anywhere.

A layer's part of a state is its convolution's last inputs, and then [heads, keys, values]. A sequence's
first span has its state when a step begins. A program carries it through all the spans, and leaves a copy in
each one's slot.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from warmstate.backends.memory import CONV_TAPS
from warmstate.backends.ops import DeltaRule, Mamba2
from warmstate.backends.triton.pool import Pool, state_places
from warmstate.backends.triton.step import Step
from warmstate.backends.triton.tiles import ALL_REGISTERS, STRIP_FLOATS, options

HISTORY = tl.constexpr(CONV_TAPS - 1)
CONVOLVED_ROWS = 16
CONVOLVED_CHANNELS = 64


@dataclass(frozen=True)
class Scan:
    """The kernels are compiled for these values. In Mamba2 the queries are C, the keys B and the values x."""

    is_delta: bool
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    tiled: bool
    first_query: int
    first_key: int
    first_value: int
    channels: int
    layer_floats: int
    slot_lines: int
    line_floats: int
    least_step: float = 0.0
    largest_step: float = 0.0


@triton.jit(do_not_specialize=["layer"])
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    slot_table: tl.tensor,
    sequences: tl.tensor,
    spans: tl.tensor,
    layer: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first_span = tl.load(sequences + 2 * tl.program_id(1))
    end_span = tl.load(sequences + 2 * tl.program_id(1) + 1)
    if first_span == end_span:
        return
    first_row = tl.load(spans + 3 * first_span)
    end_row = tl.load(spans + 3 * end_span - 2)
    columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_column = columns < S.channels
    offsets = layer * S.layer_floats + columns
    slot = tl.load(spans + 3 * first_span + 2)
    oldest = tl.load(pool + state_places(slot_table, slot, offsets, S.slot_lines, S.line_floats), is_column)
    places = state_places(slot_table, slot, offsets + S.channels, S.slot_lines, S.line_floats)
    older = tl.load(pool + places, is_column)
    places = state_places(slot_table, slot, offsets + 2 * S.channels, S.slot_lines, S.line_floats)
    newest = tl.load(pool + places, is_column)

    for first in range(first_row, end_row, ROWS):
        rows = (first + tl.arange(0, ROWS))[:, None]
        wanted = (rows < end_row) & is_column
        total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for tap in tl.static_range(HISTORY + 1):
            earlier = rows + tap - HISTORY
            inputs = tl.load(
                x + earlier.to(tl.int64) * S.channels + columns, wanted & (earlier >= first_row), 0.0
            )
            kept = tl.where(
                earlier == first_row - 1, newest, tl.where(earlier == first_row - 2, older, oldest)
            )
            inputs = tl.where(earlier >= first_row, inputs, kept)
            total += inputs * tl.load(taps + tap * S.channels + columns, is_column, 0.0)
        if not S.is_delta:
            total += tl.load(bias + columns, is_column, 0.0)
        tl.store(out + rows.to(tl.int64) * S.channels + columns, total / (1.0 + tl.exp(-total)), wanted)

    tl.debug_barrier()  # Every thread has read the history before any overwrites it.
    ages = tl.arange(0, HISTORY + 1)[:, None]
    for span in range(first_span, end_span):
        own_slot = tl.load(spans + 3 * span + 2)
        if own_slot >= 0:
            last = tl.load(spans + 3 * span + 1) - HISTORY + ages
            is_kept = (ages < HISTORY) & is_column
            history = tl.load(
                x + last.to(tl.int64) * S.channels + columns, is_kept & (last >= first_row), 0.0
            )
            history = tl.where(last >= first_row, history, tl.where(last == first_row - 1, newest, older))
            targets = state_places(
                slot_table, own_slot, offsets + ages * S.channels, S.slot_lines, S.line_floats
            )
            tl.store(pool + targets, history, is_kept)


@triton.jit(do_not_specialize=["layer"])
def _recur(
    mixed: tl.tensor,
    dt: tl.tensor,
    gains: tl.tensor,
    decay: tl.tensor,
    dt_bias: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    slot_table: tl.tensor,
    sequences: tl.tensor,
    spans: tl.tensor,
    layer: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """`gains` is the delta rule's beta for each row and head, or Mamba2's skip for each head."""
    head = tl.program_id(1)
    first_span = tl.load(sequences + 2 * tl.program_id(2))
    end_span = tl.load(sequences + 2 * tl.program_id(2) + 1)
    if first_span == end_span:
        return
    key_head = head % S.key_heads if S.tiled else head // (S.heads // S.key_heads)
    keys = tl.arange(0, KEYS)
    values = tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    is_key = keys < S.key_dim
    is_value = values < S.value_dim
    is_state = is_key[:, None] & is_value[None, :]
    first_float = layer * S.layer_floats + HISTORY * S.channels + head * S.key_dim * S.value_dim
    offsets = first_float + keys[:, None] * S.value_dim + values[None, :]
    slot = tl.load(spans + 3 * first_span + 2)
    state = tl.load(
        pool + state_places(slot_table, slot, offsets, S.slot_lines, S.line_floats), is_state, 0.0
    )
    rate = tl.load(decay + head)
    bias = tl.load(dt_bias + head)
    own_keys = key_head * S.key_dim + keys
    own_values = head * S.value_dim + values

    for span in range(first_span, end_span):
        first_row = tl.load(spans + 3 * span).to(tl.int64)
        for row in tl.range(first_row, tl.load(spans + 3 * span + 1), num_stages=3):
            inputs = mixed + row * S.channels
            query = tl.load(inputs + S.first_query + own_keys, is_key, 0.0)
            key = tl.load(inputs + S.first_key + own_keys, is_key, 0.0)
            value = tl.load(inputs + S.first_value + own_values, is_value, 0.0)
            raw = tl.load(dt + row * S.heads + head) + bias
            # This is softplus. Adding 1 would cost a small power most of its digits.
            power = tl.exp(-tl.abs(raw))
            series = power * (1.0 - power * (0.5 - power / 3.0))
            step = tl.maximum(raw, 0.0) + tl.where(power < 0.01, series, tl.log(1.0 + power))
            if S.is_delta:
                query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * S.key_dim)
                key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
                state *= tl.exp(rate * step)
                recalled = tl.sum(state * key[:, None], 0)
                written = (value - recalled) / (1.0 + tl.exp(-tl.load(gains + row * S.heads + head)))
            else:
                step = tl.minimum(tl.maximum(step, S.least_step), S.largest_step)
                state *= tl.exp(rate * step)
                written = step * value
            state = tl.fma(key[:, None], written[None, :], state)
            read = tl.sum(state * query[:, None], 0)
            if not S.is_delta:
                read += tl.load(gains + head) * value
            tl.store(out + row * S.heads * S.value_dim + own_values, read, is_value)
        own_slot = tl.load(spans + 3 * span + 2)
        if own_slot >= 0:
            targets = state_places(slot_table, own_slot, offsets, S.slot_lines, S.line_floats)
            tl.store(pool + targets, state, is_state)


def delta_rule(
    qkv: Tensor, beta: Tensor, dt: Tensor, rule: DeltaRule, layer: int, pool: Pool, step: Step
) -> Tensor:
    """Returns the output before its norm and gate."""
    key_width = rule.key_heads * rule.key_dim
    scan = Scan(
        is_delta=True,
        heads=rule.value_heads,
        key_heads=rule.key_heads,
        key_dim=rule.key_dim,
        value_dim=rule.value_dim,
        tiled=rule.tiled,
        first_query=0,
        first_key=key_width,
        first_value=2 * key_width,
        channels=qkv.shape[1],
        layer_floats=(CONV_TAPS - 1) * qkv.shape[1] + rule.value_heads * rule.key_dim * rule.value_dim,
        slot_lines=pool.slot_table.shape[1],
        line_floats=pool.floats.shape[1],
    )
    return _run(qkv, dt, beta, rule.conv, rule, scan, layer, pool, step)


def mamba2(xbc: Tensor, dt: Tensor, config: Mamba2, layer: int, pool: Pool, step: Step) -> Tensor:
    inner = config.heads * config.head_dim
    scan = Scan(
        is_delta=False,
        heads=config.heads,
        key_heads=config.groups,
        key_dim=config.state_dim,
        value_dim=config.head_dim,
        tiled=False,
        first_query=inner + config.groups * config.state_dim,
        first_key=inner,
        first_value=0,
        channels=xbc.shape[1],
        layer_floats=(CONV_TAPS - 1) * xbc.shape[1] + inner * config.state_dim,
        slot_lines=pool.slot_table.shape[1],
        line_floats=pool.floats.shape[1],
        least_step=float(config.dt_limits[0]),
        largest_step=float(config.dt_limits[1]),
    )
    return _run(xbc, dt, config.skip, config.conv_bias, config, scan, layer, pool, step)


def _run(
    x: Tensor,
    dt: Tensor,
    gains: Tensor,
    conv_bias: Tensor,
    config: DeltaRule | Mamba2,
    scan: Scan,
    layer: int,
    pool: Pool,
    step: Step,
) -> Tensor:
    states = pool.floats, pool.slot_table, step.sequences, step.spans, layer
    mixed = x.new_empty(x.shape)
    _convolve[triton.cdiv(scan.channels, CONVOLVED_CHANNELS), len(step.sequences)](
        x,
        config.conv,
        conv_bias,
        mixed,
        *states,
        scan,
        CONVOLVED_ROWS,
        CONVOLVED_CHANNELS,
        **options(),
    )
    out = x.new_zeros(len(x), scan.heads * scan.value_dim)  # Padded rows then choose alike.
    keys = triton.next_power_of_2(scan.key_dim)
    strip = min(triton.next_power_of_2(scan.value_dim), max(1, STRIP_FLOATS // keys))
    # A single warp's sums need no barrier.
    _recur[triton.cdiv(scan.value_dim, strip), scan.heads, len(step.sequences)](
        mixed,
        dt,
        gains,
        config.decay,
        config.dt_bias,
        out,
        *states,
        scan,
        keys,
        strip,
        **options(warps=1, registers=ALL_REGISTERS),
    )
    return out
