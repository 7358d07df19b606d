"""Draws tokens on the device, by the rules of the host's sampler. One program takes one row."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.backends.draws import NO_DRAW, Draw
from warmstate.backends.triton.pool import upload
from warmstate.backends.triton.tiles import options

BLOCK = 4096
WARPS = 16


@triton.jit(do_not_specialize=["count"])
def _change(
    scores: tl.tensor,
    tokens: tl.tensor,
    changes: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wanted = numbers < count
    places = scores + tl.load(tokens + numbers, wanted, 0)
    values = tl.load(places, wanted, 0.0)
    penalty = tl.load(changes + 2 * numbers, wanted, 1.0)
    values = tl.where(values > 0, tl.div_rn(values, penalty), values * penalty)
    tl.store(places, values + tl.load(changes + 2 * numbers + 1, wanted, 0.0), wanted)


@triton.jit
def _forbid(scores: tl.tensor, masks: tl.tensor, KNOWN: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(1)
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + row * ((KNOWN + 31) // 32) + tokens // 32, tokens < KNOWN, -1)
    is_forbidden = ((words >> (tokens % 32)) & 1) == 0
    tl.store(scores + row.to(tl.int64) * KNOWN + tokens, -float("inf"), is_forbidden & (tokens < KNOWN))


@triton.jit
def _first_past(
    scores: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    share: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Finds the first entry at which the weights from `floor` up pass a share of their sum, or the last."""
    places = tl.arange(0, BLOCK)
    sums = tl.full((BLOCK,), 0.0, tl.float64)
    for first in range(0, count, BLOCK):
        weights = tl.exp(
            (tl.load(scores + first + places, first + places < count, -float("inf")) - peak) / temperature
        )
        sums += tl.where(weights >= floor, weights, 0.0).to(tl.float64)
    left = share * tl.sum(sums, 0)
    chosen = 0
    start = 0
    while (start < count) & (left >= 0):
        weights = tl.exp(
            (tl.load(scores + start + places, start + places < count, -float("inf")) - peak) / temperature
        )
        kept = tl.where(weights >= floor, weights, 0.0).to(tl.float64)
        mass = tl.sum(kept, 0)
        last = tl.max(tl.where(kept > 0, places, -1), 0)
        if mass > left:
            last = tl.min(tl.where((tl.cumsum(kept, 0) > left) & (kept > 0), places, last), 0)
        chosen = tl.where(last >= 0, start + last, chosen)
        left -= mass
        start += BLOCK
    return chosen


@triton.jit
def _draw(
    scores: tl.tensor,
    ranked: tl.tensor,
    order: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    KNOWN: tl.constexpr,
    NO_DRAW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own = scores + row * KNOWN
    own_ranked = ranked + row * KNOWN
    places = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    owners = places
    for first in range(0, KNOWN, BLOCK):
        values = tl.load(own + first + places, first + places < KNOWN, -float("inf"))
        values = tl.where(values == values, values, float("inf"))
        owners = tl.where(values > peaks, first + places, owners)
        peaks = tl.maximum(peaks, values)
    peak = tl.max(peaks, 0)
    token = tl.min(tl.where(peaks == peak, owners, KNOWN), 0)

    temperature = tl.load(settings + 5 * row).to(tl.float32)
    top_k = tl.load(settings + 5 * row + 1).to(tl.int32)
    top_p = tl.load(settings + 5 * row + 2)
    floor = tl.load(settings + 5 * row + 3).to(tl.float32)
    uniform = tl.load(settings + 5 * row + 4)
    if tl.abs(peak) == float("inf"):
        token = tl.full((), NO_DRAW, tl.int32)
    elif temperature > 0:
        count = tl.where(top_k > 0, top_k, KNOWN)
        if top_p < 1:
            last = _first_past(own_ranked, count, peak, temperature, 0.0, top_p, BLOCK)
            floor = tl.maximum(floor, tl.exp((tl.load(own_ranked + last) - peak) / temperature))
        if top_k > 0:
            rank = _first_past(own_ranked, count, peak, temperature, floor, uniform, BLOCK)
            token = tl.load(order + row * KNOWN + rank).to(tl.int32)
        else:
            token = _first_past(own, count, peak, temperature, floor, uniform, BLOCK)
    tl.store(tokens + row, token)


def draw(rows: Sequence[Tensor], draws: Sequence[Draw], known_tokens: int) -> list[int]:
    scores = torch.stack([row[:known_tokens] for row in rows])
    _apply_changes(scores, draws)
    _apply_masks(scores, draws)
    if any(each.temperature and (each.top_k or each.top_p < 1) for each in draws):
        ranked, order = scores.sort(dim=1, descending=True, stable=True)  # A sort rounds nothing.
    else:
        ranked, order = scores, scores.new_zeros(1, dtype=torch.int64)
    settings = [(each.temperature, each.top_k, each.top_p, each.min_p, each.uniform) for each in draws]
    tokens = scores.new_empty(len(rows), dtype=torch.int32)
    _draw[(len(rows),)](
        scores,
        ranked,
        order,
        upload(np.array(settings, np.float64), scores.device),
        tokens,
        known_tokens,
        NO_DRAW,
        BLOCK,
        **options(WARPS),
    )
    return tokens.tolist()


def _apply_changes(scores: Tensor, draws: Sequence[Draw]) -> None:
    places, changes = [], []
    for row, each in enumerate(draws):
        is_known = each.changed_tokens < scores.shape[1]
        places.append(row * scores.shape[1] + each.changed_tokens[is_known])
        changes.append(each.changes[is_known])
    if count := sum(map(len, places)):
        tables = (upload(np.concatenate(parts), scores.device) for parts in (places, changes))
        _change[(triton.cdiv(count, BLOCK),)](scores, *tables, count, BLOCK, **options(WARPS))


def _apply_masks(scores: Tensor, draws: Sequence[Draw]) -> None:
    if all(each.allowed is None for each in draws):
        return
    count, known = scores.shape
    masks = np.full((count, triton.cdiv(known, 32)), -1, np.int32)
    for mask, each in zip(masks, draws, strict=True):
        if each.allowed is not None:
            mask[:] = each.allowed[: len(mask)]
    grid = triton.cdiv(known, BLOCK), count
    _forbid[grid](scores, upload(masks, scores.device), known, BLOCK, **options(WARPS))
