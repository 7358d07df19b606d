"""A prewarm computes, in idle time, a finished reply as the next turn's prompt will contain it."""

from collections.abc import Iterator

import numpy as np

from warmstate.cache import Kind, PrefixCache
from warmstate.core.request import Request

MAX_QUEUED = 16
MIN_TOKENS = 6  # Fewer tokens are not worth a checkpoint.
IDLE_SECONDS = 0.05  # A client that answers at once gains nothing from a step that is already under way.
STEP_TOKENS = 32  # A real request waits for at most so many tokens of a prewarm.


def is_worth_running(request: Request, cache: PrefixCache) -> bool:
    """A prewarm does not redo work that was evicted unused, unless it is now likelier to be used."""
    # A prompt's last token is never restored, so one more stands for the rest of the next turn.
    match = cache.peek(np.append(request.tokens.ids, 0), request.salt)
    if len(request.tokens) - match.restored < MIN_TOKENS + cache.spec.page_size - 1:
        return False
    if match.forgotten and request.prewarm_kind == Kind.INTERRUPTION:
        return False
    nodes = cache.tree.nodes_along(request.tokens.ids, request.salt)
    return all(node.prewarmed or not node.prewarm or request.prewarm_kind < node.prewarm for node in nodes)


class PrewarmQueue:
    def __init__(self) -> None:
        self._conversation_lengths: dict[Request, int] = {}  # The oldest comes first.

    def __len__(self) -> int:
        return len(self._conversation_lengths)

    def __iter__(self) -> Iterator[Request]:
        return iter(list(self._conversation_lengths))

    def add(self, request: Request, conversation_length: int) -> None:
        """Queues a prewarm, until a prompt comes that starts with its first `conversation_length` tokens."""
        self._conversation_lengths[request] = conversation_length
        if len(self) > MAX_QUEUED:
            self.discard(max(self, key=lambda request: request.prewarm_kind))

    def most_wanted(self) -> Request:
        """Returns the newest prewarm, but takes every conversation's likeliest turn before any other."""
        return min(reversed(self._conversation_lengths), key=lambda request: request.prewarm_kind)

    def discard(self, request: Request) -> None:
        self._conversation_lengths.pop(request, None)

    def discard_overtaken_by(self, arrival: Request) -> None:
        for request in self:
            length = self._conversation_lengths[request]
            same_tokens = np.array_equal(request.tokens.ids[:length], arrival.tokens.ids[:length])
            if same_tokens and request.salt == arrival.salt:
                self.discard(request)

    def clear(self, salt_prefix: str) -> None:
        for request in self:
            if request.salt.startswith(salt_prefix):
                self.discard(request)
