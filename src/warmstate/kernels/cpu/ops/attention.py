"""Paged attention.

Keys are taken in blocks of 64 by absolute position, as stored, with an online softmax. One code path
serves prefill and decode, so a query's result does not depend on the queries beside it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from warmstate.kernels.cpu.matmul.tiles import Operands, multiply_block
from warmstate.kernels.cpu.runtime.host import FLOAT_ROWS, HOST
from warmstate.kernels.cpu.runtime.pools import KvLayer
from warmstate.kernels.cpu.runtime.program import Buffer, row_of
from warmstate.kernels.cpu.runtime.simd import (
    I8,
    I32,
    I64,
    INT,
    Builder,
    Pointer,
    Value,
    ahead,
    at,
    exp,
    first,
    floats,
    fma,
    helper,
    inlined,
    ints,
    keep_first,
    largest,
    load,
    load_bfloat16,
    longs,
    maximum,
    prefetch,
    primitive,
    shuffle,
    splat,
    store,
    total,
)
from warmstate.kernels.cpu.runtime.struct_access import read

KEYS = 64  # in a block
MAX_HEAD_DIM = 256
MAX_QUERIES = 180 // FLOAT_ROWS * FLOAT_ROWS  # in one task: whole tiles
SUM_STRIDE = MAX_HEAD_DIM + 16
VALUE_PANEL_BYTES = 64 * KEYS + 64  # the extra line keeps the panels in different cache sets

# Offsets in a thread's scratch memory.
QUERIES = 0  # scaled, and packed in tiles
SUMS = QUERIES + 4 * MAX_QUERIES * MAX_HEAD_DIM  # each query's weighted sum of values so far
KEY_PANELS = SUMS + 4 * MAX_QUERIES * SUM_STRIDE
VALUE_PANELS = KEY_PANELS + 4 * KEYS * (MAX_HEAD_DIM + 32)
DENOMINATORS = VALUE_PANELS + VALUE_PANEL_BYTES * MAX_HEAD_DIM // 16  # each query's, in 16 parts
SCORES = DENOMINATORS + 64 * MAX_QUERIES  # of one tile of queries
WEIGHTS = SCORES + 4 * FLOAT_ROWS * KEYS  # their exponentials, packed as a tile
ZEROS = WEIGHTS + 4 * FLOAT_ROWS * KEYS  # stands for keys and values past the end
ADDRESSES = ZEROS + 4 * MAX_HEAD_DIM  # of the keys of this block and the next
RESCALES = ADDRESSES + 16 * KEYS  # what the tile's earlier sums are multiplied by
MAXIMA = RESCALES + 64  # each query's highest score so far


class AttentionTask(NamedTuple):
    """Some consecutive tokens of one sequence, in some heads that read the same KV head."""

    pages: int  # the address of the sequence's page table
    first_row: int
    first_position: int
    tokens: int
    kv_head: int
    first_head: int
    heads: int


class AttendArgs(NamedTuple):
    q: Buffer
    out: Buffer
    kv: KvLayer
    head_dim: int
    scale: float
    tasks: int  # [AttentionTask]


class _Keys(NamedTuple):
    """The keys that one task reads."""

    kv: KvLayer
    head_offset: int  # in an extent
    row_bytes: int
    pages: int
    stop: int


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
def _update_softmax(scratch: int, tile_row: int, query: int, visible: int) -> None:
    """Turns a query's scores for one block into weights, and says how to rescale its sums so far."""
    scores = floats(scratch + SCORES + 4 * tile_row * KEYS)
    if visible < KEYS:
        for i in range(0, KEYS, 16):
            store(scores, i, keep_first(load(scores, i), visible - i, -np.inf))
    highest = maximum(maximum(load(scores, 0), load(scores, 16)), maximum(load(scores, 32), load(scores, 48)))
    old_max = floats(scratch + MAXIMA)[query]
    new_max = max(old_max, largest(highest))
    rescale = exp(splat(old_max - new_max)) if new_max > old_max else splat(1.0)
    floats(scratch + MAXIMA)[query] = new_max
    floats(scratch + RESCALES)[tile_row] = first(rescale)
    added = splat(0.0)
    for i in range(0, KEYS, 16):
        weight = exp(load(scores, i) - splat(new_max))
        store(floats(scratch + WEIGHTS), i * FLOAT_ROWS + 16 * tile_row, weight)
        added = added + weight
    denominators = floats(scratch + DENOMINATORS)
    store(denominators, 16 * query, fma(load(denominators, 16 * query), rescale, added))


@helper
def _locate(addresses: Pointer, keys: _Keys, start: int, zeros: int) -> None:
    """Writes the addresses of the block of keys from `start`. Those past the end lead to zeros."""
    kv = keys.kv
    head = kv.address + keys.head_offset
    for key in range(KEYS):
        if start + key < keys.stop:
            # Unsigned 32-bit division is the fastest.
            position = np.uint32(start + key)
            page_size = np.uint32(kv.page_size)
            index = np.uint32(ints(keys.pages)[position // page_size] * kv.page_size + position % page_size)
            extent = np.int64(index // np.uint32(kv.extent_tokens))
            token = np.int64(index) - extent * kv.extent_tokens
            addresses[key] = head + extent * kv.extent_bytes + token * keys.row_bytes
        else:
            addresses[key] = zeros


@inlined
def _gather_keys(scratch: int, here: int, upcoming: int, row_bytes: int, panel_bytes: int) -> None:
    """Transposed, the keys have the layout of packed weights."""
    for panel in range(KEYS // 16):
        for line in range(0, row_bytes, 64):
            _transpose(here + 128 * panel, line, scratch + KEY_PANELS + panel * panel_bytes + 16 * line)
        for key in range(16 * panel, 16 * panel + 16):
            for line in range(0, row_bytes, 64):
                prefetch(longs(upcoming)[key] + line)


@inlined
def _gather_values(
    scratch: int, here: int, upcoming: int, count: int, key_to_value: int, head_dim: int, value_bytes: int
) -> None:
    for key in range(KEYS):
        # Past the end, stay on the zeros: other memory may hold NaN, which a weight of zero would not hide.
        value = longs(here)[key] + (key_to_value if key < count else 0)
        for i in range(0, head_dim, 16):
            loaded = load_bfloat16(value + 2 * i) if value_bytes == 2 else load(floats(value), i)
            store(floats(scratch + VALUE_PANELS + i // 16 * VALUE_PANEL_BYTES), 16 * key, loaded)
        for line in range(0, head_dim * value_bytes, 64):
            prefetch(longs(upcoming)[key] + key_to_value + line)


@inlined
def _head_of(buffer: Buffer, work: AttentionTask, query: int, head_dim: int) -> Pointer:
    """A task's queries are numbered by token, and then by head."""
    row = row_of(buffer, work.first_row + query // work.heads)
    return ahead(row, (work.first_head + query % work.heads) * head_dim)


def attend(key_format: str) -> Callable[[AttendArgs, int, int], None]:
    value_bytes = 2 if key_format == "BF16" else 4

    def kernel(args: AttendArgs, task: int, scratch: int) -> None:
        work = read(AttentionTask, args.tasks, task)
        head_dim = args.head_dim
        queries = work.tokens * work.heads
        stop = work.first_position + work.tokens
        row_bytes = head_dim * value_bytes
        key_to_value = args.kv.extent_tokens * row_bytes
        key_panel_bytes = 16 * ((row_bytes + 63) // 64 * 64) + 64
        head_offset = 2 * work.kv_head * key_to_value
        keys = _Keys(kv=args.kv, head_offset=head_offset, row_bytes=row_bytes, pages=work.pages, stop=stop)

        for query in range(queries):
            source = _head_of(args.q, work, query, head_dim)
            tile = scratch + QUERIES + 4 * (query // FLOAT_ROWS * FLOAT_ROWS * head_dim)
            packed = floats(tile + 4 * (query % FLOAT_ROWS * 16))
            for i in range(0, head_dim, 16):
                store(packed, i * FLOAT_ROWS, load(source, i) * splat(args.scale))
                store(floats(scratch + SUMS), query * SUM_STRIDE + i, splat(0.0))
            store(floats(scratch + DENOMINATORS), 16 * query, splat(0.0))
            floats(scratch + MAXIMA)[query] = -3e38
        for i in range(0, MAX_HEAD_DIM, 16):
            store(floats(scratch + ZEROS), i, splat(0.0))

        # Addresses are found one block ahead, so that its keys and values can be prefetched.
        _locate(longs(scratch + ADDRESSES), keys, np.int64(0), scratch + ZEROS)
        for start in range(0, stop, KEYS):
            here = scratch + ADDRESSES + 8 * (start % (2 * KEYS))
            upcoming = scratch + ADDRESSES + 8 * ((start + KEYS) % (2 * KEYS))
            _locate(longs(upcoming), keys, start + KEYS, scratch + ZEROS)
            _gather_keys(scratch, here, upcoming, row_bytes, key_panel_bytes)
            _gather_values(scratch, here, upcoming, stop - start, key_to_value, head_dim, value_bytes)
            all_visible = work.first_position + 1 >= start + KEYS
            for query in range(0, queries, FLOAT_ROWS):
                rows = min(FLOAT_ROWS, queries - query)
                if work.first_position + (query + rows - 1) // work.heads < start:
                    continue  # the block comes after every query of this tile
                scores = Operands(
                    weights=scratch + KEY_PANELS,
                    panel_bytes=key_panel_bytes,
                    tile=scratch + QUERIES + 4 * query * head_dim,
                    rows=rows,
                    depth=head_dim,
                    out=scratch + SCORES,
                    out_stride=KEYS,
                    keep=0,
                )
                multiply_block(key_format, False, scores)
                for row in range(rows):
                    visible = KEYS
                    if not all_visible:
                        visible = work.first_position + (query + row) // work.heads + 1 - start
                    _update_softmax(scratch, row, query + row, visible)
                for i in range(0, head_dim, 64):
                    sums = Operands(
                        weights=scratch + VALUE_PANELS + i // 16 * VALUE_PANEL_BYTES,
                        panel_bytes=VALUE_PANEL_BYTES,
                        tile=scratch + WEIGHTS,
                        rows=rows,
                        depth=KEYS,
                        out=scratch + SUMS + 4 * (query * SUM_STRIDE + i),
                        out_stride=SUM_STRIDE,
                        keep=scratch + RESCALES,
                    )
                    multiply_block("F32", False, sums)

        for query in range(queries):
            target = _head_of(args.out, work, query, head_dim)
            factor = splat(np.float32(1) / total(load(floats(scratch + DENOMINATORS), 16 * query)))
            for i in range(0, head_dim, 16):
                store(target, i, load(floats(scratch + SUMS), query * SUM_STRIDE + i) * factor)

    return kernel
