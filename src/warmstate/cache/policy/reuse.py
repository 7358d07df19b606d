"""Learns online how soon each sort of position is wanted again.

Every proposed position carries a mark, whether or not its checkpoint was saved and after it was evicted,
so what is learned does not depend on what was kept. A prompt *reuses* the deepest mark on its token
match. Ages count requests. The estimate is a life table for each kind and reuse count, scaled for the
conversation's turn and the request's size.

Where requests have signs, the ends of a conversation's latest request are valued by `returns.py`. Once the
conversation has gone on they are no more than the starts of messages, and here they count as such throughout.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.policy.follow_ups import END_KINDS, Returns, Visit
from warmstate.cache.policy.hazard_table import AGES, EDGES, HORIZON, Floats, Outlook, bucket_of, prior_hazard
from warmstate.cache.policy.placement import Kind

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
    Kind.INTERRUPTION: 0.05,
}
PRIOR_CHANCE_IF_POPULAR = 0.8
PRIOR_MEDIAN_AGE = 64
PRIOR_TURN_FACTOR = (0.5, 2.0, 2.0, 2.0)
PRIOR_MARKS = 24.0
PRIOR_REUSES = 4.0

Cohort = tuple[int, int, int, int]
Measure = Callable[[Outlook, int], float]  # at an age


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
    visit: Visit | None = None  # if it had signs

    @property
    def size(self) -> int:
        return bisect_right(SIZE_STEPS, self.new_tokens)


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
    # A later turn mostly parts from its own last reply, which is no sign that others will.
    if lineage.visit and (kind in END_KINDS or (kind == Kind.BRANCH and lineage.turn)):
        kind = Kind.RECENT_MESSAGE
    return int(kind), bisect_right(REUSE_STEPS, reuses), bisect_right(TURN_STEPS, lineage.turn), lineage.size


def awaiting(kind: Kind, lineage: Lineage, position: int) -> Visit | None:
    """The open visit, if any, whose return may go on from a mark at this position."""
    if lineage.visit is None or kind not in END_KINDS:
        return None
    latest = lineage.visit.latest()
    # Through a tool loop, the place where a user's next message will go on stays the same.
    return latest if latest is lineage.visit or position in (latest.next_turn, latest.last) else None


class ReuseModel:
    def __init__(self) -> None:
        self.now = 0
        self.returns = Returns()
        self._waiting = np.zeros((HORIZON, *SHAPE), np.int16)  # marks not reused yet, by birth
        self._counts = np.zeros((2, len(AGES) - 1, *SHAPE), np.float32)
        self._reused, self._outlived = self._counts
        self._borrowed = np.zeros_like(self._counts)  # from other replicas
        self._lent = Evidence(np.zeros_like(self._counts), 0)
        self._requests = 0
        self._lag = 0.0  # ticks behind the replicas' mean
        self._outlooks: dict[Cohort, Outlook] = {}
        self._hazards: dict[tuple[int, int], Floats] = {}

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
        self._outlived += self._waiting[(self.now - EDGES[1:]) % HORIZON]
        self._waiting[self.now % HORIZON] = 0
        if self.now % REFRESH_REQUESTS == 0:
            self._counts *= 0.5 ** (REFRESH_REQUESTS / HALF_LIFE_REQUESTS)
            self._outlooks.clear()
            self._hazards.clear()

    def new_mark(self, kind: Kind, lineage: Lineage) -> Mark:
        mark = self.unwatched_mark(kind, lineage)
        self._waiting[self.now % HORIZON][mark.cohort] += 1
        if lineage.visit and kind in END_KINDS:
            lineage.visit.kinds.add(kind)
        return mark

    def retire(self, mark: Mark) -> None:
        """Stop watching a mark. That is no evidence either way."""
        if mark.counted and self.now - mark.born < HORIZON:
            self._waiting[mark.born % HORIZON][mark.cohort] -= 1
        mark.counted = False

    def record_reuse(self, mark: Mark, is_return: bool = False) -> None:
        if not mark.counted:
            return
        age = self.now - mark.born
        if age < HORIZON and not (is_return and mark.kind in END_KINDS):
            self._reused[bucket_of(age)][mark.cohort] += 1
        self.retire(mark)
        mark.reuses += 1
        mark.born, mark.counted = self.now, True
        mark.cohort = cohort_of(mark.kind, mark.lineage, mark.reuses)
        self._waiting[self.now % HORIZON][mark.cohort] += 1

    def rate(self, cohort: Cohort, age: int) -> float:
        """Reuses expected for each request that the entry is held, if it is held for the best span."""
        return self._outlook(cohort).rate(age)

    def expect(
        self, mark: Mark, position: int, measure: Measure = Outlook.rate, is_leaf: bool = False
    ) -> float:
        """Of the mark at this position, or its conversation's return if that promises more."""
        own = measure(self._outlook(mark.cohort), self.now - mark.born)
        if visit := awaiting(mark.kind, mark.lineage, position):
            of_return = measure(*self.returns.outlook(visit, self.now))
            serves_all = is_leaf and mark.kind == Kind.TURN  # the later ends lay below it, and are gone
            return max(own, of_return * (1.0 if serves_all else self.returns.share(visit, mark.kind)))
        return own

    def unwatched_mark(self, kind: Kind, lineage: Lineage) -> Mark:
        """To value an entry that does not exist yet."""
        return Mark(kind, lineage, self.now, cohort_of(kind, lineage))

    def _outlook(self, cohort: Cohort) -> Outlook:
        if cohort not in self._outlooks:
            base = self._base_hazard(cohort[0], cohort[1])
            reused, outlived = self._counts[:, :, *cohort] + self._borrowed[:, :, *cohort]
            prior = PRIOR_TURN_FACTOR[cohort[2]] if cohort[1] == 0 else 1.0
            factor = (reused.sum() + PRIOR_REUSES * prior) / ((reused + outlived) @ base + PRIOR_REUSES)
            self._outlooks[cohort] = Outlook(1 - (1 - base) ** factor)
        return self._outlooks[cohort]

    def _base_hazard(self, kind: int, reuse_step: int) -> Floats:
        if (kind, reuse_step) not in self._hazards:
            chance = PRIOR_CHANCE_IF_POPULAR if reuse_step > 1 else PRIOR_CHANCE[Kind(kind)]
            if reuse_step == 1:
                chance = max(chance, PRIOR_CHANCE[Kind.PROMPT])
            prior = prior_hazard(chance, PRIOR_MEDIAN_AGE)
            seen = self._counts[:, :, kind, reuse_step] + self._borrowed[:, :, kind, reuse_step]
            reused, outlived = seen.sum(axis=(2, 3))
            self._hazards[kind, reuse_step] = (reused + PRIOR_MARKS * prior) / (
                reused + outlived + PRIOR_MARKS
            )
        return self._hazards[kind, reuse_step]
