"""Holds the kernels of vision towers and text encoders: a norm, a GELU, and attention in both directions.

In attention, the queries lie in the vectors' lanes. So the softmax never adds across lanes, keys and values
are read as they are stored, and a head size such as 72 needs no padding. Each number is one chain of FMAs in
a fixed order.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from warmstate.backends.cpu.matmul.tile_parts import new_sums
from warmstate.backends.cpu.ops.rowwise import task_rows
from warmstate.backends.cpu.runtime.activations import gelu_tanh
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    F32,
    FLOAT_POINTER,
    I64,
    INT,
    Builder,
    Pointer,
    Value,
    Vec,
    absolute,
    ahead,
    at,
    broadcast,
    emit_fma,
    exp,
    floats,
    fma,
    helper,
    inlined,
    load,
    maximum,
    primitive,
    splat,
    store,
    total,
    where_less,
)
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.backends.vision_ops import MAX_PATCH_HEAD_DIM

# erfc(x) is within 1.5e-7 of a polynomial in 1 / (1 + p x), times exp(-x^2) (Abramowitz and Stegun, 7.1.26).
ERFC_P = 0.3275911
ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class LayerNormArgs(NamedTuple):
    x: Buffer  # Its width is a multiple of 16.
    out: Buffer  # A row is as wide as one or more rows of x.
    weight: int
    bias: int
    eps: float


def layer_norm(args: LayerNormArgs, task: int, scratch: int) -> None:
    width = args.x.width
    joined = args.out.width // width
    for row in task_rows(task, args.x.rows):
        source = row_of(args.x, row)
        sums = splat(0.0)
        for column in range(0, width, 16):
            sums = sums + load(source, column)
        mean = splat(total(sums) / np.float32(width))
        squares = splat(0.0)
        for column in range(0, width, 16):
            centred = load(source, column) - mean
            squares = fma(centred, centred, squares)
        factor = splat(np.float32(1) / np.sqrt(total(squares) / np.float32(width) + args.eps))
        target = row_of(args.out, row // joined)
        for column in range(0, width, 16):
            normed = (load(source, column) - mean) * factor
            value = fma(normed, load(floats(args.weight), column), load(floats(args.bias), column))
            store(target, row % joined * width + column, value)


@inlined
def _gelu(x: Vec) -> Vec:
    t = splat(1.0) / fma(absolute(x), splat(ERFC_P * 0.5**0.5), splat(1.0))
    series = splat(0.0)
    for term in ERFC_TERMS:
        series = (series + splat(term)) * t
    tail = splat(0.5) * series * exp(splat(-0.5) * x * x)
    return x * where_less(x, splat(0.0), tail, splat(1.0) - tail)


class BiasedGeluArgs(NamedTuple):
    x: Buffer
    bias: int
    is_tanh: bool


def biased_gelu(args: BiasedGeluArgs, task: int, scratch: int) -> None:
    """Replaces x by gelu(x + bias)."""
    for row in task_rows(task, args.x.rows):
        target = row_of(args.x, row)
        for column in range(0, args.x.width, 16):
            value = load(target, column) + load(floats(args.bias), column)
            store(target, column, gelu_tanh(value) if args.is_tanh else _gelu(value))


QUERIES = 48  # A group has so many queries.
TASK_GROUPS = 2  # So many groups share each block of keys while it is in the cache.
KEYS = 64  # A block has so many keys.
PADDING = 8  # Heads are stored with a multiple of so many rows and columns.
TILE_VECTORS = 3
TILE_ROWS = 4 if HOST.is_x86 and HOST.lanes < 16 else 8  # These fill 16 registers, or 32.

# These are offsets in a group's scratch memory, in floats. Each part is [some rows][QUERIES].
SUMS_AT = MAX_PATCH_HEAD_DIM * QUERIES  # The queries come first.
PEAKS_AT = 2 * SUMS_AT
TOTALS_AT = PEAKS_AT + QUERIES
FADES_AT = TOTALS_AT + QUERIES
GROUP_FLOATS = FADES_AT + QUERIES


class StoredHeads(NamedTuple):
    address: int  # The layout is [(queries, keys, values)][head][padded_rows][padded_dim], padded with zeros.
    heads: int
    rows: int
    padded_rows: int
    dim: int
    padded_dim: int


@inlined
def _row(stored: StoredHeads, part: int, head: int, row: int) -> Pointer:
    offset = ((part * stored.heads + head) * stored.padded_rows + row) * stored.padded_dim
    return floats(stored.address + 4 * offset)


class StoreHeadsArgs(NamedTuple):
    q: Buffer
    k: Buffer
    v: Buffer
    stored: StoredHeads
    first_row: int
    angles: int  # The layout is [rows][(cosines, sines)][dim / 2].


@inlined
def _rotate(source: Pointer, target: Pointer, angles: Pointer, pairs: int) -> None:
    for i in range(pairs):
        target[i] = source[i] * angles[i] - source[pairs + i] * angles[pairs + i]
    for i in range(pairs):
        target[pairs + i] = source[pairs + i] * angles[i] + source[i] * angles[pairs + i]


def store_heads(args: StoreHeadsArgs, task: int, scratch: int) -> None:
    stored = args.stored
    pairs = stored.dim // 2
    for own_row in task_rows(task, args.q.rows):
        row = args.first_row + own_row
        angles = floats(args.angles + 4 * row * stored.dim)
        for head in range(stored.heads):
            column = head * stored.dim
            _rotate(ahead(row_of(args.q, own_row), column), _row(stored, 0, head, row), angles, pairs)
            _rotate(ahead(row_of(args.k, own_row), column), _row(stored, 1, head, row), angles, pairs)
            source = ahead(row_of(args.v, own_row), column)
            target = _row(stored, 2, head, row)
            for i in range(stored.dim):
                target[i] = source[i]


def _emit_tile(
    b: Builder,
    out: Value,
    x: Value,
    row_step: Value,
    step: Value,
    y: Value,
    depth: Value,
    fades: Value | None,
) -> None:
    """Emits out[r] = fades * out[r] + sum of x[r * row_step + i * step] * y[i], for TILE_ROWS rows."""
    lanes = HOST.lanes
    kind = ir.VectorType(F32, lanes)
    starts = [b.gep(x, [b.mul(row_step, I64(row))]) for row in range(TILE_ROWS)]
    with cgutils.for_range_slice(b, I64(0), I64(QUERIES), I64(TILE_VECTORS * lanes)) as (first, _):

        def vectors(rows: Value, row: Value) -> list[Value]:
            start = b.gep(rows, [b.add(first, b.mul(row, I64(QUERIES)))])
            return [at(b, start, lanes * number, kind) for number in range(TILE_VECTORS)]

        sums = new_sums(b, kind, TILE_ROWS, TILE_VECTORS)
        with cgutils.for_range(b, depth) as loop:
            columns = [b.load(each, align=4) for each in vectors(y, loop.index)]
            for start, row_sums in zip(starts, sums, strict=True):
                value = broadcast(b, b.load(b.gep(start, [b.mul(loop.index, step)])), lanes)
                for column, running in zip(columns, row_sums, strict=True):
                    b.store(emit_fma(b, value, column, b.load(running)), running)
        for row, row_sums in enumerate(sums):
            for number, target in enumerate(vectors(out, I64(row))):
                result = b.load(row_sums[number])
                if fades is not None:
                    fade = b.load(vectors(fades, I64(0))[number], align=4)
                    result = emit_fma(b, fade, b.load(target, align=4), result)
                b.store(result, target, align=4)


@primitive(types.void, FLOAT_POINTER, FLOAT_POINTER, INT, FLOAT_POINTER)
def _score_tile(b: Builder, scores: Value, keys: Value, dim: Value, queries: Value) -> None:
    _emit_tile(b, scores, keys, dim, I64(1), queries, dim, None)


@primitive(types.void, FLOAT_POINTER, FLOAT_POINTER, INT, FLOAT_POINTER, INT, FLOAT_POINTER)
def _weigh_tile(
    b: Builder, sums: Value, values: Value, dim: Value, weights: Value, keys: Value, fades: Value
) -> None:
    _emit_tile(b, sums, values, I64(1), dim, weights, keys, fades)


@helper
def _add_block(group: Pointer, scores: Pointer, keys: Pointer, values: Pointer, count: int, dim: int) -> None:
    """Takes `count` more keys into a group's running softmax."""
    for key in range(0, count, TILE_ROWS):
        _score_tile(ahead(scores, key * QUERIES), ahead(keys, key * dim), dim, group)
    for lane in range(0, QUERIES, 16):
        earlier = load(group, PEAKS_AT + lane)
        peak = earlier
        for key in range(count):
            peak = maximum(peak, load(scores, key * QUERIES + lane))
        added = splat(0.0)
        for key in range(count):
            weight = exp(load(scores, key * QUERIES + lane) - peak)
            store(scores, key * QUERIES + lane, weight)
            added = added + weight
        fade = exp(earlier - peak)
        store(group, PEAKS_AT + lane, peak)
        store(group, FADES_AT + lane, fade)
        store(group, TOTALS_AT + lane, fma(fade, load(group, TOTALS_AT + lane), added))
    for column in range(0, dim, TILE_ROWS):
        sums = ahead(group, SUMS_AT + column * QUERIES)
        _weigh_tile(sums, ahead(values, column), dim, scores, count, ahead(group, FADES_AT))


class QueryBlock(NamedTuple):
    """A task takes these rows of one head, whose queries attend to the same keys."""

    first_row: int
    rows: int
    first_key: int
    end_key: int


def query_blocks(rows: range, keys: range) -> list[QueryBlock]:
    size = TASK_GROUPS * QUERIES
    return [QueryBlock(first, min(size, rows.stop - first), keys.start, keys.stop) for first in rows[::size]]


class AttendPatchesArgs(NamedTuple):
    stored: StoredHeads
    blocks: int  # This points to an array of QueryBlock.
    block_count: int
    first_row: int  # The output begins with this row.
    out: Buffer
    scale: float


def attend_patches(args: AttendPatchesArgs, task: int, scratch: int) -> None:
    stored = args.stored
    head = task // args.block_count
    block = read(QueryBlock, args.blocks, task % args.block_count)
    first = block.first_row - args.first_row
    rows = block.rows
    groups = (rows + QUERIES - 1) // QUERIES
    memory = floats(scratch)
    for number in range(groups):
        group = ahead(memory, number * GROUP_FLOATS)
        for i in range(0, stored.padded_dim * QUERIES, 16):
            store(group, i, splat(0.0))
            store(group, SUMS_AT + i, splat(0.0))
        for lane in range(0, QUERIES, 16):
            store(group, PEAKS_AT + lane, splat(-1e30))
            store(group, TOTALS_AT + lane, splat(0.0))
    for row in range(rows):
        lane_start = ahead(memory, row // QUERIES * GROUP_FLOATS + row % QUERIES)
        query = _row(stored, 0, head, block.first_row + row)
        for i in range(stored.dim):
            lane_start[i * QUERIES] = query[i] * args.scale

    scores = ahead(memory, TASK_GROUPS * GROUP_FLOATS)
    for key in range(block.first_key, block.end_key, KEYS):
        keys = _row(stored, 1, head, key)
        values = _row(stored, 2, head, key)
        for number in range(groups):
            group = ahead(memory, number * GROUP_FLOATS)
            _add_block(group, scores, keys, values, min(KEYS, block.end_key - key), stored.padded_dim)

    for row in range(rows):
        lane_start = ahead(memory, row // QUERIES * GROUP_FLOATS + row % QUERIES)
        share = np.float32(1) / lane_start[TOTALS_AT]
        target = ahead(row_of(args.out, first + row), head * stored.dim)
        for i in range(stored.dim):
            target[i] = lane_start[SUMS_AT + i * QUERIES] * share
