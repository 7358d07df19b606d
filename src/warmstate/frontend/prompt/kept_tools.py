"""With --keep-tools, a request that continues a conversation without its tools is rendered with them.

An agent may leave its tools out when it asks for a summary of its history. Templates list the tools first, so
such a prompt would otherwise share nothing with the conversation that it summarises.
"""

import pickle
from dataclasses import replace
from itertools import accumulate

from warmstate.frontend.messages import Conversation, Json, Message
from warmstate.frontend.salted_cache import SaltedCache

REMEMBERED_BYTES = 16 << 20  # The requests may take this much, and so may their tools.


class KeptTools:
    def __init__(self) -> None:
        # A request's key is the hash of its messages, and whether it had tools. Its value is the tools' hash.
        self._requests: SaltedCache[int] = SaltedCache(REMEMBERED_BYTES)
        self._tools: SaltedCache[bytes] = SaltedCache(REMEMBERED_BYTES)

    def observe(self, chat: Conversation, salt: str) -> None:
        """Remembers a request, unless it has only system messages, which unrelated conversations share."""
        if any(message.role != "system" for message in chat.messages):
            pickled = pickle.dumps(chat.tools)
            self._tools.put(salt, hash(pickled), pickled, len(pickled))
            self._requests.put(salt, (_prefix_hashes(chat.messages)[-1], bool(chat.tools)), hash(pickled), 0)

    def restore(self, chat: Conversation, salt: str | None) -> Conversation:
        """Returns the conversation with the tools of the request that it continues, and forbids calls."""
        if (chat.tools and not chat.lists_no_tools) or chat.tool_choice == "required":
            return chat
        tools = self._continued_tools(chat.messages, salt)
        return replace(chat, tools=tools, tool_choice="none") if tools else chat

    def forget(self, salt_prefix: str) -> None:
        self._requests.forget(salt_prefix)
        self._tools.forget(salt_prefix)

    def _continued_tools(self, messages: list[Message], salt: str | None) -> list[Json]:
        """Returns the tools of the longest known request to which these messages add something."""
        hashes = _prefix_hashes(messages)
        for length in reversed(range(1, len(messages))):
            listed, unlisted = (self._requests.get(salt, (hashes[length], has)) for has in (True, False))
            # The same messages may have come both with tools and without. A call then tells which goes on.
            if listed is not None and (unlisted is None or messages[length].calls):
                pickled = self._tools.get(salt, listed)
                return pickle.loads(pickled) if pickled else []
            if unlisted is not None:
                break
        return []


def _prefix_hashes(messages: list[Message]) -> list[int]:
    """Returns a hash of the first n messages for each n. It leaves out reasoning, which clients may drop."""

    def chained(before: int, message: Message) -> int:
        return hash((before, message.role, message.content, *(call.name for call in message.calls)))

    return list(accumulate(messages, chained, initial=0))
