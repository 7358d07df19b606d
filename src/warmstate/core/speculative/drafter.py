"""Chooses the draft tokens that promise the most tokens a second in each step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from operator import mul
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from warmstate.cache.tokens import TokenList, as_ids
from warmstate.core.plan import MAX_STEP_DRAFTS, Mask
from warmstate.core.speculative.acceptance import Acceptance, Rate
from warmstate.core.speculative.lookup import continuation
from warmstate.core.speculative.timing import Timing

LEAST_CHANCE = 0.05  # No step is so cheap that a less likely draft would pay.
# Drafts must promise a gain that grows with the load, since those of one sequence slow all the others.
MARGIN_PER_SEQUENCE = 0.02
MAX_MARGIN = 0.2
FORCED_PRIOR = 0.9  # A grammar forces text, but not always its tokens.
HEAD_PRIOR = 0.7
MAX_HEAD_DRAFTS = 6
HEAD_RETRY_STEPS = 64  # An MTP head that has been no use is tried once in so many steps.


class Draftee(NamedTuple):
    """This is a sequence whose last token is about to run."""

    tokens: TokenList
    room: int  # The sequence can take so many draft tokens.
    forced: Sequence[int] = ()  # Its grammar says that these must come next.
    allowed: Mask | None = None


class Proposal(NamedTuple):
    tokens: tuple[int, ...] = ()
    from_head: int = 0  # The MTP head is to propose so many tokens instead.


@dataclass
class _Guesses:
    """The guesses form a chain, in which each assumes those before it."""

    start: int
    tokens: list[int] = field(default_factory=list)
    rates: list[Rate] = field(default_factory=list)

    def chances(self) -> list[float]:
        return list(accumulate((rate.chance for rate in self.rates), mul))

    def judge(self, tokens: TokenList) -> None:
        """Records which guesses the later tokens have proved right, whether they were drafted or not."""
        for guess, rate, token in zip(self.tokens, self.rates, tokens.ids[self.start :], strict=False):
            rate.record(was_right=bool(guess == token))
            if guess != token:
                return


class Drafter:
    def __init__(self, has_head: bool = False) -> None:
        self.timing = Timing()
        self._has_head = has_head
        self._acceptance = Acceptance()
        self._head_rates = [Rate(HEAD_PRIOR) for _ in range(MAX_HEAD_DRAFTS)]
        self._steps_without_head = 0
        self._steps_to_rest = 0
        self._unjudged: WeakKeyDictionary[TokenList, list[_Guesses]] = WeakKeyDictionary()

    def propose(self, draftees: Sequence[Draftee]) -> list[Proposal]:
        """Returns a proposal for each sequence, for a step that holds these sequences and no others."""
        self.timing.begin_step([id(each.tokens) for each in draftees])
        if self._steps_to_rest and len(draftees) > 1:
            self._steps_to_rest -= 1
            return [Proposal()] * len(draftees)
        proposals = self._best_proposals(draftees)
        if all(each == Proposal() for each in proposals):
            # Drafts seldom pay under load, and guessing for many sequences takes time too.
            self._steps_to_rest = len(draftees) - 1
        return proposals

    def note_head_drafts(self, tokens: TokenList, drafts: Sequence[int]) -> None:
        """Records the MTP head's drafts, before the token that the first one guesses is added."""
        self._steps_without_head = 0
        self._unjudged.setdefault(tokens, []).append(_Guesses(len(tokens), list(drafts), self._head_rates))

    def _best_proposals(self, draftees: Sequence[Draftee]) -> list[Proposal]:
        chains = [self._guess(each) for each in draftees]
        chances = [chain.chances() for chain in chains]
        gain, counts = self._best_counts(chances, uses_head=[False] * len(chains))
        proposals = [Proposal(tuple(chain.tokens[:n])) for chain, n in zip(chains, counts, strict=True)]
        if not self._has_head:
            return proposals

        head = self._head_chances()
        uses_head = [not each or each[0] < head[0] for each in chances]
        for number, draftee in enumerate(draftees):
            if uses_head[number]:
                chances[number] = head[: draftee.room]
        head_gain, counts = self._best_counts(chances, uses_head)
        if head_gain <= gain:
            return proposals
        return [
            Proposal(from_head=count) if from_head else Proposal(tuple(chain.tokens[:count]))
            for chain, count, from_head in zip(chains, counts, uses_head, strict=True)
        ]

    def _guess(self, draftee: Draftee) -> _Guesses:
        """Guesses the text that the grammar forces, and after that what prompt lookup finds."""
        for earlier in self._unjudged.get(draftee.tokens, ()):
            earlier.judge(draftee.tokens)
        chain = _Guesses(len(draftee.tokens), list(draftee.forced[: draftee.room]))
        self._unjudged[draftee.tokens] = [chain]
        text = draftee.tokens.ids
        if chain.tokens:
            chain.rates = [self._acceptance.rate("forced", FORCED_PRIOR)] * len(chain.tokens)
            text = np.concatenate([text, as_ids(chain.tokens)])
        chance = 1.0
        for token, evidence in islice(continuation(text), draftee.room - len(chain.tokens)):
            if token < 0:  # An image followed there, which no model can write.
                break
            if chance < LEAST_CHANCE or not (chain.tokens or _allows(draftee.allowed, token)):
                break
            chain.tokens.append(token)
            chain.rates.append(self._acceptance.rate(evidence, evidence.prior))
            chance *= chain.rates[-1].chance
        return chain

    def _head_chances(self) -> list[float]:
        self._steps_without_head += 1
        if self._steps_without_head >= HEAD_RETRY_STEPS:
            return [1.0]  # The head then runs, unless not even a perfect one would pay.
        return _Guesses(0, rates=self._head_rates).chances()

    def _best_counts(self, chances: list[list[float]], uses_head: list[bool]) -> tuple[float, list[int]]:
        """Takes the likeliest drafts of all sequences first. Returns the speed-up, and each one's count."""
        ranked = sorted(
            (-chance, depth, number)
            for number, chain in enumerate(chances)
            for depth, chance in enumerate(chain, 1)
        )
        costs = self.timing.costs.relative
        best = (1 + min(MAX_MARGIN, MARGIN_PER_SEQUENCE * len(chances)), [0] * len(chances))
        counts = [0] * len(chances)
        tokens = float(len(chances))
        head_passes = 0
        for drafts, (negative_chance, depth, number) in enumerate(ranked[:MAX_STEP_DRAFTS], 1):
            tokens -= negative_chance
            counts[number] = depth
            if uses_head[number]:
                head_passes = max(head_passes, depth)
            gain = tokens / len(chances) / (costs[drafts] + head_passes * self.timing.head_pass_cost)
            if gain > best[0]:
                best = (gain, counts.copy())
        return best


def _allows(mask: Mask | None, token: int) -> bool:
    return mask is None or bool(mask[token // 32] >> token % 32 & 1)
