"""The gated delta rule and the Mamba2 scan, token by token, with a head's state held in cache.

A layer's state is three rows of convolution history, then for each head [value_dim / 16][key_dim][16].
A task takes one sequence's rows in order, since each may start from the slot of the one before it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from warmstate.kernels.cpu.matmul.tile_parts import new_sums
from warmstate.kernels.cpu.ops.rowwise import inverse_rms, sum_of_squares
from warmstate.kernels.cpu.runtime.host import HOST
from warmstate.kernels.cpu.runtime.simd import (
    F32,
    FLOAT_POINTER,
    FLOATS,
    I64,
    INT,
    LANES,
    Builder,
    Pointer,
    Value,
    ahead,
    as_float,
    at,
    broadcast,
    emit_fma,
    exp,
    first,
    floats,
    fma,
    helper,
    inlined,
    load,
    longs,
    primitive,
    sigmoid,
    silu,
    splat,
    store,
    unpack,
)

ROW_WORDS = 4  # a StateRun
TOKENS = 32  # taken together, so that a strip of the state stays in the first-level cache
MAX_STATE_DIM = 256
STRIP = {16: 4, 8: 2, 4: 2}[HOST.lanes]  # panels of 16 state columns that fill the registers
STRIDE = MAX_STATE_DIM + 16
BUFFER = 4 * TOKENS * STRIDE


def _state_step(panels: int, corrects: bool) -> Any:
    """One token for some panels. With `corrects` it is the delta rule, and without it Mamba2:

    S = decay * S + k (gain * (v - decay * S'k))'  or  S = decay * S + k (gain * v)';   out = S'q
    """

    def emit(
        b: Builder, state: Value, depth: Value, k: Value, q: Value, v: Value, out: Value, *factors: Value
    ) -> None:
        decay, gain = (broadcast(b, factor, LANES) for factor in factors)
        starts = [b.gep(state, [b.mul(depth, I64(LANES * panel))]) for panel in range(panels)]

        def cells(row: Value) -> list[Value]:
            return [at(b, start, b.mul(row, I64(LANES)), FLOATS) for start in starts]

        values = [b.load(at(b, v, LANES * panel, FLOATS), align=4) for panel in range(panels)]
        if corrects:
            recalled = new_sums(b, FLOATS, 2, panels)  # even and odd rows: two chains hide the latency
            with cgutils.for_range(b, b.udiv(depth, I64(2))) as loop:
                for parity, sums in enumerate(recalled):
                    row = b.add(b.mul(loop.index, I64(2)), I64(parity))
                    key = broadcast(b, b.load(at(b, k, row, F32)), LANES)
                    for cell, running in zip(cells(row), sums, strict=True):
                        b.store(emit_fma(b, b.load(cell, align=4), key, b.load(running)), running)
            values = [
                emit_fma(b, b.fneg(decay), b.fadd(b.load(even), b.load(odd)), value)
                for value, even, odd in zip(values, *recalled, strict=True)
            ]
        changes = [b.fmul(value, gain) for value in values]
        (outputs,) = new_sums(b, FLOATS, 1, panels)
        with cgutils.for_range(b, depth) as loop:
            key, query = (broadcast(b, b.load(at(b, vector, loop.index, F32)), LANES) for vector in (k, q))
            for cell, change, running in zip(cells(loop.index), changes, outputs, strict=True):
                updated = emit_fma(b, key, change, b.fmul(b.load(cell, align=4), decay))
                b.store(updated, cell, align=4)
                b.store(emit_fma(b, updated, query, b.load(running)), running)
        for panel, running in enumerate(outputs):
            b.store(b.load(running), at(b, out, LANES * panel, FLOATS), align=4)

    return primitive(types.void, FLOAT_POINTER, INT, *[FLOAT_POINTER] * 4, types.float32, types.float32)(emit)


def _head_scan(corrects: bool) -> Any:
    wide, narrow = _state_step(STRIP, corrects), _state_step(1, corrects)

    def scan(
        state: int, depth: int, width: int, tokens: int, inputs: tuple[int, ...], out: int, factors: int
    ) -> None:
        """`inputs` are the addresses of k, q and v and their row stride. Rows of `out` are STRIDE apart."""
        k, q, v, stride = inputs
        column = 0
        while column < width:
            is_wide, strip = column + 16 * STRIP <= width, floats(state + 4 * column * depth)
            for t in range(tokens):
                key, query = floats(k + 4 * t * stride), floats(q + 4 * t * stride)
                value, target = floats(v + 4 * (t * stride + column)), floats(out + 4 * (t * STRIDE + column))
                decay, gain = floats(factors)[2 * t], floats(factors)[2 * t + 1]
                if is_wide:
                    wide(strip, depth, key, query, value, target, decay, gain)
                else:
                    narrow(strip, depth, key, query, value, target, decay, gain)
            column += 16 * STRIP if is_wide else 16

    scan.__name__ = scan.__qualname__ = "delta_scan" if corrects else "mamba_scan"
    return helper(scan)


_delta_scan: Callable[..., None] = _head_scan(corrects=True)
_mamba_scan: Callable[..., None] = _head_scan(corrects=False)


@helper
def _begin(states: int, slot_bytes: int, row: Pointer, offset: int, count: int) -> None:
    """Gives `count` floats of a row's live slot their initial value: restored, as they are, or zero."""
    _, _, slot, source = unpack(row, 4)
    target = floats(states + slot * slot_bytes + 4 * offset)
    if source == slot:
        return
    if source >= 0:
        for i in range(0, count, 16):
            store(target, i, load(floats(states + source * slot_bytes), offset + i))
    else:
        for i in range(0, count, 16):
            store(target, i, splat(0.0))


@helper
def _convolve(
    conv: tuple[int, ...],
    history: int,
    channel: int,
    width: int,
    start: int,
    stop: int,
    out: int,
    out_stride: int,
) -> None:
    """silu(causal convolution) of some channels for the tokens [start, stop)."""
    x, stride, channels, weights, bias = conv
    past, taps = floats(history + 4 * channel), floats(weights + 4 * channel)
    for token in range(start, stop):
        source, target = (
            floats(x + 4 * (token * stride + channel)),
            floats(out + 4 * (token - start) * out_stride),
        )
        for i in range(0, width, 16):
            value, newest = load(floats(bias), channel + i) if bias else splat(0.0), load(source, i)
            for tap in range(3):
                value = fma(load(past, tap * channels + i), load(taps, tap * channels + i), value)
                store(past, tap * channels + i, load(past, (tap + 1) * channels + i) if tap < 2 else newest)
            store(target, i, silu(fma(newest, load(taps, 3 * channels + i), value)))


@helper
def _normalise(x: int, tokens: int, width: int, scale: np.float32) -> None:
    for t in range(tokens):
        row = ahead(floats(x), t * STRIDE)
        factor = splat(scale / np.sqrt(sum_of_squares(row, 0, width) + np.float32(1e-6)))
        for i in range(0, width, 16):
            store(row, i, load(row, i) * factor)


@inlined
def _softplus(x: np.float32) -> np.float32:
    return x if x > 20 else np.float32(math.log1p(math.exp(np.float64(x))))


def delta_rule(job: Pointer, task: int, scratch: int) -> None:
    """A task is one key head of one sequence, with the value heads that read it."""
    (states, slot_bytes, first_rows, rows, key_heads, value_heads, key_dim, value_dim, tiled,
     conv_weights, decays, dt_bias, norm, eps, qkv, qkv_stride, z, z_stride, beta, beta_stride, dt, dt_stride,
     out, out_stride) = unpack(job, 24)  # fmt: skip
    sequence, key_head, group = task // key_heads, task % key_heads, value_heads // key_heads
    channels, head_floats = 2 * key_heads * key_dim + value_heads * value_dim, key_dim * value_dim
    conv = (qkv, qkv_stride, channels, conv_weights, 0)
    q, k, v, y, factors = (
        scratch,
        scratch + BUFFER,
        scratch + 2 * BUFFER,
        scratch + 3 * BUFFER,
        scratch + 4 * BUFFER,
    )
    q_channel, k_channel = key_head * key_dim, (key_heads + key_head) * key_dim
    for number in range(longs(first_rows)[sequence], longs(first_rows)[sequence + 1]):
        row = longs(rows + 8 * ROW_WORDS * number)
        state = states + row[2] * slot_bytes
        for tap in range(3):
            _begin(states, slot_bytes, row, tap * channels + q_channel, key_dim)
            _begin(states, slot_bytes, row, tap * channels + k_channel, key_dim)
        for start in range(row[0], row[1], TOKENS):
            stop = min(row[1], start + TOKENS)
            _convolve(conv, state, q_channel, key_dim, start, stop, q, np.int64(STRIDE))
            _convolve(conv, state, k_channel, key_dim, start, stop, k, np.int64(STRIDE))
            _normalise(q, stop - start, key_dim, np.float32(1 / math.sqrt(key_dim)))
            _normalise(k, stop - start, key_dim, np.float32(1))
            for member in range(group):
                head = member * key_heads + key_head if tiled else key_head * group + member
                v_channel, ssm = 2 * key_heads * key_dim + head * value_dim, 3 * channels + head * head_floats
                if start == row[0]:
                    for tap in range(3):
                        _begin(states, slot_bytes, row, tap * channels + v_channel, value_dim)
                    _begin(states, slot_bytes, row, ssm, head_floats)
                _convolve(conv, state, v_channel, value_dim, start, stop, v, np.int64(STRIDE))
                for t in range(stop - start):
                    step = _softplus(floats(dt)[(start + t) * dt_stride + head] + floats(dt_bias)[head])
                    floats(factors)[2 * t] = first(exp(splat(floats(decays)[head] * step)))
                    floats(factors)[2 * t + 1] = first(
                        sigmoid(splat(floats(beta)[(start + t) * beta_stride + head]))
                    )
                _delta_scan(state + 4 * ssm, key_dim, value_dim, stop - start, (k, q, v, STRIDE), y, factors)
                for t in range(stop - start):
                    factor = inverse_rms(floats(y), t * STRIDE, value_dim, as_float(eps))
                    for i in range(0, value_dim, 16):
                        value = load(floats(y), t * STRIDE + i) * factor * load(floats(norm), i)
                        opening = silu(load(floats(z), (start + t) * z_stride + head * value_dim + i))
                        store(floats(out), (start + t) * out_stride + head * value_dim + i, value * opening)


def convolve(job: Pointer, task: int, scratch: int) -> None:
    """A task is `span` channels of one sequence."""
    states, slot_bytes, first_rows, rows, channels, span, weights, bias, x, stride, out, out_stride = unpack(
        job, 12
    )
    parts = (channels + span - 1) // span
    sequence, channel = task // parts, task % parts * span
    width = min(span, channels - channel)
    for number in range(longs(first_rows)[sequence], longs(first_rows)[sequence + 1]):
        row = longs(rows + 8 * ROW_WORDS * number)
        for tap in range(3):
            _begin(states, slot_bytes, row, tap * channels + channel, width)
        conv, target = (x, stride, channels, weights, bias), out + 4 * (row[0] * out_stride + channel)
        _convolve(conv, states + row[2] * slot_bytes, channel, width, row[0], row[1], target, out_stride)


def mamba2(job: Pointer, task: int, scratch: int) -> None:
    """A task is one head of one sequence. The convolution has run, since heads share B and C."""
    (states, slot_bytes, first_rows, rows, heads, head_dim, groups, state_dim, decays, dt_bias, skip,
     dt_low, dt_high, xbc, stride, dt, dt_stride, out, out_stride) = unpack(job, 19)  # fmt: skip
    sequence, head = task // heads, task % heads
    x = xbc + 4 * head * head_dim
    b = xbc + 4 * (heads * head_dim + head // (heads // groups) * state_dim)
    c = b + 4 * groups * state_dim
    ssm = 3 * (heads * head_dim + 2 * groups * state_dim) + head * head_dim * state_dim
    y, factors = scratch, scratch + BUFFER
    for number in range(longs(first_rows)[sequence], longs(first_rows)[sequence + 1]):
        row = longs(rows + 8 * ROW_WORDS * number)
        _begin(states, slot_bytes, row, ssm, head_dim * state_dim)
        for start in range(row[0], row[1], TOKENS):
            tokens, offset = min(TOKENS, row[1] - start), 4 * start * stride
            for t in range(tokens):
                step = _softplus(floats(dt)[(start + t) * dt_stride + head] + floats(dt_bias)[head])
                step = min(max(step, as_float(dt_low)), as_float(dt_high))
                floats(factors)[2 * t], floats(factors)[2 * t + 1] = (
                    first(exp(splat(floats(decays)[head] * step))),
                    step,
                )
            inputs = (b + offset, c + offset, x + offset, stride)
            _mamba_scan(
                states + row[2] * slot_bytes + 4 * ssm, state_dim, head_dim, tokens, inputs, y, factors
            )
            for t in range(tokens):
                for i in range(0, head_dim, 16):
                    value = fma(
                        load(floats(x + offset), t * stride + i),
                        splat(floats(skip)[head]),
                        load(floats(y), t * STRIDE + i),
                    )
                    store(floats(out), (start + t) * out_stride + head * head_dim + i, value)
