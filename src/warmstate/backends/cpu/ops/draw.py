"""This kernel draws a token among the highest logits of a row, without a call to NumPy.

A seed must give the token that executor/sampler.py would draw, and NumPy rounds its exponentials in a way of
its own. So the kernel draws twice, with every threshold moved a little to one side and then to the other. In
the rare case that the two draws differ, it leaves the token to the sampler.
"""

from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.runtime.simd import Pointer, floats, inlined, longs
from warmstate.backends.draws import NO_DRAW, PlainDraw

RUN = 64  # So many logits are compared at once with the worst of the best.
MARGIN = 1e-5  # This is far more than the rounding errors of float32, relative to the values.


class DrawArgs(NamedTuple):
    logits: int
    length: int
    rules: PlainDraw
    out: int  # This has room for `top_k` tokens and then as many weights. The result replaces the first.


@inlined
def _none_exceeds(logits: Pointer, start: int, floor: np.float32) -> bool:
    below = np.int32(0)
    for i in range(RUN):
        below = np.int32(below + (logits[start + i] <= floor))
    return bool(below == RUN)


@inlined
def _rank(args: DrawArgs) -> int:
    """Writes the tokens with the highest logits to `args.out`, best first, and returns how many there are.

    If two logits are equal, the lower token id ranks first. A token whose logit is -inf is never chosen. If
    the row holds NaN or +inf, there are no tokens.
    """
    logits, best = floats(args.logits), longs(args.out)
    found = 0
    floor = np.float32(-np.inf)
    for start in range(0, args.length, RUN):
        if start + RUN <= args.length and _none_exceeds(logits, start, floor):
            continue
        for token in range(start, min(start + RUN, args.length)):
            logit = logits[token]
            if logit <= floor:
                continue
            if not logit < np.inf:
                return 0
            found = min(found + 1, args.rules.top_k)
            place = found - 1
            while place and logits[best[place - 1]] < logit:
                best[place] = best[place - 1]
                place -= 1
            best[place] = token
            if found == args.rules.top_k:
                floor = logits[best[found - 1]]
    return found


@inlined
def _first_past(weights: Pointer, count: int, share: float) -> int:
    """Returns the first entry at which the running sum exceeds a share of the whole, or else the last."""
    left = 0.0
    for place in range(count):
        left += share * weights[place]
    for place in range(count):
        left -= weights[place]
        if left < 0:
            return place
    return count - 1


@inlined
def _pick(weights: Pointer, count: int, rules: PlainDraw, margin: float) -> tuple[int, int]:
    """Returns how many weights are kept, and which one is drawn. Neither falls if the margin grows."""
    last = _first_past(weights, count, rules.top_p + margin) if rules.top_p < 1 else count - 1
    kept = 1
    while kept < count and weights[kept] >= rules.min_p * (1 - margin):
        if kept > last and weights[kept] < weights[last] * (1 - margin):
            break  # Top-p keeps ties with its last weight, and no more.
        kept += 1
    return kept, _first_past(weights, kept, rules.uniform + margin)


def draw(args: DrawArgs, task: int, scratch: int) -> None:
    logits, best, rules = floats(args.logits), longs(args.out), args.rules
    weights = floats(args.out + 8 * rules.top_k)
    count = _rank(args)
    if count <= 1:
        best[0] = best[0] if count else NO_DRAW
        return
    for place in range(count):
        weights[place] = np.exp((logits[best[place]] - logits[best[0]]) / rules.temperature)
    kept, place = _pick(weights, count, rules, -MARGIN)
    best[0] = best[place] if (kept, place) == _pick(weights, count, rules, MARGIN) else NO_DRAW
