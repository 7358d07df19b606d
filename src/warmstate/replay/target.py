"""Searches for the least memory that reaches a share of a trace's ceiling."""

import math
from collections.abc import Callable
from dataclasses import replace

from warmstate.cache import CacheSpec
from warmstate.cache.policy.placement import BACKOFF_TOKENS
from warmstate.errors import WarmstateError
from warmstate.replay.run import Outcome
from warmstate.replay.traces import TraceRequest
from warmstate.system.sizes import format_size, parse_size

PRECISION = 1.05  # The search ends when its bounds differ by this factor.


def reach_target(
    share: float, trace: list[TraceRequest], spec: CacheSpec, run: Callable[[CacheSpec], Outcome]
) -> Outcome:
    """Bisects on a logarithmic scale, up to a budget with room for every token and checkpoint."""
    tokens = sum(int(request.lengths.sum()) + spec.extent_tokens for request in trace)
    low = spec.least_budget_bytes
    high = _as_printed(2 * (low + spec.bytes_of(tokens, states=tokens // BACKOFF_TOKENS[0] + 8 * len(trace))))
    best = run(replace(spec, budget_bytes=high))
    if best.hit_rate < share * best.ceiling:
        raise WarmstateError(
            f"no budget reaches {100 * share:g}% of the ceiling: with room for everything, this trace gets "
            f"{math.floor(1000 * best.hit_rate / best.ceiling) / 10}%, since a hit must end at a checkpoint"
        )
    while high > PRECISION * low:
        middle = _as_printed(math.sqrt(low * high))
        outcome = run(replace(spec, budget_bytes=middle))
        if outcome.hit_rate >= share * outcome.ceiling:
            high, best = middle, outcome
        else:
            low = middle
    return best


def _as_printed(size_bytes: float) -> int:
    """Rounds a size, so that the figure in the table is exactly the one that was tried."""
    return parse_size(format_size(size_bytes))
