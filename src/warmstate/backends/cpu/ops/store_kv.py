"""Rotates a step's queries and keys, and stores its keys and values in pages or in a window's ring buffer.

A layer's ring is [kv head][K, V][token % window][head_dim]. Until they go into it, a step's own keys and
values are rows of [kv head][K, V][head_dim].
"""

from collections.abc import Callable
from typing import NamedTuple

from warmstate.backends.batch import BatchSpan
from warmstate.backends.cpu.ops.kv_rows import mix, store_int8_row
from warmstate.backends.cpu.ops.rowwise import task_rows
from warmstate.backends.cpu.ops.scan import LayerStates, restore, span_numbers, state_of
from warmstate.backends.cpu.runtime.pools import KvLayer
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    Pointer,
    ahead,
    floats,
    inlined,
    ints,
    load,
    longs,
    store,
    store_bfloat16,
)
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.cache.spans import NO_SLOT


@inlined
def rotate(head: Pointer, angles: Pointer, pairs: int) -> None:
    for i in range(pairs):
        x = head[i]
        y = head[i + pairs]
        cosine = angles[i]
        sine = angles[i + pairs]
        head[i] = x * cosine - y * sine
        head[i + pairs] = y * cosine + x * sine


@inlined
def store_head(source: Pointer, target: int, head_dim: int, value_bytes: int) -> None:
    for i in range(0, head_dim, 16):
        if value_bytes == 2:
            store_bfloat16(target + 2 * i, load(source, i))
        else:
            store(floats(target), i, load(source, i))


class RotateAndStoreArgs(NamedTuple):
    q: Buffer
    k: Buffer
    v: Buffer
    kv: KvLayer
    heads: int
    kv_heads: int
    head_dim: int
    angles: int  # The layout is [row][cosines, sines][pair].
    pairs: int
    kv_indices: int  # This gives each row's token in the pool.


def rotate_and_store(kv_format: str) -> Callable[[RotateAndStoreArgs, int, int], None]:
    is_int8 = kv_format == "INT8"

    def kernel(args: RotateAndStoreArgs, task: int, scratch: int) -> None:
        kv = args.kv
        head_dim = args.head_dim
        key_to_value = kv.extent_tokens * kv.row_bytes
        for row in task_rows(task, args.q.rows):
            angles = floats(args.angles + 8 * row * args.pairs)
            for head in range(args.heads):
                query = ahead(row_of(args.q, row), head * head_dim)
                rotate(query, angles, args.pairs)
                if is_int8:
                    mix(query, head_dim, False)
            index = longs(args.kv_indices)[row]
            extent = kv.address + index // kv.extent_tokens * kv.extent_bytes
            first_key = extent + index % kv.extent_tokens * kv.row_bytes
            for head in range(args.kv_heads):
                key = ahead(row_of(args.k, row), head * head_dim)
                value = ahead(row_of(args.v, row), head * head_dim)
                target = first_key + 2 * head * key_to_value
                rotate(key, angles, args.pairs)
                if is_int8:
                    mix(key, head_dim, True)
                    store_int8_row(key, target, head_dim)
                    store_int8_row(value, target + key_to_value, head_dim)
                else:
                    store_head(key, target, head_dim, kv.value_bytes)
                    store_head(value, target + key_to_value, head_dim, kv.value_bytes)

    return kernel


class SlideArgs(NamedTuple):
    states: LayerStates
    keys: Buffer  # These are the step's keys. Their floats are only copied, as bytes.
    starts: int  # This gives the number of each sequence's first token in the step.
    window: int
    row_floats: int  # One key takes as many bytes as so many floats.


def slide(args: SlideArgs, task: int, scratch: int) -> None:
    """A task is the keys or the values of one head of one sequence."""
    states = args.states
    parts = args.keys.width // args.row_floats
    sequence = task // parts
    offset = task % parts * args.window * args.row_floats
    token = longs(args.starts)[sequence]
    for number in span_numbers(states, sequence):
        span = read(BatchSpan, states.spans, number)
        if span.slot == NO_SLOT:
            return
        ring = state_of(states, span, offset, 0)
        restore(states, span, offset, args.window * args.row_floats, ring)
        token += span.end_row - span.first_row
        for row in range(max(span.first_row, span.end_row - args.window), span.end_row):
            source = ints(args.keys.address + 4 * (row * args.keys.stride + task % parts * args.row_floats))
            target = ints(ring + 4 * ((token + row - span.end_row) % args.window) * args.row_floats)
            for i in range(args.row_floats):
                target[i] = source[i]
