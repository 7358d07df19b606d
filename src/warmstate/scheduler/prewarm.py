"""Idle-time work: finished replies, rendered as the next turn will render them."""

from collections import deque

import numpy as np

from warmstate.scheduler.request import Request

MAX_QUEUED = 16
MIN_TOKENS = 6  # fewer are not worth a checkpoint
IDLE_SECONDS = 0.05  # a client that answers at once gains nothing from a step that is already under way
STEP_TOKENS = 32  # the longest that a real request can be kept waiting


class PrewarmQueue:
    def __init__(self) -> None:
        self._jobs: deque[tuple[Request, int]] = deque(maxlen=MAX_QUEUED)

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, request: Request, conversation_length: int) -> None:
        """A later prompt that starts with the first `conversation_length` tokens makes the job moot."""
        self._jobs.append((request, conversation_length))

    def newest(self) -> Request:
        return self._jobs[-1][0]

    def discard(self, request: Request) -> None:
        self._jobs = deque((job for job in self._jobs if job[0] is not request), MAX_QUEUED)

    def discard_overtaken_by(self, arrival: Request) -> None:
        for job, length in list(self._jobs):
            if job.salt == arrival.salt and np.array_equal(
                job.tokens.ids[:length], arrival.tokens.ids[:length]
            ):
                self.discard(job)

    def clear(self, salt_prefix: str) -> None:
        self._jobs = deque((job for job in self._jobs if not job[0].salt.startswith(salt_prefix)), MAX_QUEUED)
