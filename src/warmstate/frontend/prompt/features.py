"""This module reads the request features from which the cache predicts whether a follow-up will come."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from warmstate.cache import PromptLayout, Signs
from warmstate.cache.tokens import Ids
from warmstate.frontend.messages import Conversation
from warmstate.frontend.salted_cache import SaltedCache

# The most specific field comes first. Each may stand at the top level or in `metadata`.
KEY_FIELDS = ("prompt_cache_key", "session_id", "conversation_id", "user_id", "safety_identifier", "user")
MAX_KEY_CHARS = 1024
PHRASE_TOKENS = 12
SAMPLED_BITS = 5  # One phrase in 32 is sampled, by its hash, so a quotation samples the same ones.
MAX_TOKENS = 1 << 14  # Only this much of a prompt's end is searched for quotations.
REMEMBERED_BYTES = 16 << 20
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def read_cache_key(body: Mapping[str, Any]) -> str | None:
    """Returns the client's session key. A wrong type is ignored, since a key never changes an answer."""
    holders = [each for each in (body, body.get("metadata")) if isinstance(each, Mapping)]
    given = (holder.get(name) for name in KEY_FIELDS for holder in holders)
    return next((key for key in given if key and isinstance(key, str)), None)


class FeatureReader:
    def __init__(self) -> None:
        self._quotes = Quotes()

    def read(self, given: object, tokens: Ids, layout: PromptLayout, salt: str, key: str | None) -> Signs:
        """Returns the request features. `given` is the conversation or raw prompt that became `tokens`."""
        key = (key or "")[:MAX_KEY_CHARS]
        quotes = self._quotes.observe(tokens, layout.system_end or 0, salt)
        if not isinstance(given, Conversation):
            return Signs(key=key, quotes=quotes)
        # A tool loop moves too when the template drops its reasoning, and that is no quotation.
        has_calls = any(message.calls for message in given.messages)
        return Signs(bool(given.tools), given.messages[0].role == "system", key, quotes and not has_calls)

    def forget(self, salt_prefix: str) -> None:
        self._quotes.first_positions.forget(salt_prefix)


class Quotes:
    def __init__(self) -> None:
        self.first_positions: SaltedCache[int] = SaltedCache(REMEMBERED_BYTES)

    def observe(self, tokens: Ids, start: int, salt: str) -> bool:
        """Returns whether most of the text from `start` on stood at another position in a recent prompt."""
        phrases = _phrases(tokens, max(start, len(tokens) - MAX_TOKENS))
        moved = 0
        for phrase, position in phrases.items():
            if (first := self.first_positions.get(salt, phrase)) is None:
                self.first_positions.put(salt, phrase, position, 0)
            moved += first not in (None, position)
        return 2 * moved > len(phrases)


def _phrases(tokens: Ids, start: int) -> dict[int, int]:
    """Returns the position of each sampled phrase, by the phrase's hash."""
    ids = tokens[start:].astype(np.uint64)
    hashes = np.zeros(max(0, len(ids) - PHRASE_TOKENS + 1), np.uint64)
    for offset in range(PHRASE_TOKENS):
        hashes = (hashes + ids[offset : offset + len(hashes)]) * MULTIPLIER
    sampled = np.flatnonzero(hashes >> np.uint64(64 - SAMPLED_BITS) == 0)
    return dict(zip(hashes[sampled].tolist(), (start + sampled).tolist(), strict=True))
