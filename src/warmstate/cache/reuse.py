"""Learns online how soon each sort of position is wanted again.

Every proposed position carries a mark, whether or not its checkpoint was saved and after it was evicted,
so what is learned does not depend on what was kept. A prompt *reuses* the deepest mark on its token
match. Ages count requests. The estimate is a life table for each kind and reuse count, scaled for the
conversation's turn and the request's size.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.placement import Kind

HORIZON = 8192
AGES = sorted({0, *(round(2 ** (quarter / 4)) for quarter in range(4 * 13 + 1))})  # bucket edges to HORIZON
REUSE_STEPS = (1, 2, 4)
TURN_STEPS = (1, 2, 4)
SIZE_STEPS = (256, 2048, 16384)
SHAPE = (len(Kind), len(REUSE_STEPS) + 1, len(TURN_STEPS) + 1, len(SIZE_STEPS) + 1)
REFRESH_REQUESTS = 16
HALF_LIFE_REQUESTS = 4096

# Beliefs before any evidence. Each is outweighed after a few dozen requests.
PRIOR_CHANCE = {
    Kind.TURN: 0.4,
    Kind.PREWARM: 0.5,
    Kind.SYSTEM: 0.4,
    Kind.BRANCH: 0.5,
    Kind.REPLY: 0.3,
    Kind.RESUME: 0.8,
    Kind.PROMPT: 0.2,
    Kind.TOOL_CALL: 0.1,
    Kind.RECENT_MESSAGE: 0.05,
    Kind.MESSAGE: 0.02,
    Kind.LADDER: 0.01,
    Kind.STRIDE: 0.005,
}
PRIOR_CHANCE_IF_POPULAR = 0.8
PRIOR_MEDIAN_AGE = 64
PRIOR_TURN_FACTOR = (0.5, 2.0, 2.0, 2.0)
PRIOR_MARKS = 24.0
PRIOR_REUSES = 4.0

Cohort = tuple[int, int, int, int]


class Evidence(NamedTuple):
    """What replicas tell each other, so that each learns from the traffic of all."""

    counts: NDArray[np.float32]  # marks reused, and marks that lasted unused: [2, age bucket, *SHAPE]
    requests: float  # since the last exchange


def pool_evidence(parts: Sequence[Evidence]) -> Evidence:
    counts, requests = zip(*parts, strict=True)
    return Evidence(np.sum(counts, axis=0), sum(requests) / len(requests))


class Lineage(NamedTuple):
    """The request that made a mark: how many turns came before it, and how many tokens it added."""

    turn: int = 0
    new_tokens: int = 0


@dataclass(slots=True, eq=False)
class Mark:
    kind: Kind
    lineage: Lineage
    born: int
    cohort: Cohort
    reuses: int = 0
    counted: bool = True

    @property
    def speculative(self) -> bool:
        return self.kind.speculative and not self.reuses


def cohort_of(kind: Kind, lineage: Lineage, reuses: int = 0) -> Cohort:
    return (
        int(kind),
        bisect_right(REUSE_STEPS, reuses),
        bisect_right(TURN_STEPS, lineage.turn),
        bisect_right(SIZE_STEPS, lineage.new_tokens),
    )


class ReuseModel:
    def __init__(self) -> None:
        self.now = 0
        self._edges = np.array(AGES)
        self._waiting = np.zeros((HORIZON, *SHAPE), np.int16)  # marks not reused yet, by birth
        self._counts = np.zeros((2, len(AGES) - 1, *SHAPE), np.float32)
        self._reused, self._outlived = self._counts
        self._borrowed = np.zeros_like(self._counts)  # from other replicas
        self._lent = Evidence(np.zeros_like(self._counts), 0)
        self._requests = 0
        self._lag = 0.0  # ticks behind the replicas' mean
        self._rates: dict[Cohort, list[float]] = {}
        self._hazards: dict[tuple[int, int], NDArray[np.float64]] = {}

    def tick(self) -> None:
        self._requests += 1
        if self._lag <= -1:
            self._lag += 1
        else:
            self._advance()

    def exchange(self, pooled: Evidence | None) -> Evidence:
        """`pooled` is made of what all replicas returned last time.

        Their clocks keep pace too, or one whose entries look valuable would get no requests, and never age.
        """
        if pooled is not None:
            self._borrowed = np.maximum(pooled.counts - self._lent.counts, 0)
            self._lag += pooled.requests - self._lent.requests
            while self._lag >= 1:
                self._lag -= 1
                self._advance()
        self._lent, self._requests = Evidence(self._counts.copy(), self._requests), 0
        return self._lent

    def _advance(self) -> None:
        self.now += 1
        self._outlived += self._waiting[(self.now - self._edges[1:]) % HORIZON]
        self._waiting[self.now % HORIZON] = 0
        if self.now % REFRESH_REQUESTS == 0:
            self._counts *= 0.5 ** (REFRESH_REQUESTS / HALF_LIFE_REQUESTS)
            self._rates.clear()
            self._hazards.clear()

    def new_mark(self, kind: Kind, lineage: Lineage) -> Mark:
        mark = Mark(kind, lineage, self.now, cohort_of(kind, lineage))
        self._waiting[self.now % HORIZON][mark.cohort] += 1
        return mark

    def retire(self, mark: Mark) -> None:
        """Stop watching a mark. That is no evidence either way."""
        if mark.counted and self.now - mark.born < HORIZON:
            self._waiting[mark.born % HORIZON][mark.cohort] -= 1
        mark.counted = False

    def record_reuse(self, mark: Mark) -> None:
        if not mark.counted:
            return
        age = self.now - mark.born
        if age < HORIZON:
            self._reused[bisect_right(AGES, age) - 1][mark.cohort] += 1
        self.retire(mark)
        mark.reuses += 1
        mark.born, mark.counted = self.now, True
        mark.cohort = cohort_of(mark.kind, mark.lineage, mark.reuses)
        self._waiting[self.now % HORIZON][mark.cohort] += 1

    def rate(self, cohort: Cohort, age: int) -> float:
        """Reuses expected for each request that the entry is held, if it is held for the best span."""
        rates = self._rates.get(cohort) or self._rates.setdefault(cohort, self._estimate(cohort))
        if age >= HORIZON:
            return rates[-1] * HORIZON / age
        return rates[bisect_right(AGES, age) - 1]

    def _estimate(self, cohort: Cohort) -> list[float]:
        base = self._base_hazard(cohort[0], cohort[1])
        reused, outlived = self._counts[:, :, *cohort] + self._borrowed[:, :, *cohort]
        prior = PRIOR_TURN_FACTOR[cohort[2]] if cohort[1] == 0 else 1.0
        factor = (reused.sum() + PRIOR_REUSES * prior) / ((reused + outlived) @ base + PRIOR_REUSES)
        hazard = np.minimum(1 - (1 - base) ** factor, 0.95)
        # rate[a] = max over b >= a of (reuses in buckets a..b) / (time held in buckets a..b)
        alive = np.concatenate([[1.0], np.cumprod(1 - hazard)[:-1]])
        gains = np.triu(np.broadcast_to(alive * hazard, (len(base), len(base)))).cumsum(axis=1)
        held = alive * (1 - hazard / 2) * np.diff(self._edges)
        costs = np.triu(np.broadcast_to(held, gains.shape)).cumsum(axis=1)
        rates: list[float] = (gains / np.maximum(costs, 1e-300)).max(axis=1).tolist()
        return rates

    def _base_hazard(self, kind: int, reuse_step: int) -> NDArray[np.float64]:
        if (kind, reuse_step) not in self._hazards:
            chance = PRIOR_CHANCE_IF_POPULAR if reuse_step > 1 else PRIOR_CHANCE[Kind(kind)]
            if reuse_step == 1:
                chance = max(chance, PRIOR_CHANCE[Kind.PROMPT])
            unused = 1 - chance * self._edges / (self._edges + PRIOR_MEDIAN_AGE)
            prior = 1 - unused[1:] / unused[:-1]
            seen = self._counts[:, :, kind, reuse_step] + self._borrowed[:, :, kind, reuse_step]
            reused, outlived = seen.sum(axis=(2, 3))
            self._hazards[kind, reuse_step] = (reused + PRIOR_MARKS * prior) / (
                reused + outlived + PRIOR_MARKS
            )
        return self._hazards[kind, reuse_step]
