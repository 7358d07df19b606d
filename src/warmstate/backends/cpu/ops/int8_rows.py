"""Writes and reads the rows of backends/int8_kv.py, and rounds their queries. A short group has 16 values."""

import numpy as np
from llvmlite import ir
from numba import types

from warmstate.backends.cpu.matmul.tile_int8_kv import QUERY_GROUP_BYTES, QUERY_SCALES_AT, emit_values
from warmstate.backends.cpu.runtime.host import FLOAT_ROWS
from warmstate.backends.cpu.runtime.simd import (
    FLOATS,
    I8,
    I16,
    I32,
    INT,
    INTS,
    LANES,
    SHORTS,
    VEC,
    Builder,
    Pointer,
    Value,
    Vec,
    absolute,
    emit_fma,
    first,
    floats,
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
from warmstate.backends.int8_kv import GROUP, LARGEST_CODE, LEAST_PEAK, SCALES_BYTES, STRIP, STRIP_BYTES

LARGEST_QUERY_CODE = 32767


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
def _peak(source: Pointer, start: int, stop: int) -> np.float32:
    """NaN for a group with an infinity or a NaN, which then reads as NaN: rounding must hide no fault."""
    magnitudes = splat(LEAST_PEAK)
    faults = splat(0.0)
    for i in range(start, stop, 16):
        magnitudes = maximum(magnitudes, absolute(load(source, i)))
        faults = faults + load(source, i) * splat(0.0)
    return largest(magnitudes) if total(faults) == 0 else np.float32(np.nan)


@inlined
def _codes(values: Vec, scale: Vec) -> Vec:
    """Zeros if the scale is NaN."""
    return where_less(splat(0.0), scale, nearest(values / scale), splat(0.0))


@helper
def store_int8_row(source: Pointer, row: int, head_dim: int) -> None:
    ints(row + (head_dim - 1) // STRIP * STRIP_BYTES)[0] = 0  # a scale with no group still goes to disk
    for start in range(0, head_dim, GROUP):
        stop = min(start + GROUP, head_dim)
        scale = round_to_bfloat16(splat(_peak(source, start, stop) / np.float32(LARGEST_CODE)))
        _store_scale(_scale_at(row, start), first(scale))
        for i in range(start, stop, 16):
            store_int8(_code_at(row, i), _codes(load(source, i), scale))


@primitive(types.void, INT, VEC)
def _store_pairs(b: Builder, address: Value, whole_numbers: Value) -> None:
    shorts = b.trunc(b.fptosi(whole_numbers, INTS), SHORTS)
    evens_first = [four + k for four in range(0, LANES, 4) for k in (0, 2, 1, 3)]
    b.store(shuffle(b, shorts, shorts, evens_first), b.inttoptr(address, SHORTS.as_pointer()), align=2)


@inlined
def rounded_query_bytes(head_dim: int) -> int:
    return (head_dim + GROUP - 1) // GROUP * QUERY_GROUP_BYTES


@helper
def round_query(source: Pointer, query: int, head_dim: int, factor: float, tiles: int) -> None:
    """To 16 bits, into its tile. `factor` multiplies its scores."""
    row = query % FLOAT_ROWS
    tile = tiles + (query - row) * rounded_query_bytes(head_dim)
    for start in range(0, head_dim, GROUP):
        stop = min(start + GROUP, head_dim)
        group = tile + FLOAT_ROWS * rounded_query_bytes(start)
        scale = _peak(source, start, stop) / np.float32(LARGEST_QUERY_CODE)
        floats(group + QUERY_SCALES_AT)[row] = scale * factor
        for i in range(start, stop, 16):
            _store_pairs(group + 2 * (GROUP * row + i - start), _codes(load(source, i), splat(scale)))


@primitive(VEC, INT, INT)
def _load_values(b: Builder, codes: Value, scale: Value) -> Value:
    return emit_values(b, b.inttoptr(codes, I8.as_pointer()), b.inttoptr(scale, I8.as_pointer()), LANES)


@inlined
def load_int8(row: int, i: int) -> Vec:
    """16 values, from number `i` on."""
    return _load_values(_code_at(row, i), _scale_at(row, i))
