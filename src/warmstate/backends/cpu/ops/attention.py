"""Computes paged attention.

Keys are taken in blocks of 64 by absolute position, as stored, with an online softmax. One code path
serves prefill and decode, so a query's result does not depend on the queries beside it.

Where queries are too few to keep all threads busy, the keys are shared out instead, in three passes: the
first scores them, the second weighs the values, and the third adds the blocks up in their order. Every number
is the one that a single pass would have had.

A sliding window hides the earlier keys, whose weights are then exactly zero. A query whose keys were picked
by an indexer is a task of its own, with their list for a page table.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.matmul.tiles import Operands, multiply_block
from warmstate.backends.cpu.ops.kv_rows import (
    KEYS,
    VALUE_PANEL_BYTES,
    Keys,
    gather_int8_values,
    gather_keys,
    gather_values,
    key_panel_bytes,
    list_prefetches,
    locate,
    round_query,
    rounded_query_bytes,
)
from warmstate.backends.cpu.runtime.host import FLOAT_ROWS
from warmstate.backends.cpu.runtime.pools import KvLayer
from warmstate.backends.cpu.runtime.program import NO_BUFFER, Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    Pointer,
    Vec,
    ahead,
    exp,
    first,
    floats,
    fma,
    helper,
    inlined,
    keep_first,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
)
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.backends.cpu.weights.formats import BLOCK, PANEL
from warmstate.backends.int8_kv import STRIP_BYTES
from warmstate.backends.ops import RELATIVE_PADDING

MAX_HEAD_DIM = 512
MAX_QUERIES = 180 // FLOAT_ROWS * FLOAT_ROWS  # One task takes whole tiles.
MAX_SHARED_QUERIES = 16  # This limits a task that takes only some of the keys.
MAX_SCATTERED_QUERIES = 4 * FLOAT_ROWS  # So few read the values where they lie. More gather them first.
SUM_STRIDE = MAX_HEAD_DIM + 16
LOWEST = -3e38

SCORE, WEIGH, MERGE = 1, 2, 4
WHOLE = SCORE | WEIGH

# A *record* is what one query has for one block. It begins with the scores, and these offsets are in floats.
ADDED_AT = KEYS  # The block adds these 16 parts to the denominator.
RESCALE_AT = ADDED_AT + 16
SUMS_AT = RESCALE_AT + 16

# These are offsets in a thread's scratch memory.
QUERIES = 0  # The queries are scaled, and packed in tiles.
SUMS = QUERIES + 4 * MAX_QUERIES * MAX_HEAD_DIM  # Each query sums its weighted values here.
KEY_PANELS = SUMS + 4 * MAX_QUERIES * SUM_STRIDE
VALUE_PANELS = KEY_PANELS + 4 * KEYS * (MAX_HEAD_DIM + 32)
DENOMINATORS = VALUE_PANELS + VALUE_PANEL_BYTES * MAX_HEAD_DIM // 16  # Each query's has 16 parts.
RECORDS = DENOMINATORS + 64 * MAX_QUERIES  # These serve one tile of queries.
WEIGHTS = RECORDS + 4 * FLOAT_ROWS * SUMS_AT  # The scores' exponentials are packed as a tile.
ZEROS = WEIGHTS + 4 * FLOAT_ROWS * KEYS  # These stand for keys and values past the end.
ADDRESSES = ZEROS + 4 * MAX_HEAD_DIM  # These locate the keys and values of this block and the next.
KEY_PREFETCHES = ADDRESSES + 32 * KEYS
VALUE_PREFETCHES = KEY_PREFETCHES + 8 * MAX_HEAD_DIM
RESCALES = VALUE_PREFETCHES + 8 * MAX_HEAD_DIM  # These multiply the tile's earlier sums.
MAXIMA = RESCALES + 64  # Each query keeps its highest score so far here.


class AttentionTask(NamedTuple):
    """A task is consecutive tokens of one sequence, in the heads of one KV head, with some of its keys."""

    pages: int  # This is the address of the sequence's page table.
    first_row: int
    first_position: int
    tokens: int
    kv_head: int
    heads: int
    part: int  # A sequence's parts are consecutive tasks.
    parts: int
    first_record: int
    is_picked: bool  # If so, `first_position` is the query's place among its picked keys.


class Bias(NamedTuple):
    """This is a `RelativeBias` as a kernel reads it."""

    weights: Buffer = NO_BUFFER
    profiles: int = 0
    profile_count: int = 0
    profile_length: int = 0  # This includes the padding.


class AttendArgs(NamedTuple):
    q: Buffer
    out: Buffer
    kv: KvLayer
    head_dim: int
    scale: float
    tasks: int  # This is a table of AttentionTask.
    sinks: Buffer = NO_BUFFER  # Each row has one float for each head.
    picks: Buffer = NO_BUFFER  # Each row lists its keys' indices in the pool.
    window: int = 0
    bias: Bias = Bias()
    passes: int = WHOLE
    records: int = 0  # Each sequence and KV head has [block][query] records.
    maxima: int = 0  # [task][MAX_SHARED_QUERIES] holds the highest scores among each task's keys.


@inlined
def _head_of(buffer: Buffer, work: AttentionTask, query: int, head_dim: int) -> Pointer:
    """A task's queries are numbered by token, and then by head."""
    row = row_of(buffer, work.first_row + query // work.heads)
    return ahead(row, (work.kv_head * work.heads + query % work.heads) * head_dim)


@inlined
def _record_of(args: AttendArgs, work: AttentionTask, block: int, query: int) -> int:
    earlier_blocks = block - _first_block(args, work.first_position)
    number = work.first_record + earlier_blocks * work.tokens * work.heads + query
    return args.records + 4 * record_floats(args.head_dim) * number  # type: ignore[no-any-return]


@inlined
def record_floats(head_dim: int) -> int:
    return SUMS_AT + (head_dim + 63) // 64 * 64


@inlined
def _first_block(args: AttendArgs, position: int) -> int:
    return max(0, position + 1 - args.window) // KEYS if args.window else 0


@inlined
def _first_denominator(args: AttendArgs) -> Vec:
    """A sink is the first score, and so the highest yet."""
    return keep_first(splat(1.0), 1 if args.sinks.rows else 0, 0.0)


@inlined
def _blocks_up_to(position: int) -> int:
    return position // KEYS + 1


@inlined
def pack_query(source: Pointer, query: int, head_dim: int, scale: float, scratch: int) -> None:
    tile = scratch + QUERIES + 4 * (query // FLOAT_ROWS * FLOAT_ROWS * head_dim)
    packed = floats(tile + 4 * (query % FLOAT_ROWS * 16))
    for i in range(0, head_dim, 16):
        store(packed, i * FLOAT_ROWS, load(source, i) * splat(scale))


@helper
def _begin(args: AttendArgs, work: AttentionTask, task: int, scratch: int) -> None:
    head_dim = args.head_dim
    for query in range(work.tokens * work.heads):
        for i in range(0, head_dim, 16):
            store(floats(scratch + SUMS), query * SUM_STRIDE + i, splat(0.0))
        store(floats(scratch + DENOMINATORS), 16 * query, _first_denominator(args))
        highest = np.float32(LOWEST)
        if args.sinks.rows:
            highest = _head_of(args.sinks, work, query, 1)[0]
        if args.passes == WEIGH:
            for earlier in range(task - work.part, task):
                highest = max(highest, floats(args.maxima)[earlier * MAX_SHARED_QUERIES + query])
        floats(scratch + MAXIMA)[query] = highest
    for i in range(0, MAX_HEAD_DIM, 16):
        store(floats(scratch + ZEROS), i, splat(0.0))


@helper
def _add_bias(bias: Bias, work: AttentionTask, query: int, first_key: int, scores: Pointer) -> None:
    distance = work.first_position + query // work.heads - first_key
    start = bias.profile_length - RELATIVE_PADDING - 1 - distance
    if start < 0 or distance < 0:
        return  # The whole block is too far away, or it comes after the query.
    weights = _head_of(bias.weights, work, query, bias.profile_count)
    for i in range(0, KEYS, 32):
        low = load(scores, i)
        high = load(scores, i + 16)
        for number in range(bias.profile_count):
            profile = floats(bias.profiles + 4 * (number * bias.profile_length + start + i))
            low = fma(splat(weights[number]), load(profile, 0), low)
            high = fma(splat(weights[number]), load(profile, 16), high)
        store(scores, i, low)
        store(scores, i + 16, high)


@inlined
def _highest(scores: Pointer, hidden: int, visible: int) -> Vec:
    """Returns the highest score, after hiding the keys before the window and those after the query."""
    for i in range(min(hidden, KEYS)):
        scores[i] = -np.inf
    if visible < KEYS:
        for i in range(0, KEYS, 16):
            store(scores, i, keep_first(load(scores, i), visible - i, -np.inf))
    low = maximum(load(scores, 0), load(scores, 16))
    return largest(maximum(low, maximum(load(scores, 32), load(scores, 48))))


@inlined
def _weigh(scratch: int, record: Pointer, tile_row: int, query: int, old_max: float, new_max: float) -> None:
    """Turns a query's scores for one block into weights, and says how to rescale its sums so far."""
    rescale = exp(splat(old_max - new_max)) if new_max > old_max else splat(1.0)
    floats(scratch + RESCALES)[tile_row] = first(rescale)
    added = splat(0.0)
    for i in range(0, KEYS, 16):
        weight = exp(load(record, i) - splat(new_max))
        store(floats(scratch + WEIGHTS), i * FLOAT_ROWS + 16 * tile_row, weight)
        added = added + weight
    store(record, ADDED_AT, added)
    store(record, RESCALE_AT, rescale)
    denominators = floats(scratch + DENOMINATORS)
    store(denominators, 16 * query, fma(load(denominators, 16 * query), rescale, added))


@helper
def _merge(args: AttendArgs, work: AttentionTask, scratch: int) -> None:
    """Adds up the blocks' records. A task takes its part of the queries' values, in strips of 64."""
    strips = (args.head_dim + 63) // 64
    all_strips = work.tokens * work.heads * strips
    sums = floats(scratch)
    for strip in range(all_strips * work.part // work.parts, all_strips * (work.part + 1) // work.parts):
        query = strip // strips
        start = strip % strips * 64
        denominator = _first_denominator(args)
        for i in range(0, 64, 16):
            store(sums, i, splat(0.0))
        position = work.first_position + query // work.heads
        for block in range(_first_block(args, position), _blocks_up_to(position)):
            record = floats(_record_of(args, work, block, query))
            rescale = load(record, RESCALE_AT)
            denominator = fma(denominator, rescale, load(record, ADDED_AT))
            for i in range(0, 64, 16):
                store(sums, i, fma(rescale, load(sums, i), load(record, SUMS_AT + start + i)))
        target = ahead(_head_of(args.out, work, query, args.head_dim), start)
        _write_mean(target, sums, min(64, args.head_dim - start), denominator)


@inlined
def _write_mean(target: Pointer, sums: Pointer, width: int, denominator: Vec) -> None:
    factor = splat(np.float32(1) / total(denominator))
    for i in range(0, width, 16):
        store(target, i, load(sums, i) * factor)


@helper
def _end(args: AttendArgs, work: AttentionTask, task: int, scratch: int) -> None:
    for query in range(work.tokens * work.heads):
        if args.passes == SCORE:
            floats(args.maxima)[task * MAX_SHARED_QUERIES + query] = floats(scratch + MAXIMA)[query]
        elif args.passes == WHOLE:
            sums = ahead(floats(scratch + SUMS), query * SUM_STRIDE)
            denominator = load(floats(scratch + DENOMINATORS), 16 * query)
            _write_mean(_head_of(args.out, work, query, args.head_dim), sums, args.head_dim, denominator)


@helper
def _locate_block(args: AttendArgs, work: AttentionTask, block: int, scratch: int) -> int:
    """Lists the addresses of a block's keys and values, and returns the address of that list."""
    addresses = scratch + ADDRESSES + 16 * KEYS * (block % 2)
    row_bytes = args.kv.row_bytes
    stop = work.first_position + work.tokens
    keys = Keys(
        kv=args.kv,
        head_offset=2 * work.kv_head * args.kv.extent_tokens * row_bytes,
        row_bytes=row_bytes,
        pages=args.picks.address + 4 * work.first_row * args.picks.stride if work.is_picked else work.pages,
        page_size=1 if work.is_picked else args.kv.page_size,
        first=work.first_position + 1 - args.window if args.window else 0,
        stop=stop,
    )
    locate(addresses, keys, block * KEYS, scratch + ZEROS)
    return addresses


@inlined
def _bring_block(args: AttendArgs, work: AttentionTask, block: int, scratch: int) -> int:
    """Gathers a block's keys, and lists the next block's rows, which the first tile of queries prefetches.

    Returns the list of its values' addresses.
    """
    here = scratch + ADDRESSES + 16 * KEYS * (block % 2)
    upcoming = _locate_block(args, work, block + 1, scratch)
    row_bytes = args.kv.row_bytes
    if args.passes & SCORE:
        gather_keys(scratch + KEY_PANELS, here, row_bytes)
        list_prefetches(scratch + KEY_PREFETCHES, args.head_dim, upcoming, row_bytes)
    if args.passes & WEIGH:
        list_prefetches(scratch + VALUE_PREFETCHES, args.head_dim, upcoming + 8 * KEYS, row_bytes)
    return here + 8 * KEYS


def attend(key_format: str) -> Callable[[AttendArgs, int, int], None]:
    is_int8 = key_format == "INT8"  # This is a constant, so each variant compiles only its own branches.
    scattered_format = "INT8_SCATTERED" if is_int8 else "BF16_SCATTERED"
    strip_bytes = STRIP_BYTES if is_int8 else 2 * 64

    def kernel(args: AttendArgs, task: int, scratch: int) -> None:
        work = read(AttentionTask, args.tasks, task)
        if args.passes == MERGE:
            _merge(args, work, scratch)
            return
        head_dim = args.head_dim
        is_whole = args.passes == WHOLE
        queries = work.tokens * work.heads
        stop = work.first_position + work.tokens
        record_stride = SUMS_AT if is_whole else record_floats(head_dim)
        lowest = _first_block(args, work.first_position)
        blocks = _blocks_up_to(stop - 1) - lowest
        first_block = lowest + blocks * work.part // work.parts
        query_bytes = rounded_query_bytes(head_dim) if is_int8 else 4 * head_dim
        is_scattered = queries <= MAX_SCATTERED_QUERIES and args.kv.value_bytes < 4

        for query in range(queries):
            source = _head_of(args.q, work, query, head_dim)
            if is_int8:
                round_query(source, query, head_dim, args.scale, scratch + QUERIES)
            else:
                pack_query(source, query, head_dim, args.scale, scratch)
        _begin(args, work, task, scratch)
        _locate_block(args, work, first_block, scratch)
        for block in range(first_block, lowest + blocks * (work.part + 1) // work.parts):
            start = block * KEYS
            values = _bring_block(args, work, block, scratch)
            if args.passes & WEIGH and not is_scattered:
                if is_int8:
                    gather_int8_values(scratch + VALUE_PANELS, values, head_dim)
                else:
                    gather_values(scratch + VALUE_PANELS, values, head_dim, args.kv.value_bytes)
            is_in_window = not args.window or start >= stop - args.window
            all_visible = work.first_position + 1 >= start + KEYS and is_in_window
            for query in range(0, queries, FLOAT_ROWS):
                rows = min(FLOAT_ROWS, queries - query)
                if work.first_position + (query + rows - 1) // work.heads < start:
                    continue  # The block comes after every query of this tile.
                if block < _first_block(args, work.first_position + query // work.heads):
                    continue  # The block comes before the window of each.
                records = scratch + RECORDS if is_whole else _record_of(args, work, block, query)
                if args.passes & SCORE:
                    scores = Operands(
                        weights=scratch + KEY_PANELS,
                        panel_bytes=key_panel_bytes(args.kv.row_bytes),
                        tile=scratch + QUERIES + query * query_bytes,
                        rows=rows,
                        depth=head_dim,
                        out=records,
                        out_stride=record_stride,
                        keep=0,
                        prefetches=0 if query else scratch + KEY_PREFETCHES,
                        first_panel=0,
                        end_panel=BLOCK // PANEL,
                    )
                    multiply_block(key_format, False, scores)
                for row in range(rows):
                    visible = KEYS
                    hidden = 0
                    if not all_visible:
                        visible = work.first_position + (query + row) // work.heads + 1 - start
                        hidden = visible - args.window if args.window else 0
                    record = floats(records + 4 * row * record_stride)
                    if args.bias.profiles and args.passes & SCORE:
                        _add_bias(args.bias, work, query + row, start, record)
                    old_max = floats(scratch + MAXIMA)[query + row]
                    new_max = max(old_max, _highest(record, hidden, visible))
                    floats(scratch + MAXIMA)[query + row] = new_max
                    if args.passes & WEIGH:
                        _weigh(scratch, record, row, query + row, old_max, new_max)
                for i in range(0, head_dim if args.passes & WEIGH else 0, 64):
                    own_sums = scratch + SUMS + 4 * (query * SUM_STRIDE + i)
                    gathered = scratch + VALUE_PANELS + i // 16 * VALUE_PANEL_BYTES
                    sums = Operands(
                        weights=values if is_scattered else gathered,
                        panel_bytes=i // 64 * strip_bytes if is_scattered else VALUE_PANEL_BYTES,
                        tile=scratch + WEIGHTS,
                        rows=rows,
                        depth=KEYS,
                        out=own_sums if is_whole else records + 4 * (SUMS_AT + i),
                        out_stride=SUM_STRIDE if is_whole else record_stride,
                        keep=scratch + RESCALES if is_whole else 0,
                        prefetches=0 if query else scratch + VALUE_PREFETCHES + 8 * i,
                        first_panel=0,
                        end_panel=BLOCK // PANEL,
                    )
                    if is_scattered:
                        multiply_block(scattered_format, False, sums)
                    else:
                        multiply_block("F32", False, sums)
        _end(args, work, task, scratch)

    return kernel
