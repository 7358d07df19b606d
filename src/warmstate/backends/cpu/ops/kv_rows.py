"""Reads and writes the stored rows of keys and values.

A block of 64 rows is brought from its pages into scratch memory, laid out as weights are. Rows in int8 follow
backends/int8_kv.py, and their queries are rounded too. A short int8 group has 16 values here.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from warmstate.backends.cpu.matmul.rotate import hadamard_lanes
from warmstate.backends.cpu.matmul.tile_int8_kv import QUERY_GROUP_BYTES, QUERY_SCALES_AT, emit_values
from warmstate.backends.cpu.runtime.host import FLOAT_ROWS, HOST
from warmstate.backends.cpu.runtime.pools import KvLayer
from warmstate.backends.cpu.runtime.simd import (
    I8,
    I16,
    I32,
    I64,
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
    at,
    first,
    floats,
    helper,
    inlined,
    ints,
    largest,
    load,
    load_bfloat16,
    longs,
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


@helper
def mix(head: Pointer, head_dim: int, is_key: bool) -> None:
    """Multiplies each group by a Hadamard matrix. A key is divided first, so that no sum overflows."""
    for i in range(0, head_dim, GROUP):
        length = min(GROUP, head_dim - i)
        factor = splat(1 / length if is_key else 1.0)
        low = hadamard_lanes(load(head, i) * factor, LANES)
        if length == GROUP:
            high = hadamard_lanes(load(head, i + 16) * factor, LANES)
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
    """Returns the largest magnitude. An infinity or a NaN gives NaN, so that rounding hides no fault."""
    magnitudes = splat(LEAST_PEAK)
    faults = splat(0.0)
    for i in range(start, stop, 16):
        magnitudes = maximum(magnitudes, absolute(load(source, i)))
        faults = faults + load(source, i) * splat(0.0)
    return largest(magnitudes) if total(faults) == 0 else np.float32(np.nan)


@inlined
def _codes(values: Vec, scale: Vec) -> Vec:
    """Rounds values to codes, which are zeros if the scale is NaN."""
    return where_less(splat(0.0), scale, nearest(values / scale), splat(0.0))


@helper
def store_int8_row(source: Pointer, row: int, head_dim: int) -> None:
    ints(row + (head_dim - 1) // STRIP * STRIP_BYTES)[0] = 0  # An unused scale still goes to disk.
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
    """Rounds a query to 16 bits, into its tile. `factor` multiplies its scores."""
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
    """Returns 16 values, from number `i` on."""
    return _load_values(_code_at(row, i), _scale_at(row, i))


KEYS = 64  # A block has so many keys.
VALUE_PANEL_BYTES = 64 * KEYS + 64  # The extra line keeps the panels in different cache sets.


class Keys(NamedTuple):
    """This says where a task finds its keys in the pages."""

    kv: KvLayer
    head_offset: int  # This counts from the start of an extent.
    row_bytes: int
    pages: int
    page_size: int
    first: int  # A sliding window hides the tokens before this one, which may have no page.
    stop: int


@helper
def locate(addresses: int, keys: Keys, start: int, zeros: int) -> None:
    """Writes the addresses of the block's keys, and then those of its values.

    Outside the keys they lead to zeros: other memory may hold NaN, which a weight of zero would not hide.
    """
    kv = keys.kv
    head = kv.address + keys.head_offset
    page = start // keys.page_size
    place = start % keys.page_size
    extent = 0
    for key in range(KEYS):
        if keys.first <= start + key < keys.stop:
            index = ints(keys.pages)[page] * keys.page_size + place
            if not 0 <= index - extent * kv.extent_tokens < kv.extent_tokens:  # Division is slow.
                extent = index // kv.extent_tokens
            address = head + extent * kv.extent_bytes + (index - extent * kv.extent_tokens) * keys.row_bytes
            longs(addresses)[key] = address
            longs(addresses)[KEYS + key] = address + kv.extent_tokens * keys.row_bytes
        else:
            longs(addresses)[key] = zeros
            longs(addresses)[KEYS + key] = zeros
        place += 1
        if place == keys.page_size:
            page += 1
            place = 0


@inlined
def key_panel_bytes(row_bytes: int) -> int:
    return 16 * ((row_bytes + 63) // 64 * 64) + 64


@inlined
def list_prefetches(prefetches: int, count: int, addresses: int, row_bytes: int) -> None:
    """Lists `count` addresses, spread evenly through a block's rows, for a product to prefetch."""
    per_row = (count + KEYS - 1) // KEYS
    step = row_bytes // per_row
    for key in range(KEYS):
        for piece in range(per_row):
            longs(prefetches)[key * per_row + piece] = longs(addresses)[key] + piece * step


@primitive(types.void, INT, INT, INT)
def _transpose(b: Builder, addresses: Value, offset: Value, target: Value) -> None:
    """Turns 16 words from each of 16 rows into 16 vectors that each hold one word of every row."""
    lanes = HOST.lanes
    words = ir.VectorType(I32, lanes)
    table = b.inttoptr(addresses, I64.as_pointer())
    target = b.inttoptr(target, I8.as_pointer())
    for first_row in range(0, 16, lanes):
        row_addresses = [b.add(b.load(at(b, table, first_row + row, I64)), offset) for row in range(lanes)]
        starts = [b.inttoptr(address, I8.as_pointer()) for address in row_addresses]
        for first_word in range(0, 16, lanes):
            rows = [b.load(at(b, start, 4 * first_word, words), align=4) for start in starts]
            for word, column in enumerate(_transposed(b, rows)):
                b.store(column, at(b, target, 64 * (first_word + word) + 4 * first_row, words), align=4)


def _transposed(b: Builder, square: list[Value]) -> list[Value]:
    """Swaps the two off-diagonal quarters of the square, then those of ever smaller squares."""
    rows = list(square)
    lanes = len(rows)
    size = lanes // 2
    while size:
        upper_lanes = [i - size + lanes if i & size else i for i in range(lanes)]
        lower_lanes = [i + size for i in upper_lanes]
        for row in range(lanes):
            if not row & size:
                upper = rows[row]
                lower = rows[row + size]
                rows[row] = shuffle(b, upper, lower, upper_lanes)
                rows[row + size] = shuffle(b, upper, lower, lower_lanes)
        size //= 2
    return rows


@inlined
def gather_keys(target: int, addresses: int, row_bytes: int) -> None:
    """Transposes the keys, which gives them the layout of packed weights."""
    panel_bytes = key_panel_bytes(row_bytes)
    for panel in range(KEYS // 16):
        for line in range(0, row_bytes, 64):
            _transpose(addresses + 128 * panel, line, target + panel * panel_bytes + 16 * line)


@inlined
def gather_values(target: int, addresses: int, head_dim: int, value_bytes: int) -> None:
    for key in range(KEYS):
        value = longs(addresses)[key]
        for i in range(0, head_dim, 16):
            loaded = load_bfloat16(value + 2 * i) if value_bytes == 2 else load(floats(value), i)
            store(floats(target + i // 16 * VALUE_PANEL_BYTES), 16 * key, loaded)


@inlined
def gather_int8_values(target: int, addresses: int, head_dim: int) -> None:
    for key in range(KEYS):
        value = longs(addresses)[key]
        for i in range(0, head_dim, 16):
            store(floats(target + i // 16 * VALUE_PANEL_BYTES), 16 * key, load_int8(value, i))
