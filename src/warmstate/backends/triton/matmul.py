"""Multiplies by matrices, MLPs and mixtures of experts, and looks up embeddings.

An output is summed in one order, wherever its row is. The host never learns which experts were chosen, so it
waits for nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.backends.ops import Experts, Mlp
from warmstate.backends.triton.rowwise import gated, sum_parts
from warmstate.backends.triton.tiles import dot, options
from warmstate.backends.triton.weights import Planes, Weight, read_group

EMBEDDED_ROWS = 16


@triton.jit
def tile_product(
    x_rows: tl.tensor, is_row: tl.tensor, planes: Planes, tile: tl.tensor, split: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """Returns [outputs, rows]. The weights come first, so that tensor cores can take them from registers."""
    STEPS: tl.constexpr = (W.steps + W.splits - 1) // W.splits
    outputs = tl.arange(0, W.tile.outputs)
    total = tl.full((outputs.shape[0], is_row.shape[0]), 0.0, tl.float32)
    for step in range(split * STEPS, tl.minimum(split * STEPS + STEPS, W.steps)):
        for part in tl.static_range(W.tile.depth // W.group):
            inputs = (step * W.tile.depth + part * W.group + tl.arange(0, W.group))[:, None]
            wanted = is_row[None, :]
            if W.depth % W.tile.depth != 0:
                wanted = wanted & (inputs < W.depth)
            x = tl.load(x_rows[None, :] + inputs, wanted, 0.0)
            weights = read_group(planes, tile, outputs, step, part, W)
            total = dot(weights.to(x.dtype), x, total)
    return total


@triton.jit(do_not_specialize=["count"])
def _product(x: tl.tensor, planes: Planes, parts: tl.tensor, count: tl.tensor, W: tl.constexpr) -> None:
    # Tiles of rows are neighbours in the grid, so that they find each other's weights in the cache.
    rows = tl.program_id(0).to(tl.int64) * W.tile.rows + tl.arange(0, W.tile.rows)
    tile = tl.program_id(1)
    split = tl.program_id(2)
    total = tile_product(x + rows * W.depth, rows < count, planes, tile.to(tl.int64), split, W)
    outputs = (tile * W.tile.outputs + tl.arange(0, W.tile.outputs))[:, None]
    places = (rows[None, :] * W.splits + split) * W.outputs + outputs
    tl.store(parts + places, total, (rows < count)[None, :] & (outputs < W.outputs))


@triton.jit(do_not_specialize=["count"])
def _embed(
    tokens: tl.tensor,
    planes: Planes,
    out: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    W: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    step = tl.program_id(1)
    ids = tl.load(tokens + rows, rows < count, 0).to(tl.int64)
    for part in tl.static_range(W.tile.depth // W.group):
        values = read_group(planes, ids // W.tile.outputs, ids % W.tile.outputs, step, part, W).to(tl.float32)
        columns = (step * W.tile.depth + part * W.group + tl.arange(0, W.group))[None, :]
        wanted = (rows < count)[:, None] & (columns < W.depth)
        tl.store(out + rows[:, None] * W.depth + columns, values * scale, wanted)


def partial_products(x: Tensor, weight: Weight, outputs: int | None = None) -> Tensor:
    """Returns [rows, splits, the matrix's outputs]. Columns past `outputs` may be left unwritten."""
    layout, tile = weight.layout, weight.layout.tile
    parts = x.new_empty(len(x), layout.splits, layout.outputs, dtype=torch.float32)
    grid = triton.cdiv(len(x), tile.rows), triton.cdiv(outputs or layout.outputs, tile.outputs), layout.splits
    x = x.to(weight.operands).contiguous()
    _product[grid](
        x, weight.planes, parts, len(x), layout, **options(tile.warps, tile.stages, registers=tile.registers)
    )
    return parts


def product(x: Tensor, weight: Weight, outputs: int | None = None) -> Tensor:
    parts = partial_products(x, weight, outputs)
    return (parts[:, 0] if weight.layout.splits == 1 else sum_parts(parts))[:, :outputs]


def embed(tokens: Tensor, table: Weight, scale: float) -> Tensor:
    out = tokens.new_empty(len(tokens), table.layout.depth, dtype=torch.float32)
    grid = triton.cdiv(len(tokens), EMBEDDED_ROWS), table.layout.steps
    _embed[grid](
        tokens, table.planes, out, len(tokens), float(scale), table.layout, EMBEDDED_ROWS, **options()
    )
    return out


ROUTED_ROWS = 4
LISTED_CHOICES = 512


@triton.jit(do_not_specialize=["count"])
def _route(
    scores: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    experts = tl.arange(0, COLUMNS)[None, :]
    places = tl.arange(0, PLACES)[None, :]
    left = tl.load(scores + tl.minimum(rows, count - 1) * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    peak = tl.max(left, 1)[:, None]
    mass = tl.sum(tl.exp(left - peak), 1)[:, None]
    picks = tl.full((ROWS, PLACES), 0, tl.int32)
    weights = tl.full((ROWS, PLACES), 0.0, tl.float32)
    for place in range(TOP_K):
        best = tl.max(left, 1)[:, None]
        pick = tl.min(tl.where(left == best, experts, COLUMNS), 1)[:, None]
        picks = tl.where(places == place, pick, picks)
        weights = tl.where(places == place, tl.exp(best - peak) / mass, weights)
        left = tl.where(experts == pick, -float("inf"), left)
    if NORMALISE:
        weights /= tl.sum(weights, 1)[:, None]
    wanted = (rows < count) & (places < TOP_K)
    tl.store(chosen + rows * TOP_K + places, picks, wanted)
    tl.store(shares + rows * TOP_K + places, weights, wanted)


@triton.jit(do_not_specialize=["choices"])
def _list_choices(
    chosen: tl.tensor, lists: tl.tensor, lengths: tl.tensor, choices: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A choice is row * top_k + place. Each expert gets a list of its own."""
    expert = tl.program_id(0)
    length = 0
    for first in range(0, choices, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + numbers, numbers < choices, -1) == expert
        places = length + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(lists + expert * choices + places, numbers, is_own)
        length += tl.sum(is_own.to(tl.int32), 0)
    tl.store(lengths + expert, length)


@triton.jit(do_not_specialize=["choices"])
def _expert_product(
    x: tl.tensor,
    planes: Planes,
    out: tl.tensor,
    lists: tl.tensor,
    lengths: tl.tensor,
    choices: tl.tensor,
    CHOICES_PER_ROW: tl.constexpr,
    W: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    tile = expert.to(tl.int64) * W.output_tiles + tl.program_id(0)
    outputs = (tl.program_id(0) * W.tile.outputs + tl.arange(0, W.tile.outputs))[:, None]
    length = tl.load(lengths + expert)
    for first in range(0, length, W.tile.rows):
        places = first + tl.arange(0, W.tile.rows)
        is_row = places < length
        own = tl.load(lists + expert * choices + places, is_row, 0).to(tl.int64)
        total = tile_product(x + own // CHOICES_PER_ROW * W.depth, is_row, planes, tile, 0, W)
        tl.store(out + own[None, :] * W.outputs + outputs, total, is_row[None, :] & (outputs < W.outputs))


def mlp_parts(x: Tensor, mlp: Mlp) -> Tensor:
    """Returns the partial products of an MLP's output, for `sum_parts` to add up."""
    assert mlp.up is not None
    x = x.to(mlp.gate.operands)
    inner = gated(product(x, mlp.up), product(x, mlp.gate), mlp.activation, mlp.down.operands)
    return partial_products(inner, mlp.down)


def add_experts(total: Tensor, x: Tensor, experts: Experts, scale: float) -> None:
    mlp, top_k, count = experts.routed, experts.top_k, experts.router.layout.outputs
    assert mlp.up is not None
    chosen, shares = _choose(x, experts)
    choices = chosen.numel()
    lists, lengths = chosen.new_empty(count, choices), chosen.new_empty(count)
    _list_choices[(count,)](chosen, lists, lengths, choices, LISTED_CHOICES, **options())

    def project(x: Tensor, weight: Weight, choices_per_row: int) -> Tensor:
        layout, tile = weight.layout, weight.layout.tile
        out = shares.new_empty(choices, layout.outputs)
        _expert_product[layout.output_tiles, count](
            x,
            weight.planes,
            out,
            lists,
            lengths,
            choices,
            choices_per_row,
            layout,
            **options(tile.warps, tile.stages, registers=tile.registers),
        )
        return out

    narrow = x.to(mlp.gate.operands).contiguous()
    up, gate = project(narrow, mlp.up, top_k), project(narrow, mlp.gate, top_k)
    routed = project(gated(up, gate, mlp.activation, mlp.down.operands), mlp.down, 1)
    sum_parts(routed.unflatten(0, (len(x), top_k)), total, scale, shares=shares)
    if experts.shared is not None:
        shared_gate = None if experts.shared_gate is None else product(x, experts.shared_gate)
        sum_parts(mlp_parts(narrow, experts.shared), total, scale, gate=shared_gate)


def _choose(x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Returns each row's experts and their weights. Of two equal scores the first wins."""
    scores = product(x, experts.router)
    chosen = scores.new_empty(len(x), experts.top_k, dtype=torch.int32)
    shares = scores.new_empty(chosen.shape)
    _route[(triton.cdiv(len(x), ROUTED_ROWS),)](
        scores,
        chosen,
        shares,
        len(x),
        EXPERTS=scores.shape[1],
        TOP_K=experts.top_k,
        NORMALISE=experts.normalise,
        ROWS=ROUTED_ROWS,
        COLUMNS=triton.next_power_of_2(scores.shape[1]),
        PLACES=triton.next_power_of_2(experts.top_k),
        **options(),
    )
    return chosen, shares
