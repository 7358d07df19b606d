"""Worker threads parse, render and tokenise requests, and no cheap request waits for a costly one."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from warmstate.frontend.cancellation import check_cancelled
from warmstate.frontend.grammar.process import TooSlowError
from warmstate.frontend.grammar.writer import Grammars, GrammarSource
from warmstate.frontend.messages import Json
from warmstate.frontend.reply import Reply
from warmstate.protocols.adapter import Adapter, Context
from warmstate.server.http.bodies import Bodies
from warmstate.server.http.guards import MAX_BODY_BYTES, parse_body
from warmstate.server.models.loaded import LoadedModel
from warmstate.server.worker_threads import WorkerThread

# Each thread takes bodies up to one of these sizes.
THREAD_BODY_BYTES = (16 << 10, 512 << 10, MAX_BODY_BYTES)
QUICK_GRAMMAR_SECONDS = 0.25

T = TypeVar("T")
MakeAdapter = Callable[[Json, Context], Adapter]
_Prompts = tuple[list[Reply], GrammarSource, Grammars | None]


class Preparation:
    def __init__(self) -> None:
        self._bodies = Bodies()
        self._text_threads = {size: WorkerThread() for size in THREAD_BODY_BYTES}
        self._image_thread = WorkerThread()
        self._quick_thread, self._slow_thread = WorkerThread(), WorkerThread()

    async def with_body(self, request: Request, work: Callable[[bytearray], Coroutine[Any, Any, T]]) -> T:
        """Receives the body and works on it, for as long as its client stays."""
        async with self._bodies.read(request) as body:
            return await while_connected(request, work(body))

    async def read(self, body: bytearray, reader: Callable[[Json], T]) -> T:
        """Parses the body and reads it on a worker thread."""
        return await self._thread_for(body).run(lambda: reader(parse_body(body)))

    async def replies(
        self, body: bytearray, kind: MakeAdapter, context: Context, model: LoadedModel
    ) -> tuple[Adapter, list[Reply]]:
        frontend = model.frontend

        def read(given: Json) -> tuple[Adapter, _Prompts | None]:
            adapter = kind(given, context)
            is_slow = any(map(frontend.has_new_images, adapter.generations))
            return adapter, None if is_slow else prompts(adapter)

        def prompts(adapter: Adapter) -> _Prompts:
            replies = []
            for generation in adapter.generations:
                check_cancelled()
                replies.append(frontend.without_grammars(generation))
                adapter.note_prompt(replies[-1])
            source = frontend.grammar_source(replies[0])  # All of a request's prompts share one format.
            return replies, source, frontend.ready_grammars(replies[0], source)

        adapter, prepared = await self.read(body, read)
        unconstrained, source, grammars = prepared or await self._image_thread.run(partial(prompts, adapter))
        grammars = grammars or await self._write_in_child(unconstrained[0], source, model)
        replies = [reply.held_to(grammars) for reply in unconstrained]
        return adapter, [reply.again(number) for reply in replies for number in range(adapter.choices)]

    def _thread_for(self, body: bytearray) -> WorkerThread:
        return next(thread for size, thread in self._text_threads.items() if len(body) <= size)

    async def _write_in_child(self, reply: Reply, source: GrammarSource, model: LoadedModel) -> Grammars:
        """Gives every grammar a short try first, because its size does not tell what it will cost."""
        write_with = partial(model.frontend.write_grammars, reply, source)
        with suppress(TooSlowError):
            quick_try = partial(model.quick_grammars.write, seconds=QUICK_GRAMMAR_SECONDS)
            return await self._quick_thread.run(partial(write_with, quick_try))
        return await self._slow_thread.run(partial(write_with, model.slow_grammars.write))


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work if the client leaves. The body has been read, so no other message can arrive."""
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
        del working  # Otherwise the task and its error form a cycle that keeps the request in memory.
