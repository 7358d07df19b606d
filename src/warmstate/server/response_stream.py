"""Carries one generating request from its submission to its last byte, or until its client leaves."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from functools import partial
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmstate.api.results import Completion, Delta
from warmstate.core.messages import Update
from warmstate.core.service import Service, Submission
from warmstate.errors import WarmstateError
from warmstate.frontend.messages import Json
from warmstate.frontend.reply import Reply
from warmstate.protocols.adapter import Adapter, prompt_progress, status_of, to_json
from warmstate.server.observe.request_log import RequestRecord

KEEP_ALIVE_SECONDS = 2.0
MAX_UNSENT_UPDATES = 64  # A request is paused when so many updates wait beyond what the connection buffers.
UNREAD_SECONDS = 300  # A stream that takes no byte for so long is dropped.
WRITE_CHARS = 1 << 14  # Waiting events are joined into writes of about this size.
STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

T = TypeVar("T")
OnFinish = Callable[[Reply, Completion], None]


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


class ErrorResponse(Response):
    def __init__(self, adapter: type[Adapter], error: Exception, status: int | None = None) -> None:
        status = status or status_of(error)
        headers = {"retry-after": "1"} if status == 429 else None
        super().__init__(to_json(adapter.error_body(status, error)), status, headers, "application/json")
        self._problem = str(error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["record"].end_with_error(self.status_code, self._problem)
        await super().__call__(scope, receive, send)


class ResponseStream(Response):
    def __init__(
        self,
        adapter: Adapter,
        record: RequestRecord,
        service: Service,
        on_finish: OnFinish,
        long_responses: Executor,
    ) -> None:
        super().__init__()
        self._adapter = adapter
        self._record = record
        self._replies = record.replies
        self._service = service
        self._on_finish = on_finish
        self._long_responses = long_responses
        self._submission: Submission
        self._writing = False
        self._paused = False
        self._updates: asyncio.Queue[tuple[int, Update]] = asyncio.Queue()
        self._unfinished = len(self._replies)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def listen(index: int, update: Update) -> None:
            with contextlib.suppress(RuntimeError):  # The server may already have stopped.
                loop.call_soon_threadsafe(self._queue_update, index, update)

        requests = [(reply.request, partial(listen, index)) for index, reply in enumerate(self._replies)]
        try:
            # The call waits while the core compiles a grammar.
            submit = partial(self._service.submit, requests)
            has_grammar = self._replies[0].request.output.has_grammar
            self._submission = await asyncio.to_thread(submit) if has_grammar else submit()
        except WarmstateError as error:
            return await ErrorResponse(type(self._adapter), error)(scope, receive, send)
        answering = self._stream(send) if self._adapter.shared.stream else self._answer(scope, receive, send)
        tasks = [asyncio.ensure_future(answering), asyncio.ensure_future(_disconnection(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except TimeoutError:
            self._record.end("cancelled", f"its client has read nothing for {UNREAD_SECONDS} s")
        finally:
            self._submission.cancel()
            for task in tasks:
                task.cancel()

    def _queue_update(self, index: int, update: Update) -> None:
        self._updates.put_nowait((index, update))
        if self._writing and not self._paused and self._updates.qsize() > MAX_UNSENT_UPDATES:
            self._paused = True
            self._submission.pause()

    async def _next_updates(self) -> AsyncIterator[tuple[int, Update | None]]:
        """Yields each update with its choice's number, and None after a while of silence."""
        while self._unfinished:
            if self._paused and self._updates.empty():
                self._paused = False
                self._submission.resume()
            update: Update | None
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    index, update = await self._updates.get()
            except TimeoutError:
                index, update = 0, None
            yield index, update

    def _read(self, index: int, update: Update) -> Delta:
        record = self._record
        delta = self._replies[index].read(update)
        if update.is_early:
            record.note_progress(index)
        else:
            record.first_token_seconds.setdefault(index, record.seconds)
        if delta.completion:
            self._unfinished -= 1
            self._on_finish(self._replies[index], delta.completion)
            if not self._unfinished:
                record.end("finished")
        return delta

    async def _frames(self, index: int, update: Update) -> str:
        adapter = self._adapter
        was_in_prompt = index not in self._record.first_token_seconds
        delta = self._read(index, update)
        text = ""
        if was_in_prompt and adapter.shared.return_progress:
            text = adapter.progress(index, {"prompt_progress": prompt_progress(delta)})
        if update.knows_reuse:
            frames = partial("".join, adapter.frames(index, delta))
            text += await self._make(frames, adapter.is_long and bool(delta.prompt_logprobs))
        return text

    def _in_order(self) -> list[Completion]:
        return [reply.completion for reply in self._replies if reply.completion]

    def _whole(self) -> Response:
        body = to_json(self._adapter.whole(self._in_order()), self._adapter.is_long)
        return Response(body, media_type="application/json")

    async def _make(self, function: Callable[[], T], is_long: bool) -> T:
        if not is_long:
            return function()
        return await asyncio.wrap_future(self._long_responses.submit(function))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for index, update in self._next_updates():
                if update:
                    self._read(index, update)
            response = await self._make(self._whole, self._adapter.is_long)
        except WarmstateError as error:
            response = ErrorResponse(type(self._adapter), error)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            self._writing = True  # Others see this only while the connection's buffer is full.
            async with asyncio.timeout(UNREAD_SECONDS):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            self._writing = False

        adapter = self._adapter
        written = time.monotonic()
        headers = [(b"content-type", adapter.stream_type.encode()), *STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write("".join(adapter.opening()))
        text = ""
        try:
            async for index, update in self._next_updates():
                text += await self._frames(index, update) if update else ""
                if not self._updates.empty() and len(text) < WRITE_CHARS:
                    continue  # A server that has fallen behind the core catches up in one write.
                # A keep-alive also goes out while tokens come but nothing can be sent, as inside a tool call.
                if text or not update or time.monotonic() - written > KEEP_ALIVE_SECONDS:
                    await write(text or adapter.keep_alive())
                    text, written = "", time.monotonic()
            await write(text + "".join(adapter.closing(self._in_order())), more=False)
        except WarmstateError as error:
            self._record.end_with_error(status_of(error), str(error))
            await write(text + adapter.failure(error), more=False)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
