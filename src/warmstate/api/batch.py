"""Runs a list of replies: a few at a time, in an order that shares their prefixes."""

import asyncio
import contextlib
import queue
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from warmstate.api.results import Delta
from warmstate.cache.tokens import common_length
from warmstate.core.messages import Update
from warmstate.core.request import Request
from warmstate.core.scheduler.waiting import MIN_SHARED_TOKENS
from warmstate.core.service import Service, Submission
from warmstate.frontend.reply import Reply

Event = tuple[int, Update]  # The number is the reply's place in the list.


class Batch:
    """A batch is iterated over once, with or without async. Closing the iterator stops the work."""

    def __init__(self, service: Service, replies: list[Reply], running_limit: int, past_limit: bool) -> None:
        """The core runs `running_limit` requests at once. With `past_limit`, a full queue refuses none."""
        self._submit_requests = partial(service.submit, past_limit=past_limit)
        self._replies = replies
        self._window = 2 * running_limit  # When one reply ends, the next is already waiting.
        self._unsent = deque(_in_prefix_order([reply.request for reply in replies]))
        self._running: dict[int, Submission] = {}
        self._lock = threading.Lock()  # An async caller may be cancelled while another thread submits.

    def deltas(self) -> Generator[Delta, None, None]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        try:
            while self._unsent or self._running:
                if self._has_room:
                    self._submit(events.put)
                index, update = events.get()
                if not update.is_early:
                    yield self._read(index, update)
        finally:
            self._cancel()

    async def async_deltas(self) -> AsyncGenerator[Delta, None]:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Event] = asyncio.Queue()
        has_grammars = any(reply.request.output.has_grammar for reply in self._replies)

        def deliver(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # The event loop may have been closed.
                loop.call_soon_threadsafe(events.put_nowait, event)

        try:
            while self._unsent or self._running:
                if self._has_room and has_grammars:  # The call waits while they are compiled.
                    await asyncio.to_thread(self._submit, deliver)
                elif self._has_room:
                    self._submit(deliver)
                index, update = await events.get()
                if not update.is_early:
                    yield self._read(index, update)
        finally:
            self._cancel()

    @property
    def _has_room(self) -> bool:
        return bool(self._unsent) and len(self._running) < self._window

    def _submit(self, deliver: Callable[[Event], None]) -> None:
        def listen(index: int, update: Update) -> None:
            deliver((index, update))

        while True:
            with self._lock:
                if not self._has_room:
                    return
                index, request = self._unsent.popleft()
                self._running[index] = self._submit_requests([(request, partial(listen, index))])

    def _read(self, index: int, update: Update) -> Delta:
        if update.finish_reason:
            del self._running[index]
        return self._replies[index].read(update)

    def _cancel(self) -> None:
        self._window = 0
        with self._lock:
            for submission in self._running.values():
                submission.cancel()


def _in_prefix_order(requests: list[Request]) -> list[tuple[int, Request]]:
    """Sorts the requests by their tokens, and tells each where the others part from it.

    A state cannot be rewound, so whichever runs first must save it there. Each request comes with its place
    in the list.
    """
    order = sorted(range(len(requests)), key=lambda index: requests[index].prompt.tobytes())
    shared = [_shared_length(requests[one], requests[other]) for one, other in pairwise(order)]
    with_earlier = _partings(shared)
    with_later = _partings(shared[::-1])[::-1]
    return [
        (index, replace(requests[index], branches=_spaced({*earlier, *later})))
        for index, earlier, later in zip(order, with_earlier, with_later, strict=False)
    ]


def _shared_length(one: Request, other: Request) -> int:
    """Returns how much of a shared prefix can be restored. A last or scored token has to run again."""
    length = common_length(one.prompt, other.prompt)
    if one.scores_prompt or length in (len(one.prompt), len(other.prompt)):
        return length - 1
    return length


def _partings(shared: list[int]) -> list[list[int]]:
    """Lists, for each sorted prompt, where earlier ones part from it, given what neighbours share."""
    partings: list[list[int]] = [[]]
    for length in shared:
        partings.append([*(earlier for earlier in partings[-1] if earlier < length), length])
    return partings


def _spaced(positions: set[int]) -> tuple[int, ...]:
    """Drops the positions that save only a few tokens more than the one before."""
    kept = [0]
    for position in sorted(positions):
        if position - kept[-1] >= MIN_SHARED_TOKENS:
            kept.append(position)
    return tuple(kept[1:])
