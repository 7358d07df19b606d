"""Notices a prompt that quotes an earlier one, as a request for a chat's title does."""

import threading
from collections import OrderedDict

import numpy as np

from warmstate.cache.tokens import Ids

PHRASE_TOKENS = 12
SAMPLED_BITS = 5  # one phrase in 32, chosen by its content, so that a quote has the same ones
MAX_TOKENS = 1 << 14  # of a prompt's end
MAX_PHRASES = 1 << 14
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Quotes:
    def __init__(self) -> None:
        self._positions: OrderedDict[tuple[str, int], int] = OrderedDict()  # where each phrase first stood
        self._lock = threading.Lock()

    def observe(self, tokens: Ids, start: int, salt: str) -> bool:
        """Whether most of the text from `start` on stood at another place in a recent prompt."""
        phrases = _phrases(tokens, max(start, len(tokens) - MAX_TOKENS))
        moved = 0
        with self._lock:
            for phrase, position in phrases.items():
                moved += self._positions.setdefault((salt, phrase), position) != position
                self._positions.move_to_end((salt, phrase))
            while len(self._positions) > MAX_PHRASES:
                self._positions.popitem(last=False)
        return 2 * moved > len(phrases)


def _phrases(tokens: Ids, start: int) -> dict[int, int]:
    """The sampled phrases' hashes, with the position of each."""
    ids = tokens[start:].astype(np.uint64)
    hashes = np.zeros(max(0, len(ids) - PHRASE_TOKENS + 1), np.uint64)
    for offset in range(PHRASE_TOKENS):
        hashes = (hashes + ids[offset : offset + len(hashes)]) * MULTIPLIER
    sampled = np.flatnonzero(hashes >> np.uint64(64 - SAMPLED_BITS) == 0)
    return dict(zip(hashes[sampled].tolist(), (start + sampled).tolist(), strict=True))
