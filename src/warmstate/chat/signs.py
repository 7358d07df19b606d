"""Reads from a request the signs by which the cache learns whether it will come back."""

from collections.abc import Mapping
from typing import Any

from warmstate.cache import PromptLayout, Signs
from warmstate.cache.tokens import Ids
from warmstate.chat.messages import Conversation
from warmstate.chat.quotes import Quotes

# The most particular first. Each may stand at the top level or in `metadata`.
KEY_FIELDS = ("prompt_cache_key", "session_id", "conversation_id", "user_id", "safety_identifier", "user")
MAX_KEY_CHARS = 1024


def read_cache_key(body: Mapping[str, Any]) -> str | None:
    """It never changes an answer, so one of the wrong type is passed over."""
    holders = [each for each in (body, body.get("metadata")) if isinstance(each, Mapping)]
    given = (holder.get(name) for name in KEY_FIELDS for holder in holders)
    return next((key for key in given if key and isinstance(key, str)), None)


class SignReader:
    def __init__(self) -> None:
        self._quotes = Quotes()

    def read(self, given: object, tokens: Ids, layout: PromptLayout, salt: str, key: str | None) -> Signs:
        """`given` is the conversation or the raw prompt that became `tokens`."""
        key = (key or "")[:MAX_KEY_CHARS]
        quotes = self._quotes.observe(tokens, layout.system_end or 0, salt)
        if not isinstance(given, Conversation):
            return Signs(key=key, quotes=quotes)
        # A later turn's own history may move too, where the template drops its thoughts.
        is_first_turn = all(message.role != "assistant" for message in given.messages)
        return Signs(bool(given.tools), given.messages[0].role == "system", key, quotes and is_first_turn)
