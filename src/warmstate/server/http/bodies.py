"""This module receives request bodies. Each has a deadline, and all share one memory limit."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from starlette.requests import Request

from warmstate.errors import OverloadedError, SlowBodyError, TooLargeError
from warmstate.server.http.guards import MAX_BODY_BYTES

SILENCE_SECONDS = 15.0
BODY_SECONDS = 120.0
MAX_HELD_BYTES = 128 << 20
SMALL_BODY_BYTES = 64 << 10  # A body this small is never dropped, since any connection may buffer as much.


@dataclass(eq=False)
class _Arrival:
    wait: asyncio.Timeout
    data: bytearray = field(default_factory=bytearray)
    is_dropped: bool = False


class Bodies:
    def __init__(self) -> None:
        self._held_bytes = 0
        self._arriving: dict[_Arrival, None] = {}  # The oldest comes first.

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """Yields the body, which counts against the limit until the block ends, and is then emptied."""
        _check_size(int(request.headers.get("content-length", 0)))
        arrival = _Arrival(asyncio.timeout(SILENCE_SECONDS))
        try:
            await self._receive(request, arrival)
            yield arrival.data
        finally:
            self._release(arrival)

    async def _receive(self, request: Request, arrival: _Arrival) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + BODY_SECONDS
        self._arriving[arrival] = None
        try:
            async with arrival.wait:
                async for piece in request.stream():
                    if arrival.is_dropped:
                        break
                    _check_size(len(arrival.data) + len(piece))
                    arrival.data += piece
                    self._held_bytes += len(piece)
                    arrival.wait.reschedule(min(deadline, loop.time() + SILENCE_SECONDS))
                    self._make_room()
        except TimeoutError:
            if not arrival.is_dropped:
                limits = f"within {BODY_SECONDS:g} s, with no pause of {SILENCE_SECONDS:g} s"
                raise SlowBodyError(f"the request body must come {limits}") from None
        finally:
            del self._arriving[arrival]
        if arrival.is_dropped:
            limit = f"{MAX_HELD_BYTES >> 20} MiB"
            raise OverloadedError(f"request bodies fill the limit of {limit}: try again shortly")

    def _make_room(self) -> None:
        """Drops the bodies that have been arriving for longest, so stalled ones cannot lock others out."""
        for arrival in self._arriving:
            if self._held_bytes <= MAX_HELD_BYTES:
                return
            if len(arrival.data) > SMALL_BODY_BYTES:
                arrival.is_dropped = True
                self._release(arrival)
                if not arrival.wait.expired():
                    arrival.wait.reschedule(0)

    def _release(self, arrival: _Arrival) -> None:
        self._held_bytes -= len(arrival.data)
        arrival.data.clear()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"the request body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
