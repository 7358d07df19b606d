"""From a request's bytes to its replies, off the event loop. No cheap request waits for a costly one."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from warmstate.frontend.frontend import Frontend
from warmstate.frontend.grammar.process import GrammarProcess, TooSlowError
from warmstate.frontend.grammar.writer import Grammars, GrammarSource
from warmstate.frontend.messages import Json
from warmstate.frontend.reply import Reply
from warmstate.protocols.adapter import Adapter, Context, to_json
from warmstate.server.http.bodies import Bodies
from warmstate.server.http.guards import MAX_BODY_BYTES, parse_body
from warmstate.server.worker_threads import Lane

LANE_BYTES = (16 << 10, 512 << 10, MAX_BODY_BYTES)  # the largest body that each lane takes
QUICK_GRAMMAR_SECONDS = 0.25

T = TypeVar("T")
_Prompts = tuple[list[Reply], GrammarSource, Grammars | None]


class Preparation:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._bodies = Bodies()
        self._lanes = {size: Lane() for size in LANE_BYTES}
        self._image_lane = Lane()
        self._quick_grammars = _GrammarLane()
        self._slow_grammars = _GrammarLane()

    async def replies(
        self, request: Request, kind: type[Adapter], context: Context
    ) -> tuple[Adapter, list[Reply]]:
        async with self._bodies.read(request) as body:
            return await _while_connected(request, self._replies(body, kind, context))

    async def answer(self, request: Request, route: Callable[[Json], Json]) -> str:
        """For a route that needs no engine."""

        def work() -> str:
            return to_json(route(parse_body(body)), is_long=True)

        async with self._bodies.read(request) as body:
            return await _while_connected(request, self._in_lane(body, work))

    async def _replies(
        self, body: bytearray, kind: type[Adapter], context: Context
    ) -> tuple[Adapter, list[Reply]]:
        def read() -> tuple[Adapter, _Prompts | None]:
            adapter = kind(parse_body(body), context)
            is_slow = any(map(self._frontend.has_new_images, adapter.generations))
            return adapter, None if is_slow else prompts(adapter)

        def prompts(adapter: Adapter) -> _Prompts:
            free = []
            for generation in adapter.generations:
                free.append(self._frontend.without_grammars(generation))
                adapter.note_prompt(free[-1])
            source = self._frontend.grammar_source(free[0])  # several prompts share one format
            return free, source, source.write() if source.is_plain else None

        adapter, made = await self._in_lane(body, read)
        free, source, grammars = made or await self._image_lane.run(partial(prompts, adapter))
        grammars = grammars or await self._write_apart(source)
        replies = [reply.held_to(grammars) for reply in free]
        return adapter, [reply.again(number) for reply in replies for number in range(adapter.choices)]

    async def _in_lane(self, body: bytearray, function: Callable[[], T]) -> T:
        lane = next(lane for size, lane in self._lanes.items() if len(body) <= size)
        return await lane.run(function)

    async def _write_apart(self, source: GrammarSource) -> Grammars:
        """Size does not tell what a grammar costs, so each first gets a short try."""
        with suppress(TooSlowError):
            return await self._quick_grammars.write(source, QUICK_GRAMMAR_SECONDS)
        return await self._slow_grammars.write(source)


class _GrammarLane:
    def __init__(self) -> None:
        self._lane = Lane()
        self._process = GrammarProcess()

    async def write(self, source: GrammarSource, seconds: float | None = None) -> Grammars:
        return await self._lane.run(partial(self._process.write, source, seconds))


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """The body has been read, so all that can still come from the client is that it has left."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
        del working  # or it and its error would keep each other, and the request, alive
