"""Idle-time work: finished replies, rendered as the next turn will render them."""

from collections.abc import Iterator

import numpy as np

from warmstate.core.request import Request

MAX_QUEUED = 16
MIN_TOKENS = 6  # fewer are not worth a checkpoint
IDLE_SECONDS = 0.05  # a client that answers at once gains nothing from a step that is already under way
STEP_TOKENS = 32  # the longest that a real request can be kept waiting


class PrewarmQueue:
    def __init__(self) -> None:
        self._conversation_lengths: dict[Request, int] = {}  # oldest first

    def __len__(self) -> int:
        return len(self._conversation_lengths)

    def __iter__(self) -> Iterator[Request]:
        return iter(list(self._conversation_lengths))

    def add(self, request: Request, conversation_length: int) -> None:
        """A later prompt that starts with the first `conversation_length` tokens makes it moot."""
        self._conversation_lengths[request] = conversation_length
        if len(self) > MAX_QUEUED:
            self.discard(max(self, key=lambda request: request.prewarm_kind))

    def most_wanted(self) -> Request:
        """The newest, but every conversation's likeliest turn before any second likeliest."""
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
