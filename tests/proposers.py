"""Drafters that know what a reply will be, and are always right, always wrong, or either."""

import random

from warmstate.drafts.drafter import Drafter, Proposal
from warmstate.plan import MAX_STEP_DRAFTS

ERROR_RATES = {"right": 0.0, "wrong": 1.0, "random": 0.2}


class Oracle(Drafter):
    def __init__(self, kind, future, vocabulary, seed=0):
        """future(tokens) gives the tokens that follow a TokenList."""
        super().__init__()
        self._error_rate, self._future, self._vocabulary = ERROR_RATES[kind], future, vocabulary
        self._random = random.Random(seed)

    def propose(self, draftees):
        proposals = []
        for each in draftees:
            count = min(each.room, MAX_STEP_DRAFTS // len(draftees), self._random.choice([1, 2, 5, 13, 31]))
            tokens = [
                (token + (self._random.random() < self._error_rate)) % self._vocabulary
                for token in self._future(each.tokens)[:count]
            ]
            proposals.append(Proposal(tuple(tokens)))
        return proposals
