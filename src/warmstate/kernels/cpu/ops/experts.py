"""Kernels around the experts' matrix products: choose, sort the rows by expert, and combine."""

import numpy as np

from warmstate.kernels.cpu.matmul.multiply import GROUP_WORDS
from warmstate.kernels.cpu.ops.rowwise import task_rows
from warmstate.kernels.cpu.runtime.simd import (
    Pointer,
    exp,
    first,
    floats,
    fma,
    load,
    longs,
    splat,
    store,
    unpack,
)


def choose(job: Pointer, task: int, scratch: int) -> None:
    """Each row's best experts, best first and the lower number on a tie, with their softmax weights."""
    scores, stride, rows, experts, top_k, normalise, chosen, weights = unpack(job, 8)
    for row in task_rows(task, rows):
        score = floats(scores + 4 * row * stride)
        best, weight = longs(chosen + 8 * row * top_k), floats(weights + 4 * row * top_k)
        for expert in range(experts):
            place = min(expert, top_k)
            while place > 0 and score[expert] > score[best[place - 1]]:
                if place < top_k:
                    best[place] = best[place - 1]
                place -= 1
            if place < top_k:
                best[place] = expert
        peak, mass = score[best[0]], np.float32(0)
        for i in range(top_k if normalise else experts):
            mass += first(exp(splat(score[best[i] if normalise else i] - peak)))
        for i in range(top_k):
            weight[i] = first(exp(splat(score[best[i]] - peak))) / mass


def sort_rows(job: Pointer, task: int, scratch: int) -> None:
    """Gives each (row, choice) pair a place in a list sorted by expert, and each expert whole tiles."""
    chosen, pairs, top_k, experts, tile_rows, tiles, groups, group_count, places, rows_in, places_in = unpack(
        job, 11
    )
    counts, next_place, next_tile_row = (
        longs(scratch),
        longs(scratch + 8 * experts),
        longs(scratch + 16 * experts),
    )
    for expert in range(experts):
        counts[expert] = 0
    for pair in range(pairs):
        counts[longs(chosen)[pair]] += 1
    for word in range(GROUP_WORDS * group_count):
        longs(groups)[word] = 0
    for tile_row in range(tiles * tile_rows):
        longs(rows_in)[tile_row] = longs(places_in)[tile_row] = -1
    place = tile = 0
    for expert in range(experts):
        if counts[expert]:
            group = longs(groups)
            group[0], group[1], group[2], group[3] = expert, tile, place, counts[expert]
            groups += 8 * GROUP_WORDS
            next_place[expert], next_tile_row[expert] = place, tile * tile_rows
            place += counts[expert]
            tile += (counts[expert] + tile_rows - 1) // tile_rows
    for pair in range(pairs):
        expert = longs(chosen)[pair]
        longs(places)[pair] = longs(places_in)[next_tile_row[expert]] = next_place[expert]
        longs(rows_in)[next_tile_row[expert]] = pair // top_k
        next_place[expert] += 1
        next_tile_row[expert] += 1


def combine(job: Pointer, task: int, scratch: int) -> None:
    """out += the weighted outputs of a row's experts, in the order in which they were chosen."""
    x, stride, out, out_stride, rows, width, top_k, places, weights = unpack(job, 9)
    for row in task_rows(task, rows):
        target = floats(out + 4 * row * out_stride)
        for pair in range(row * top_k, (row + 1) * top_k):
            source, weight = floats(x + 4 * longs(places)[pair] * stride), splat(floats(weights)[pair])
            for column in range(0, width, 16):
                store(target, column, fma(load(source, column), weight, load(target, column)))
