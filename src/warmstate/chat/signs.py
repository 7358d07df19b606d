"""Reads from a request the signs by which the cache learns whether it will come back."""

from collections.abc import Mapping
from typing import Any

from warmstate.cache import Signs
from warmstate.chat.messages import Conversation

# The most particular first. Each may stand at the top level or in `metadata`.
KEY_FIELDS = ("prompt_cache_key", "session_id", "conversation_id", "user_id", "safety_identifier", "user")
MAX_KEY_CHARS = 1024


def read_cache_key(body: Mapping[str, Any]) -> str | None:
    """It never changes an answer, so one of the wrong type is passed over."""
    holders = [each for each in (body, body.get("metadata")) if isinstance(each, Mapping)]
    given = (holder.get(name) for name in KEY_FIELDS for holder in holders)
    return next((key for key in given if key and isinstance(key, str)), None)


def signs_of(given: object, key: str | None) -> Signs:
    """`given` is a conversation or a raw prompt."""
    key = (key or "")[:MAX_KEY_CHARS]
    if not isinstance(given, Conversation):
        return Signs(key=key)
    return Signs(bool(given.tools), given.messages[0].role == "system", key)
