"""MLPs and mixtures of experts. The host never learns which experts were chosen, so it waits for nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.backends.ops import Experts, Mlp
from warmstate.backends.triton.matmul import partial_products, product, tile_product
from warmstate.backends.triton.rowwise import gated, sum_parts
from warmstate.backends.triton.tiles import options
from warmstate.backends.triton.weights import Planes, Weight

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
    """For `sum_parts`."""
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
    """Each row's experts and their weights. Of two equal scores the first wins."""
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
