"""Drafts replies that are already known, with mistakes on purpose, to show that drafts change nothing."""

import random
from collections.abc import Callable, Sequence

from warmstate.cache.tokens import TokenList
from warmstate.core.plan import MAX_DRAFTS, MAX_STEP_DRAFTS
from warmstate.core.speculative.drafter import Draftee, Drafter, Proposal

Future = Callable[[TokenList], Sequence[int]]  # This returns the tokens that will follow the given ones.
COUNTS = (1, 2, 5, 13, MAX_DRAFTS)


class Oracle(Drafter):
    def __init__(self, future: Future, error_rate: float, seed: float = 0) -> None:
        super().__init__()
        self._future = future
        self._error_rate = error_rate
        self._random = random.Random(seed)

    def propose(self, draftees: Sequence[Draftee]) -> list[Proposal]:
        proposals = []
        for draftee in draftees:
            count = min(draftee.room, MAX_STEP_DRAFTS // len(draftees), self._random.choice(COUNTS))
            proposals.append(Proposal(tuple(map(self._perhaps_wrong, self._future(draftee.tokens)[:count]))))
        return proposals

    def _perhaps_wrong(self, token: int) -> int:
        return abs(token - 1) if self._random.random() < self._error_rate else token


def future_among(texts: Sequence[list[int]]) -> Future:
    def future(tokens: TokenList) -> Sequence[int]:
        so_far = tokens.ids.tolist()
        return next((text[len(so_far) :] for text in texts if text[: len(so_far)] == so_far), [])

    return future
