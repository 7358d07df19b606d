"""Rotates a step's queries and keys, and stores its keys and values in their pages."""

from collections.abc import Callable
from typing import NamedTuple

from warmstate.backends.cpu.ops.kv_rows import mix, store_int8_row
from warmstate.backends.cpu.ops.rowwise import task_rows
from warmstate.backends.cpu.runtime.pools import KvLayer
from warmstate.backends.cpu.runtime.program import Buffer, row_of
from warmstate.backends.cpu.runtime.simd import (
    Pointer,
    ahead,
    floats,
    inlined,
    load,
    longs,
    store,
    store_bfloat16,
)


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
