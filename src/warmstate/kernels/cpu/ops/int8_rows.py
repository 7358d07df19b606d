"""Writes and reads the rows that kernels/int8_kv.py describes. A short group has 16 values."""

import numpy as np
from llvmlite import ir
from numba import types

from warmstate.kernels.cpu.matmul.tile_int8_kv import emit_values
from warmstate.kernels.cpu.runtime.simd import (
    FLOATS,
    I8,
    I16,
    I32,
    INT,
    LANES,
    VEC,
    Builder,
    Pointer,
    Value,
    Vec,
    absolute,
    emit_fma,
    first,
    helper,
    inlined,
    ints,
    largest,
    load,
    maximum,
    nearest,
    primitive,
    round_to_bfloat16,
    shuffle,
    splat,
    store,
    store_int8,
    total,
    where_less,
)
from warmstate.kernels.int8_kv import GROUP, LARGEST_CODE, LEAST_PEAK, SCALES_BYTES, STRIP, STRIP_BYTES


@primitive(VEC, VEC)
def _hadamard(b: Builder, x: Value) -> Value:
    for distance in (1, 2, 4, 8):
        signs = ir.Constant(FLOATS, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = emit_fma(b, x, signs, shuffle(b, x, x, [lane ^ distance for lane in range(LANES)]))
    return x


@helper
def mix(head: Pointer, head_dim: int, is_key: bool) -> None:
    """A key is divided first, so that no sum overflows."""
    for i in range(0, head_dim, GROUP):
        length = min(GROUP, head_dim - i)
        factor = splat(1 / length if is_key else 1.0)
        low = _hadamard(load(head, i) * factor)
        if length == GROUP:
            high = _hadamard(load(head, i + 16) * factor)
            store(head, i + 16, low - high)
            low = low + high
        store(head, i, low)


@inlined
def _scale_at(row: int, i: int) -> int:
    return row + i // STRIP * STRIP_BYTES + i % STRIP // GROUP * 2


@inlined
def _code_at(row: int, i: int) -> int:
    return row + i // STRIP * STRIP_BYTES + SCALES_BYTES + i % STRIP


@primitive(types.void, INT, types.float32)
def _store_scale(b: Builder, address: Value, scale: Value) -> None:
    b.store(b.trunc(b.lshr(b.bitcast(scale, I32), I32(16)), I16), b.inttoptr(address, I16.as_pointer()))


@helper
def store_int8_row(source: Pointer, row: int, head_dim: int) -> None:
    """A group with an infinity or a NaN reads as NaN, so that rounding hides no fault."""
    ints(row + (head_dim - 1) // STRIP * STRIP_BYTES)[0] = 0  # a scale with no group still goes to disk
    for start in range(0, head_dim, GROUP):
        stop = min(start + GROUP, head_dim)
        magnitudes = splat(LEAST_PEAK)
        faults = splat(0.0)
        for i in range(start, stop, 16):
            magnitudes = maximum(magnitudes, absolute(load(source, i)))
            faults = faults + load(source, i) * splat(0.0)
        peak = largest(magnitudes) if total(faults) == 0 else np.float32(np.nan)
        scale = round_to_bfloat16(splat(peak / np.float32(LARGEST_CODE)))
        _store_scale(_scale_at(row, start), first(scale))
        for i in range(start, stop, 16):
            codes = nearest(load(source, i) / scale)
            store_int8(_code_at(row, i), where_less(splat(0.0), scale, codes, splat(0.0)))


@primitive(VEC, INT, INT)
def _load_values(b: Builder, codes: Value, scale: Value) -> Value:
    return emit_values(b, b.inttoptr(codes, I8.as_pointer()), b.inttoptr(scale, I8.as_pointer()), LANES)


@inlined
def load_int8(row: int, i: int) -> Vec:
    """16 values, from number `i` on."""
    return _load_values(_code_at(row, i), _scale_at(row, i))
