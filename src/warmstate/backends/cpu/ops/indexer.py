"""Runs the indexer of sparse attention: it stores its keys, scores groups of tokens, and picks the best.

`Ops.pick_keys` says what is stored. Groups are scored in blocks of 64, as attention scores keys.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.matmul.tiles import Operands, multiply_block
from warmstate.backends.cpu.ops.attention import KEY_PANELS, MAX_HEAD_DIM, MAX_QUERIES, QUERIES, pack_query
from warmstate.backends.cpu.ops.kv_rows import (
    KEYS,
    gather_keys,
    key_panel_bytes,
    list_prefetches,
)
from warmstate.backends.cpu.ops.rowwise import inverse_rms, task_rows
from warmstate.backends.cpu.ops.store_kv import rotate, store_head
from warmstate.backends.cpu.runtime.host import FLOAT_ROWS
from warmstate.backends.cpu.runtime.pools import KvLayer
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    Pointer,
    ahead,
    floats,
    helper,
    inlined,
    ints,
    load,
    load_bfloat16,
    longs,
    maximum,
    splat,
    store,
)
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.backends.cpu.weights.formats import BLOCK, PANEL

# These offsets in a thread's scratch memory come after those that attention shares.
PRODUCTS = KEY_PANELS + 4 * KEYS * (MAX_HEAD_DIM + 32)
ADDRESSES = PRODUCTS + 4 * MAX_QUERIES * KEYS
PREFETCHES = ADDRESSES + 16 * KEYS

DIGIT_BITS = 8  # Each pass of the selection looks at so many bits of a score.


class Token(NamedTuple):
    pages: int  # This is the address of its sequence's page table.
    number: int  # The tokens of that sequence count from 0.


class Index(NamedTuple):
    keys: KvLayer  # Each token has one row.
    tokens: int  # This table has a Token for each row.
    head_dim: int
    group: int
    budget: int


@inlined
def _pool_index(index: Index, pages: int, token: int) -> int:
    size = index.keys.page_size
    return ints(pages)[token // size] * size + token % size  # type: ignore[no-any-return]


@inlined
def _key_of(index: Index, pages: int, token: int) -> int:
    keys = index.keys
    place = _pool_index(index, pages, token)
    extent = keys.address + place // keys.extent_tokens * keys.extent_bytes
    return extent + place % keys.extent_tokens * keys.row_bytes  # type: ignore[no-any-return]


class StoreIndexArgs(NamedTuple):
    indexer: Index
    q: Buffer
    k: Buffer
    closing: bool  # A closing pass takes the rows that end a group, once the others have been stored.
    norm: int
    eps: float
    angles: int  # A closing pass has those of each group's first token, and the other those of each row.
    pairs: int


@inlined
def _pool_group(args: StoreIndexArgs, token: Token, key: Pointer) -> None:
    index = args.indexer
    for earlier in range(token.number + 1 - index.group, token.number):
        stored = _key_of(index, token.pages, earlier)
        for i in range(0, index.head_dim, 16):
            value = load_bfloat16(stored + 2 * i) if index.keys.value_bytes == 2 else load(floats(stored), i)
            store(key, i, load(key, i) + value)
    for i in range(0, index.head_dim, 16):
        store(key, i, load(key, i) / splat(index.group))
    factor = inverse_rms(key, index.head_dim, args.eps)
    for i in range(0, index.head_dim, 16):
        store(key, i, load(key, i) * factor * load(floats(args.norm), i))


def store_index(args: StoreIndexArgs, task: int, scratch: int) -> None:
    index = args.indexer
    for row in task_rows(task, args.k.rows):
        token = read(Token, index.tokens, row)
        key = row_of(args.k, row)
        angles = floats(args.angles + 8 * row * args.pairs)
        for start in range(0, 0 if args.closing else args.q.width, index.head_dim):
            rotate(ahead(row_of(args.q, row), start), angles, args.pairs)
        if ((token.number + 1) % index.group == 0) != args.closing:
            continue
        if args.closing:
            _pool_group(args, token, key)
            rotate(key, angles, args.pairs)
        store_head(key, _key_of(index, token.pages, token.number), index.head_dim, index.keys.value_bytes)


class ScoreTask(NamedTuple):
    """A task is consecutive rows of one sequence, with a part of its groups."""

    first_row: int
    rows: int
    part: int
    parts: int


class ScoreGroupsArgs(NamedTuple):
    indexer: Index
    q: Buffer
    scores: Buffer  # Each group has a column.
    tasks: int  # This is a table of ScoreTask.


@helper
def _locate_groups(index: Index, last: Token, block: int, scratch: int) -> int:
    """Lists a block's addresses. Past the end the last group is repeated, and its scores are not read."""
    addresses = scratch + ADDRESSES + 8 * KEYS * (block % 2)
    groups = (last.number + 1) // index.group
    for key in range(KEYS):
        closing_token = min(block * KEYS + key + 1, groups) * index.group - 1
        longs(addresses)[key] = _key_of(index, last.pages, closing_token)
    return addresses


def score_groups(key_format: str) -> Callable[[ScoreGroupsArgs, int, int], None]:
    def kernel(args: ScoreGroupsArgs, task: int, scratch: int) -> None:
        index = args.indexer
        work = read(ScoreTask, args.tasks, task)
        last = read(Token, index.tokens, work.first_row + work.rows - 1)
        heads = args.q.width // index.head_dim
        queries = work.rows * heads
        row_bytes = index.keys.row_bytes
        for query in range(queries):
            source = ahead(row_of(args.q, work.first_row + query // heads), query % heads * index.head_dim)
            pack_query(source, query, index.head_dim, 1.0, scratch)
        blocks = ((last.number + 1) // index.group + KEYS - 1) // KEYS
        first_block = blocks * work.part // work.parts
        here = _locate_groups(index, last, first_block, scratch)
        for block in range(first_block, blocks * (work.part + 1) // work.parts):
            gather_keys(scratch + KEY_PANELS, here, row_bytes)
            here = _locate_groups(index, last, block + 1, scratch)
            list_prefetches(scratch + PREFETCHES, index.head_dim, here, row_bytes)
            for query in range(0, queries, FLOAT_ROWS):
                products = Operands(
                    weights=scratch + KEY_PANELS,
                    panel_bytes=key_panel_bytes(row_bytes),
                    tile=scratch + QUERIES + 4 * query * index.head_dim,
                    rows=min(FLOAT_ROWS, queries - query),
                    depth=index.head_dim,
                    out=scratch + PRODUCTS + 4 * query * KEYS,
                    out_stride=KEYS,
                    keep=0,
                    prefetches=0 if query else scratch + PREFETCHES,
                    first_panel=0,
                    end_panel=BLOCK // PANEL,
                )
                multiply_block(key_format, False, products)
            for row in range(work.rows):
                for i in range(0, KEYS, 16):
                    score = splat(0.0)
                    for query in range(row * heads, (row + 1) * heads):
                        product = load(floats(scratch + PRODUCTS), query * KEYS + i)
                        score = score + maximum(splat(0.0), product)
                    store(row_of(args.scores, work.first_row + row), block * KEYS + i, score)

    return kernel


class PickArgs(NamedTuple):
    indexer: Index
    scores: Buffer
    picks: Buffer  # Each row receives the pool's indices of the tokens that it sees, in order.


@inlined
def _cut_off(scores: Pointer, groups: int, wanted: int, counts: Pointer) -> tuple[int, int]:
    """Returns the lowest score that is picked, and how many groups with exactly that score are picked.

    No score is negative, so their bits sort as they do. The digits are found from the highest down.
    """
    found = 0
    for shift in range(32 - DIGIT_BITS, -1, -DIGIT_BITS):
        for digit in range(1 << DIGIT_BITS):
            counts[digit] = 0
        for group in range(groups):
            leading = np.int64(scores[group]) >> shift
            if leading >> DIGIT_BITS == found:
                counts[leading & ((1 << DIGIT_BITS) - 1)] += 1
        digit = (1 << DIGIT_BITS) - 1
        while digit > 0 and counts[digit] < wanted:
            wanted -= counts[digit]
            digit -= 1
        found = found << DIGIT_BITS | digit
    return found, wanted


def pick(args: PickArgs, task: int, scratch: int) -> None:
    index = args.indexer
    for row in task_rows(task, args.picks.rows):
        token = read(Token, index.tokens, row)
        groups = (token.number + 1) // index.group
        if groups * index.group <= index.budget:
            continue
        scores = ints(args.scores.address + 4 * row * args.scores.stride)
        picks = ints(args.picks.address + 4 * row * args.picks.stride)
        lowest, ties = _cut_off(scores, groups, index.budget // index.group, longs(scratch))
        picked = 0
        for group in range(groups + 1):
            if group < groups and scores[group] <= lowest:
                if scores[group] < lowest or not ties:
                    continue
                ties -= 1
            for member in range(group * index.group, min((group + 1) * index.group, token.number + 1)):
                picks[picked] = _pool_index(index, token.pages, member)
                picked += 1
