"""Prompt lookup guesses that a text goes on as it did where its latest tokens came up before."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.tokens import Ids

MATCHES = 16  # So many matches have a vote.
LONGEST_MATCH = 32
# A text that is one long repetition matches everywhere, so long matches are sought among the latest only.
SEARCHED_IN_FULL = 3
LATEST = 1024
RECENT_TOKENS = 50  # A vote fades with the root of its distance, once that is beyond this.
LENGTH_STEPS = (2, 3, 4, 5, 7, 12, 24)
SHARE_STEPS = (0.5, 0.75, 0.95)
MANY_VOTERS = 3


class Evidence(NamedTuple):
    """Evidence says coarsely what speaks for a guess. Guesses with the same are right equally often."""

    length: int  # This grades the longest match.
    share: int  # This grades the guess's share of the votes.
    voters: int

    @property
    def prior(self) -> float:
        """Returns the chance that such a guess is right, before any has been measured."""
        return (self.length + 1) / (self.length + 3.5) * (self.share + 2) / (len(SHARE_STEPS) + 2)


class _Match(NamedTuple):
    follower: int  # This is the position after the match.
    length: int
    recency: float


def continuation(tokens: Ids) -> Iterator[tuple[int, Evidence]]:
    """Yields guesses at the next tokens, perhaps without end. Each assumes those before it."""
    matches = _longest_matches(tokens)
    guesses: list[int] = []

    def follower(match: _Match) -> int:
        beyond = match.follower - len(tokens)
        return int(tokens[match.follower]) if beyond < 0 else guesses[beyond]

    while matches:
        votes: dict[int, float] = defaultdict(float)
        followers = list(map(follower, matches))
        for token, match in zip(followers, matches, strict=True):
            votes[token] += match.recency * match.length**3
        guess = max(votes, key=votes.__getitem__)
        matches = [match for token, match in zip(followers, matches, strict=True) if token == guess]
        evidence = Evidence(
            length=bisect_right(LENGTH_STEPS, matches[0].length),
            share=bisect_right(SHARE_STEPS, votes[guess] / sum(votes.values())),
            voters=min(len(matches), MANY_VOTERS),
        )
        yield guess, evidence
        guesses.append(guess)
        matches = [_Match(match.follower + 1, match.length + 1, match.recency) for match in matches]


def _longest_matches(tokens: Ids) -> list[_Match]:
    """Returns the longest matches first, and then the latest. One pass is too quick to need an index."""
    by_length: list[NDArray[np.intp]] = []
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    while len(ends) and len(by_length) < LONGEST_MATCH:
        by_length.append(ends)
        length = len(by_length)
        if length >= SEARCHED_IN_FULL:
            ends = ends[-LATEST:]
        ends = ends[ends.searchsorted(length) :]
        ends = ends[tokens[ends - length] == tokens[-1 - length]]
    lengths: dict[int, int] = {}
    while by_length and len(lengths) < MATCHES:
        length = len(by_length)
        for end in by_length.pop()[: -MATCHES - 1 : -1].tolist():
            lengths.setdefault(end, length)
    return [
        _Match(end + 1, length, recency=(len(tokens) - end + RECENT_TOKENS) ** -0.5)
        for end, length in list(lengths.items())[:MATCHES]
    ]
