"""Runs a mixture of experts: it chooses, sorts the rows by expert, multiplies, and combines.

A *pair* is a row with one of its chosen experts, numbered row * top_k + rank. Its *place* is its row in the
experts' outputs, which are sorted by expert.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.matmul.multiply import RowGroup
from warmstate.backends.cpu.matmul.products import Products, Tiling, tile_rows_of
from warmstate.backends.cpu.ops.rowwise import AddGatedArgs, add, add_gated, bias_args, row_tasks, task_rows
from warmstate.backends.cpu.runtime.program import Buffer, Program, address_of, row_of
from warmstate.backends.cpu.runtime.simd import (
    Pointer,
    exp,
    first,
    floats,
    fma,
    inlined,
    largest,
    load,
    longs,
    maximum,
    sigmoid,
    splat,
    store,
)
from warmstate.backends.cpu.runtime.struct_access import write
from warmstate.backends.cpu.runtime.structs import encoding_of
from warmstate.backends.matrix import Floats
from warmstate.backends.ops import Experts


class ChooseArgs(NamedTuple):
    scores: Buffer
    experts: int
    top_k: int
    normalise: bool  # `ops.Experts` describes this field and the last three.
    chosen: int  # This receives each pair's expert.
    weights: int  # This receives each pair's weight.
    choice_bias: int = 0
    sum_offset: float = 0.0
    scales: int = 0


@inlined
def _floor(score: Pointer, experts: int, top_k: int) -> np.float32:
    """Returns a score that top_k experts reach, and few more, so that most need not be sorted."""
    floor = np.float32(np.inf if experts >= 16 * top_k else -np.inf)
    width = experts // (16 * top_k) * 16
    for start in range(0, top_k * width, max(1, width)):
        peaks = load(score, start)
        for i in range(start + 16, start + width, 16):
            peaks = maximum(peaks, load(score, i))
        if largest(peaks) < floor:  # This keeps out NaN, which a damaged model may give.
            floor = largest(peaks)
    return floor


@inlined
def _softmax_weights(args: ChooseArgs, score: Pointer, best: Pointer, weight: Pointer) -> None:
    peak = score[best[0]]
    denominator = np.float32(0)
    for i in range(args.top_k if args.normalise else args.experts):
        expert = best[i] if args.normalise else i
        denominator += first(exp(splat(score[expert] - peak)))
    for i in range(args.top_k):
        weight[i] = first(exp(splat(score[best[i]] - peak))) / denominator


@inlined
def _sigmoid_weights(args: ChooseArgs, score: Pointer, best: Pointer, weight: Pointer) -> None:
    denominator = np.float32(args.sum_offset)
    for i in range(args.top_k):
        weight[i] = first(sigmoid(splat(score[best[i]])))
        denominator += weight[i]
    for i in range(args.top_k if args.normalise else 0):
        weight[i] /= denominator


def choose(args: ChooseArgs, task: int, scratch: int) -> None:
    """Writes each row's best experts and their weights, best first. The lower number wins a tie."""
    top_k = args.top_k
    for row in task_rows(task, args.scores.rows):
        given = row_of(args.scores, row)
        score = floats(scratch) if args.choice_bias else given
        for i in range(0, args.experts if args.choice_bias else 0, 16):
            store(score, i, sigmoid(load(given, i)) + load(floats(args.choice_bias), i))
        best = longs(args.chosen + 8 * row * top_k)
        weight = floats(args.weights + 4 * row * top_k)
        floor = _floor(score, args.experts, top_k)
        kept = 0
        for expert in range(args.experts):  # This insertion sort keeps only the first top_k.
            if score[expert] < floor:
                continue
            rank = min(kept, top_k)
            kept += 1
            while rank > 0 and score[expert] > score[best[rank - 1]]:
                if rank < top_k:
                    best[rank] = best[rank - 1]
                rank -= 1
            if rank < top_k:
                best[rank] = expert
        if args.choice_bias:
            _sigmoid_weights(args, given, best, weight)
        else:
            _softmax_weights(args, given, best, weight)
        for i in range(top_k if args.scales else 0):
            weight[i] *= floats(args.scales)[best[i]]


class SortPairsArgs(NamedTuple):
    chosen: int
    pairs: int
    top_k: int
    experts: int
    tiles: int
    tile_rows: int
    group_count: int
    groups: int  # This receives a RowGroup for each expert that has rows, and then empty ones.
    places: int  # This receives each pair's place.
    rows_in_tiles: int  # Each row of each tile receives its row of the step, or -1.
    places_in_tiles: int  # Each also receives its place, or -1.


def sort_pairs(args: SortPairsArgs, task: int, scratch: int) -> None:
    """Gives each pair a place, and each expert whole tiles."""
    chosen = longs(args.chosen)
    rows_in_tiles = longs(args.rows_in_tiles)
    places_in_tiles = longs(args.places_in_tiles)
    counts = longs(scratch)
    next_place = longs(scratch + 8 * args.experts)
    next_tile_row = longs(scratch + 16 * args.experts)
    for expert in range(args.experts):
        counts[expert] = 0
    for pair in range(args.pairs):
        counts[chosen[pair]] += 1
    for group in range(args.group_count):
        write(args.groups, group, RowGroup(expert=0, first_tile=0, first_row=0, rows=0))
    for tile_row in range(args.tiles * args.tile_rows):
        rows_in_tiles[tile_row] = -1
        places_in_tiles[tile_row] = -1

    group = 0
    place = 0
    tile = 0
    for expert in range(args.experts):
        rows = counts[expert]
        if rows:
            write(args.groups, group, RowGroup(expert=expert, first_tile=tile, first_row=place, rows=rows))
            next_place[expert] = place
            next_tile_row[expert] = tile * args.tile_rows
            group += 1
            place += rows
            tile += (rows + args.tile_rows - 1) // args.tile_rows

    for pair in range(args.pairs):
        expert = chosen[pair]
        longs(args.places)[pair] = next_place[expert]
        places_in_tiles[next_tile_row[expert]] = next_place[expert]
        rows_in_tiles[next_tile_row[expert]] = pair // args.top_k
        next_place[expert] += 1
        next_tile_row[expert] += 1


class CombineArgs(NamedTuple):
    x: Buffer  # These are the experts' outputs.
    out: Buffer
    top_k: int
    places: int
    weights: int


def combine(args: CombineArgs, task: int, scratch: int) -> None:
    """Adds the weighted outputs of a row's experts to `out`, in the order in which they were chosen."""
    for row in task_rows(task, args.out.rows):
        target = row_of(args.out, row)
        for pair in range(row * args.top_k, (row + 1) * args.top_k):
            source = row_of(args.x, longs(args.places)[pair])
            weight = splat(floats(args.weights)[pair])
            for column in range(0, args.out.width, 16):
                store(target, column, fma(load(source, column), weight, load(target, column)))


class AddExpertBiasArgs(NamedTuple):
    x: Buffer  # The rows are ordered by place.
    bias: int  # The layout is [expert][x.width].
    chosen: int
    places: int


def add_expert_bias(args: AddExpertBiasArgs, task: int, scratch: int) -> None:
    for pair in task_rows(task, args.x.rows):
        target = row_of(args.x, longs(args.places)[pair])
        bias = floats(args.bias + 4 * longs(args.chosen)[pair] * args.x.width)
        for column in range(0, args.x.width, 16):
            store(target, column, load(target, column) + load(bias, column))


class Routing:
    """Adds the stages that send each row to its experts, and that add their outputs up."""

    def __init__(self, program: Program, scores: Buffer, experts: Experts) -> None:
        top_k = experts.top_k
        self._program = program
        self._experts = scores.width
        self._top_k = top_k
        self._pairs = scores.rows * top_k
        self._chosen = program.reserve(8 * self._pairs)
        self._weights = program.reserve(8 * self._pairs)
        self._places = program.reserve(8 * self._pairs)
        args = ChooseArgs(
            scores=scores,
            experts=self._experts,
            top_k=top_k,
            normalise=experts.normalise,
            chosen=self._chosen,
            weights=self._weights,
            choice_bias=address_of(experts.choice_bias),
            sum_offset=experts.sum_offset,
            scales=address_of(experts.scales),
        )
        if experts.router_bias is not None:
            program.add(add, row_tasks(scores.rows), bias_args(scores, experts.router_bias))
        program.add(choose, row_tasks(scores.rows), args)

    def add_biases(self, outputs: Sequence[Buffer], biases: Sequence[Floats]) -> None:
        for number, (x, bias) in enumerate(zip(outputs, biases, strict=True)):
            args = AddExpertBiasArgs(x, address_of(bias), self._chosen, self._places)
            self._program.add(add_expert_bias, row_tasks(x.rows), args, independent=number > 0)

    def combine(self, total: Buffer, outputs: Buffer) -> None:
        args = CombineArgs(outputs, total, self._top_k, self._places, self._weights)
        self._program.add(combine, row_tasks(total.rows), args)

    def sort(self, tile_rows: int) -> tuple[Tiling, Tiling]:
        """Returns a tiling for inputs in the order of the step's rows, and one for the order of places."""
        program = self._program
        # The choices are not known yet, so there is room for the most experts, each with a part-filled tile.
        group_count = min(self._experts, self._pairs)
        tiles = (self._pairs + group_count * (tile_rows - 1)) // tile_rows
        args = SortPairsArgs(
            chosen=self._chosen,
            pairs=self._pairs,
            top_k=self._top_k,
            experts=self._experts,
            tiles=tiles,
            tile_rows=tile_rows,
            group_count=group_count,
            groups=program.reserve(group_count * encoding_of(RowGroup).size_bytes),
            places=self._places,
            rows_in_tiles=program.reserve(8 * tiles * tile_rows),
            places_in_tiles=program.reserve(8 * tiles * tile_rows),
        )
        program.add(sort_pairs, min(1, self._pairs), args)
        by_row = Tiling(tiles, args.groups, group_count, out_rows=self._pairs, sources=args.rows_in_tiles)
        return by_row, by_row._replace(sources=args.places_in_tiles)


def add_experts(
    program: Program,
    products: Products,
    total: Buffer,
    x: Buffer,
    routed_by: Buffer,
    experts: Experts,
    scale: float,
) -> None:
    """The shared expert's stages run beside those of the others that have too few tasks."""
    routed, shared = experts.routed, experts.shared
    gates = [experts.shared_gate] if experts.shared_gate else []
    shared_inputs = shared.inputs if shared else []
    scores, *projected = products.project(routed_by, [experts.router, *gates, *shared_inputs])
    routing = Routing(program, scores, experts)
    # Float and quantised weights have tiles of different heights, and each height needs its own sort.
    by_row = {}
    by_place = {}
    for tile_rows in {tile_rows_of(weight) for weight in (*routed.inputs, routed.down)}:
        by_row[tile_rows], by_place[tile_rows] = routing.sort(tile_rows)
    hidden = products.project(x, routed.inputs, [by_row[tile_rows_of(weight)] for weight in routed.inputs])
    if experts.biases:
        routing.add_biases(hidden, experts.biases[:2])
    gated = None
    if shared and gates:
        gated = AddGatedArgs(x=program.buffer(x.rows, total.width), gates=projected[0], out=total)
        products.project_down(gated.x, projected[1:], shared, scale, add=False, independent=True)
    outputs = program.buffer(hidden[0].rows, total.width)
    tiling = by_place[tile_rows_of(routed.down)]
    products.project_down(outputs, hidden, routed, scale, add=False, tiling=tiling, independent=bool(gated))
    if experts.biases:
        routing.add_biases([outputs], experts.biases[2:])
    routing.combine(total, outputs)
    if gated:
        program.add(add_gated, row_tasks(total.rows), gated)
    elif shared:
        products.project_down(total, projected, shared, scale, add=True)
