"""Computes paged attention, by one code path in prefill and decode.

Keys are taken by absolute position, in the splits of tiles.py, and the splits are added up in their order.
A key after a query weighs exactly zero, so a row's result does not depend on the rows that share its tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.backends.memory import AttentionShape
from warmstate.backends.triton import tiles
from warmstate.backends.triton.step import Step
from warmstate.backends.triton.tiles import ELEMENTS, AttentionTile, dot, options

LEAST_SCORE = tl.constexpr(-1e30)  # This is finite, so that a query which sees no key of a split gets no NaN.


@triton.jit(do_not_specialize=["count"])
def _place_heads(
    x: tl.tensor,
    angles: tl.tensor,
    lines: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BY_LINE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    heads = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    rows = heads // HEADS
    columns = tl.arange(0, COLUMNS)[None, :]
    wanted = (rows < count) & (columns < WIDTH)
    values = tl.load(x + heads * WIDTH + columns, wanted, 0.0)
    if PAIRS > 0:
        turns = wanted & (columns < 2 * PAIRS)
        partners = tl.load(x + heads * WIDTH + (columns + PAIRS) % (2 * PAIRS), turns, 0.0)
        cosines = tl.load(angles + rows * 2 * PAIRS + columns % PAIRS, turns, 1.0)
        sines = tl.load(angles + (rows * 2 + 1) * PAIRS + columns % PAIRS, turns, 0.0)
        values = values * cosines + tl.where(columns < PAIRS, -partners, partners) * sines
    if BY_LINE:
        rows = tl.load(lines + rows, rows < count, -1).to(tl.int64)
    tl.store(out + rows * ROW_STRIDE + heads % HEADS * HEAD_STRIDE + columns, values, wanted & (rows >= 0))


@triton.jit(do_not_specialize=["count", "table_width"])
def _attend(
    q: tl.tensor,
    kv: tl.tensor,
    page_tables: tl.tensor,
    query_tiles: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tensor,
    count: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    LINE: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    RUN: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    entry = query_tiles + 3 * tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    first_row = tl.load(entry + 1)
    row_count = tl.load(entry + 2)
    start = tl.load(positions + first_row)
    stop = start + row_count
    if (row_count == 0) | (split * RUN >= stop):
        return
    table = page_tables + tl.load(entry).to(tl.int64) * table_width
    queries = tl.arange(0, QUERIES)
    tokens = queries // GROUP
    heads = (first_row + tokens).to(tl.int64) * HEADS + kv_head * GROUP + queries % GROUP
    columns = tl.arange(0, COLUMNS)[None, :]
    is_query = tokens < row_count
    query = tl.load(q + heads[:, None] * WIDTH + columns, is_query[:, None] & (columns < WIDTH), 0.0)

    peak = tl.full((QUERIES,), LEAST_SCORE, tl.float32)
    mass = tl.full((QUERIES,), 0.0, tl.float32)
    total = tl.full((QUERIES, COLUMNS), 0.0, tl.float32)
    rounds = (stop - 1 - split * RUN) // (RUN * SPLITS)  # These precede the split's last run.
    last_keys = tl.minimum(stop - (rounds * SPLITS + split) * RUN, RUN)
    for block in range((rounds * RUN + last_keys + KEYS - 1) // KEYS):
        keys = (block * KEYS // RUN * SPLITS + split) * RUN + block * KEYS % RUN + tl.arange(0, KEYS)
        lines = tl.load(table + keys, keys < stop, 0).to(tl.int64)
        places = kv + lines[:, None] * LINE + kv_head * 2 * WIDTH + columns
        is_stored = (keys < stop)[:, None] & (columns < WIDTH)
        key = tl.load(places, is_stored, 0.0).to(query.dtype)
        scores = dot(query, tl.trans(key), tl.full((QUERIES, KEYS), 0.0, tl.float32)) * scale
        scores = tl.where(keys[None, :] <= (start + tokens)[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.where(higher == peak, 1.0, tl.exp(peak - higher))
        weights = tl.exp(scores - higher[:, None])
        mass = mass * fade + tl.sum(weights, 1)
        value = tl.load(places + WIDTH, is_stored, 0.0).to(query.dtype)
        total = dot(weights.to(query.dtype), value, total * fade[:, None])
        peak = higher

    parts = split.to(tl.int64) * count * HEADS + heads
    tl.store(sums + parts[:, None] * WIDTH + columns, total, is_query[:, None] & (columns < WIDTH))
    tl.store(statistics + 2 * parts, peak, is_query)
    tl.store(statistics + 2 * parts + 1, mass, is_query)


@triton.jit(do_not_specialize=["count"])
def _join_splits(
    sums: tl.tensor,
    statistics: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    heads = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    is_head = heads < count * HEADS
    splits = tl.minimum((tl.load(positions + heads // HEADS, is_head, -1) + RUN) // RUN, SPLITS)
    peak = tl.full((BLOCK, 1), LEAST_SCORE, tl.float32)
    mass = tl.full((BLOCK, 1), 0.0, tl.float32)
    total = tl.full((BLOCK, COLUMNS), 0.0, tl.float32)
    parts = heads
    for split in range(tl.max(splits)):
        is_seen = split < splits
        own_peak = tl.load(statistics + 2 * parts, is_seen, LEAST_SCORE)
        higher = tl.maximum(peak, own_peak)
        fade = tl.where(higher == peak, 1.0, tl.exp(peak - higher))
        share = tl.exp(own_peak - higher)
        mass = mass * fade + share * tl.load(statistics + 2 * parts + 1, is_seen, 0.0)
        total = total * fade + share * tl.load(
            sums + parts * WIDTH + columns, is_seen & (columns < WIDTH), 0.0
        )
        peak = higher
        parts += count * HEADS
    mixed = total / tl.where(splits > 0, mass, 1.0)
    tl.store(out + heads * WIDTH + columns, mixed, is_head & (columns < WIDTH))


def tile_of(shape: AttentionShape, dtype: torch.dtype) -> AttentionTile:
    return tiles.attention_tile(shape.heads // shape.kv_heads, shape.head_dim, dtype != torch.float32)


def store_kv(k: Tensor, v: Tensor, layer_kv: Tensor, step: Step) -> None:
    """Stores a step's keys and values in `layer_kv`, which is [lines, kv heads, (K, V), head_dim]."""
    _place(k, layer_kv[:, :, 0], step, is_rotated=True, by_line=True)
    _place(v, layer_kv[:, :, 1], step, is_rotated=False, by_line=True)


def attend(
    q: Tensor, layer_kv: Tensor, page_tables: Tensor, step: Step, shape: AttentionShape, dtype: torch.dtype
) -> Tensor:
    count, width = len(q), shape.head_dim
    rotated = q.new_empty(count, shape.heads, width, dtype=dtype)
    _place(q, rotated, step, is_rotated=True, by_line=False)
    splits = min(tiles.KEY_SPLITS, triton.cdiv(page_tables.shape[1], tiles.RUN_KEYS))  # The rest get no keys.
    sums, statistics = q.new_empty(splits, *rotated.shape), q.new_empty(splits, count, shape.heads, 2)
    tile, columns = tile_of(shape, dtype), max(16, triton.next_power_of_2(width))
    constants = {"HEADS": shape.heads, "WIDTH": width, "COLUMNS": columns}
    constants |= {"RUN": tiles.RUN_KEYS, "SPLITS": tiles.KEY_SPLITS}
    _attend[len(step.query_tiles), shape.kv_heads, splits](
        rotated,
        layer_kv,
        page_tables,
        step.query_tiles,
        step.positions,
        sums,
        statistics,
        count,
        page_tables.shape[1],
        float(shape.scale),
        GROUP=shape.heads // shape.kv_heads,
        LINE=layer_kv.stride(0),
        QUERIES=tile.queries,
        KEYS=tile.keys,
        **constants,
        **options(tile.warps, stages=2, registers=tiles.ALL_REGISTERS),
    )
    out = q.new_empty(q.shape)
    block = max(1, ELEMENTS // 2 // columns)
    grid = (triton.cdiv(count * shape.heads, block),)
    _join_splits[grid](sums, statistics, step.positions, out, count, BLOCK=block, **constants, **options())
    return out


def _place(x: Tensor, out: Tensor, step: Step, is_rotated: bool, by_line: bool) -> None:
    _, heads, width = out.shape
    columns = triton.next_power_of_2(width)
    block = max(1, ELEMENTS // 2 // columns)
    _place_heads[(triton.cdiv(len(x) * heads, block),)](
        x.contiguous(),
        step.angles,
        step.kv_lines,
        out,
        len(x),
        HEADS=heads,
        WIDTH=width,
        PAIRS=step.angles.shape[2] if is_rotated else 0,
        BY_LINE=by_line,
        ROW_STRIDE=out.stride(0),
        HEAD_STRIDE=out.stride(1),
        BLOCK=block,
        COLUMNS=columns,
        **options(),
    )
