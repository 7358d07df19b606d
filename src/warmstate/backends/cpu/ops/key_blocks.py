"""Brings a block of keys and values from their pages into scratch memory, laid out as weights are."""

from typing import NamedTuple

from llvmlite import ir
from numba import types

from warmstate.backends.cpu.ops.int8_rows import load_int8
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.pools import KvLayer
from warmstate.backends.cpu.runtime.simd import (
    I8,
    I32,
    I64,
    INT,
    Builder,
    Value,
    at,
    floats,
    helper,
    inlined,
    ints,
    load,
    load_bfloat16,
    longs,
    prefetch,
    primitive,
    shuffle,
    store,
)

KEYS = 64  # in a block
VALUE_PANEL_BYTES = 64 * KEYS + 64  # the extra line keeps the panels in different cache sets


class Keys(NamedTuple):
    """The keys that one task reads."""

    kv: KvLayer
    head_offset: int  # in an extent
    row_bytes: int
    pages: int
    page_size: int
    stop: int


@helper
def locate(addresses: int, keys: Keys, start: int, zeros: int) -> None:
    """Writes the addresses of the block's keys, and then those of its values.

    Past the end they lead to zeros: other memory may hold NaN, which a weight of zero would not hide.
    """
    kv = keys.kv
    head = kv.address + keys.head_offset
    page = start // keys.page_size
    place = start % keys.page_size
    extent = 0
    for key in range(KEYS):
        if start + key < keys.stop:
            index = ints(keys.pages)[page] * keys.page_size + place
            place += 1
            if place == keys.page_size:
                page += 1
                place = 0
            if not 0 <= index - extent * kv.extent_tokens < kv.extent_tokens:  # division is slow
                extent = index // kv.extent_tokens
            address = head + extent * kv.extent_bytes + (index - extent * kv.extent_tokens) * keys.row_bytes
            longs(addresses)[key] = address
            longs(addresses)[KEYS + key] = address + kv.extent_tokens * keys.row_bytes
        else:
            longs(addresses)[key] = zeros
            longs(addresses)[KEYS + key] = zeros


class WindowKeys(NamedTuple):
    """The keys that one task reads in a sliding window. See rings.py."""

    ring: int  # the head's
    window: int
    row_bytes: int
    start: int  # the first that is not in the ring, but among the step's own
    fresh: int  # where that one is
    fresh_stride_bytes: int
    stop: int


@helper
def locate_in_window(addresses: int, keys: WindowKeys, start: int, zeros: int) -> None:
    """As `locate` does."""
    place = start % keys.window
    for key in range(KEYS):
        token = start + key
        address = zeros
        to_value = 0
        if keys.start <= token < keys.stop:
            address = keys.fresh + (token - keys.start) * keys.fresh_stride_bytes
            to_value = keys.row_bytes
        elif keys.start - keys.window < token < keys.start:
            address = keys.ring + place * keys.row_bytes
            to_value = keys.window * keys.row_bytes
        longs(addresses)[key] = address
        longs(addresses)[KEYS + key] = address + to_value
        place = place + 1 if place + 1 < keys.window else 0


@inlined
def key_panel_bytes(row_bytes: int) -> int:
    return 16 * ((row_bytes + 63) // 64 * 64) + 64


@inlined
def list_wishes(wishes: int, count: int, addresses: int, row_bytes: int) -> None:
    """`count` addresses, evenly through a block's keys or values, for a product to prefetch."""
    per_row = (count + KEYS - 1) // KEYS
    step = row_bytes // per_row
    for key in range(KEYS):
        for piece in range(per_row):
            longs(wishes)[key * per_row + piece] = longs(addresses)[key] + piece * step


@inlined
def prefetch_rows(addresses: int, row_bytes: int) -> None:
    for key in range(KEYS):
        for line in range(0, row_bytes, 64):
            prefetch(longs(addresses)[key] + line)


@primitive(types.void, INT, INT, INT)
def _transpose(b: Builder, addresses: Value, offset: Value, target: Value) -> None:
    """16 words from each of 16 rows become 16 vectors that hold one word of every row."""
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
    """Transposed, the keys have the layout of packed weights."""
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
