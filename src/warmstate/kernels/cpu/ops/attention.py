"""Paged attention.

Keys are taken in blocks of 64 by absolute position, as stored, with an online softmax. One code path
serves prefill and decode, so a query's result does not depend on the queries beside it.

An extent of the pool is [layer][kv head][K, V][token][head_dim].
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types

from warmstate.kernels.cpu.matmul.multiply import FLOAT_ROWS
from warmstate.kernels.cpu.matmul.tiles import multiply_block
from warmstate.kernels.cpu.ops.rowwise import task_rows
from warmstate.kernels.cpu.runtime.host import HOST
from warmstate.kernels.cpu.runtime.simd import (
    I8,
    I32,
    I64,
    INT,
    Builder,
    Pointer,
    Value,
    as_float,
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
    store_bfloat16,
    total,
    unpack,
)

KEYS = 64
MAX_HEAD_DIM = 256
MAX_QUERIES = 180 // FLOAT_ROWS * FLOAT_ROWS  # in one task
TASK_WORDS = 7  # page table, first token, tokens, first position, kv head, first head, heads
SUM_STRIDE = MAX_HEAD_DIM + 16
PANEL_BYTES = 64 * KEYS + 64  # of values; the extra line keeps the panels in different cache sets

# A thread's scratch memory.
QUERIES = 0
SUMS = QUERIES + 4 * MAX_QUERIES * MAX_HEAD_DIM
KEY_PANELS = SUMS + 4 * MAX_QUERIES * SUM_STRIDE
VALUE_PANELS = KEY_PANELS + 4 * KEYS * (MAX_HEAD_DIM + 32)
MASSES = VALUE_PANELS + PANEL_BYTES * MAX_HEAD_DIM // 16
SCORES = MASSES + 64 * MAX_QUERIES
WEIGHTS = SCORES + 4 * FLOAT_ROWS * KEYS
ZEROS = WEIGHTS + 4 * FLOAT_ROWS * KEYS
ADDRESSES = ZEROS + 4 * MAX_HEAD_DIM
FADES = ADDRESSES + 16 * KEYS
PEAKS = FADES + 64


@primitive(types.void, INT, INT, INT)
def _transpose(b: Builder, addresses: Value, offset: Value, target: Value) -> None:
    """16 words from each of 16 rows become 16 vectors that hold one word of every row."""
    lanes = HOST.lanes
    words = ir.VectorType(I32, lanes)
    table, target = b.inttoptr(addresses, I64.as_pointer()), b.inttoptr(target, I8.as_pointer())
    for first_row in range(0, 16, lanes):
        starts = [b.add(b.load(at(b, table, first_row + row, I64)), offset) for row in range(lanes)]
        for first_word in range(0, 16, lanes):
            rows = [
                b.load(at(b, b.inttoptr(s, I8.as_pointer()), 4 * first_word, words), align=4) for s in starts
            ]
            size = lanes // 2
            while size:  # swap the off-diagonal squares of ever smaller squares
                low = [i - size + lanes if i & size else i for i in range(lanes)]
                for row in (row for row in range(lanes) if not row & size):
                    pair = rows[row], rows[row + size]
                    rows[row], rows[row + size] = (
                        shuffle(b, *pair, low),
                        shuffle(b, *pair, [i + size for i in low]),
                    )
                size //= 2
            for word, column in enumerate(rows):
                b.store(column, at(b, target, 64 * (first_word + word) + 4 * first_row, words), align=4)


@inlined
def _rotate(head: Pointer, angles: Pointer, pairs: int) -> None:
    for i in range(pairs):
        x, y, cosine, sine = head[i], head[i + pairs], angles[i], angles[i + pairs]
        head[i], head[i + pairs] = x * cosine - y * sine, y * cosine + x * sine


@inlined
def _store_head(source: int, target: int, head_dim: int, value_bytes: int) -> None:
    for i in range(0, head_dim, 16):
        if value_bytes == 2:
            store_bfloat16(target + 2 * i, load(floats(source), i))
        else:
            store(floats(target), i, load(floats(source), i))


def rotate_and_store(job: Pointer, task: int, scratch: int) -> None:
    (pool, extent_bytes, extent_tokens, value_bytes, heads, kv_heads, head_dim,
     q, q_stride, k, k_stride, v, v_stride, rows, angles, pairs, indices) = unpack(job, 17)  # fmt: skip
    row_bytes = head_dim * value_bytes
    for row in task_rows(task, rows):
        row_angles, index = floats(angles + 8 * row * pairs), longs(indices)[row]
        for head in range(heads):
            _rotate(floats(q + 4 * (row * q_stride + head * head_dim)), row_angles, pairs)
        home = pool + index // extent_tokens * extent_bytes + index % extent_tokens * row_bytes
        for head in range(kv_heads):
            key, target = (
                k + 4 * (row * k_stride + head * head_dim),
                home + 2 * head * extent_tokens * row_bytes,
            )
            _rotate(floats(key), row_angles, pairs)
            _store_head(key, target, head_dim, value_bytes)
            value = v + 4 * (row * v_stride + head * head_dim)
            _store_head(value, target + extent_tokens * row_bytes, head_dim, value_bytes)


@inlined
def _soften(scratch: int, r: int, query: int, visible: int) -> None:
    """Turns a row of scores into packed weights, and says by how much the sums so far must fade."""
    scores = floats(scratch + SCORES + 4 * r * KEYS)
    if visible < KEYS:
        for i in range(0, KEYS, 16):
            store(scores, i, keep_first(load(scores, i), visible - i, -np.inf))
    peaks = maximum(maximum(load(scores, 0), load(scores, 16)), maximum(load(scores, 32), load(scores, 48)))
    old_peak = floats(scratch + PEAKS)[query]
    peak = max(old_peak, largest(peaks))
    fade = exp(splat(old_peak - peak)) if peak > old_peak else splat(1.0)
    floats(scratch + PEAKS)[query], floats(scratch + FADES)[r] = peak, first(fade)
    mass = splat(0.0)
    for i in range(0, KEYS, 16):
        weight = exp(load(scores, i) - splat(peak))
        store(floats(scratch + WEIGHTS), i * FLOAT_ROWS + 16 * r, weight)
        mass = mass + weight
    store(floats(scratch + MASSES), 16 * query, fma(load(floats(scratch + MASSES), 16 * query), fade, mass))


@helper
def _locate(
    table: Pointer, pages: int, page_size: int, start: int, stop: int, layout: tuple[int, ...], zeros: int
) -> None:
    """The addresses of a block's keys. Those past `stop` lead to zeros."""
    home, extent_bytes, extent_tokens, row_bytes = layout
    for key in range(KEYS):
        if start + key < stop:
            position, size = np.uint32(start + key), np.uint32(page_size)
            index = np.uint32(ints(pages)[position // size] * page_size + position % size)
            extent = np.int64(index // np.uint32(extent_tokens))
            table[key] = home + extent * extent_bytes + (np.int64(index) - extent * extent_tokens) * row_bytes
        else:
            table[key] = zeros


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
    scratch: int, here: int, upcoming: int, count: int, to_value: int, head_dim: int, value_bytes: int
) -> None:
    for key in range(KEYS):
        # Unwritten pages may hold NaN, which a weight of zero would not hide.
        value = longs(here)[key] + (to_value if key < count else 0)
        for i in range(0, head_dim, 16):
            loaded = load_bfloat16(value + 2 * i) if value_bytes == 2 else load(floats(value), i)
            store(floats(scratch + VALUE_PANELS + i // 16 * PANEL_BYTES), 16 * key, loaded)
        for line in range(0, head_dim * value_bytes, 64):
            prefetch(longs(upcoming)[key] + to_value + line)


def attend(key_format: str) -> Callable[[Pointer, int, int], None]:
    value_bytes = 2 if key_format == "BF16" else 4

    def kernel(job: Pointer, task: int, scratch: int) -> None:
        (pool, extent_bytes, extent_tokens, page_size, head_dim, scale,
         q, q_stride, out, out_stride, tasks) = unpack(job, 11)  # fmt: skip
        pages, first_token, tokens, position, kv_head, first_head, heads = unpack(
            longs(tasks + 8 * TASK_WORDS * task), 7
        )
        queries, stop, row_bytes = tokens * heads, position + tokens, head_dim * value_bytes
        to_value, key_panel_bytes = extent_tokens * row_bytes, 16 * ((row_bytes + 63) // 64 * 64) + 64
        layout = (pool + 2 * kv_head * to_value, extent_bytes, extent_tokens, row_bytes)

        for query in range(queries):
            source = q + 4 * (
                (first_token + query // heads) * q_stride + (first_head + query % heads) * head_dim
            )
            packed = (
                scratch
                + QUERIES
                + 4 * (query // FLOAT_ROWS * FLOAT_ROWS * head_dim + query % FLOAT_ROWS * 16)
            )
            for i in range(0, head_dim, 16):
                store(floats(packed), i * FLOAT_ROWS, load(floats(source), i) * splat(as_float(scale)))
                store(floats(scratch + SUMS), query * SUM_STRIDE + i, splat(0.0))
            store(floats(scratch + MASSES), 16 * query, splat(0.0))
            floats(scratch + PEAKS)[query] = -3e38
        for i in range(0, MAX_HEAD_DIM, 16):
            store(floats(scratch + ZEROS), i, splat(0.0))

        _locate(longs(scratch + ADDRESSES), pages, page_size, np.int64(0), stop, layout, scratch + ZEROS)
        for start in range(0, stop, KEYS):
            here = scratch + ADDRESSES + 8 * (start % (2 * KEYS))
            upcoming = scratch + ADDRESSES + 8 * ((start + KEYS) % (2 * KEYS))
            _locate(longs(upcoming), pages, page_size, start + KEYS, stop, layout, scratch + ZEROS)
            _gather_keys(scratch, here, upcoming, row_bytes, key_panel_bytes)
            _gather_values(scratch, here, upcoming, stop - start, to_value, head_dim, value_bytes)
            for query in range(0, queries, FLOAT_ROWS):
                rows = min(FLOAT_ROWS, queries - query)
                if position + (query + rows - 1) // heads < start:
                    continue
                packed = scratch + QUERIES + 4 * query * head_dim
                multiply_block(
                    key_format,
                    False,
                    scratch + KEY_PANELS,
                    key_panel_bytes,
                    packed,
                    head_dim,
                    scratch + SCORES,
                    KEYS,
                    rows,
                    0,
                )
                for r in range(rows):
                    visible = (
                        KEYS if position + 1 >= start + KEYS else position + (query + r) // heads + 1 - start
                    )
                    _soften(scratch, r, query + r, visible)
                for i in range(0, head_dim, 64):
                    values, sums = (
                        scratch + VALUE_PANELS + i // 16 * PANEL_BYTES,
                        scratch + SUMS + 4 * (query * SUM_STRIDE + i),
                    )
                    multiply_block(
                        "F32",
                        False,
                        values,
                        PANEL_BYTES,
                        scratch + WEIGHTS,
                        KEYS,
                        sums,
                        SUM_STRIDE,
                        rows,
                        scratch + FADES,
                    )

        for query in range(queries):
            target = out + 4 * (
                (first_token + query // heads) * out_stride + (first_head + query % heads) * head_dim
            )
            factor = splat(np.float32(1) / total(load(floats(scratch + MASSES), 16 * query)))
            for i in range(0, head_dim, 16):
                store(floats(target), i, load(floats(scratch + SUMS), query * SUM_STRIDE + i) * factor)

    return kernel
