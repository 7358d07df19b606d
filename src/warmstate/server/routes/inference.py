"""These routes need a model. Each finds the one that its request names, and waits until it is loaded."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

import pydantic_core
from fastapi import Request, Response

from warmstate.api.batch import Batch
from warmstate.api.results import Completion
from warmstate.errors import RequestError
from warmstate.frontend.frontend import NO_GENERATION
from warmstate.frontend.messages import Json
from warmstate.frontend.reply import Reply
from warmstate.protocols.adapter import Adapter, Context, to_json
from warmstate.protocols.embeddings import PoolingAdapter
from warmstate.protocols.fields import IgnoredFields
from warmstate.protocols.ollama import OllamaAdapter, read_duration
from warmstate.protocols.stored_responses import StoredResponses
from warmstate.protocols.tokenize import TextRoutes
from warmstate.server.models.loaded import LoadedModel
from warmstate.server.models.pool import ModelPool
from warmstate.server.models.served import ServedModel
from warmstate.server.observe.history import Histories
from warmstate.server.observe.recorder import Recorder
from warmstate.server.observe.request_log import RequestRecord
from warmstate.server.preparation import MakeAdapter, Preparation, while_connected
from warmstate.server.response_stream import ResponseStream, json_response

MAX_SHORT_INPUTS = 8  # The response for more inputs is written on a thread.
NO_POOLING = "this model neither embeds nor reranks: serve one that does, or give this one --pooling"

Route = Callable[[Request], Awaitable[Response]]


class _Head(NamedTuple):
    """This much of a body is needed before its model is loaded."""

    model: str | None = None
    keep_seconds: float | None = None
    has_input: bool = True


def _require(served: ServedModel, any_of: set[str], problem: str) -> None:
    """Refuses a request for the wrong kind of model before any other is unloaded for it."""
    if served.description.capabilities and any_of.isdisjoint(served.description.capabilities):
        raise RequestError(problem, "model")


class InferenceRoutes:
    def __init__(
        self, pool: ModelPool, preparation: Preparation, histories: Histories, recorder: Recorder | None
    ) -> None:
        self._pool = pool
        self._preparation = preparation
        self._histories = histories
        self._recorder = recorder
        self._ignored_fields = IgnoredFields()
        self._stored: defaultdict[str, StoredResponses] = defaultdict(StoredResponses)  # Each key has one.
        self._long_responses = ThreadPoolExecutor(1, "warmstate-response")  # Each takes much memory.

    def generate(self, kind: MakeAdapter) -> Route:
        """Returns the route that generates text in one protocol."""
        ollama = kind if isinstance(kind, type) and issubclass(kind, OllamaAdapter) else None

        async def prepare(request: Request, body: bytearray) -> Response:
            record = request.scope["record"]
            served, head = await self._choose(request, body, ollama.input_field if ollama else None)
            if ollama and not head.has_input:
                is_unloaded = await self._load_or_unload(record, served, head.keep_seconds)
                return json_response(ollama.without_input(served.name, is_unloaded))
            _require(served, {"completion"}, NO_GENERATION)
            model, context = await self._use(record, served, head.keep_seconds)

            def read(given: Json, context: Context) -> Adapter:
                record.note_user(given)
                return kind(given, context)

            adapter, record.replies = await self._preparation.replies(body, read, context, model)
            self._begin(record, adapter.id, model)
            on_finish = partial(self._on_finish, model, adapter)
            return ResponseStream(adapter, record, model.service, on_finish, self._long_responses)

        async def route(request: Request) -> Response:
            return await self._preparation.with_body(request, partial(prepare, request))

        return route

    def pool_texts(self, kind: type[PoolingAdapter]) -> Route:
        """Returns the route that embeds or reranks in one protocol."""

        async def prepare(request: Request, body: bytearray) -> Callable[[], Any]:
            record = request.scope["record"]
            served, head = await self._choose(request, body)
            _require(served, {"embedding", "rerank"}, NO_POOLING)
            model, context = await self._use(record, served, head.keep_seconds, counts_granted=True)
            if not (frontend := model.pooling):
                raise RequestError(NO_POOLING, "model")

            def read(given: Json) -> tuple[PoolingAdapter, list[Reply]]:
                record.note_user(given)
                adapter = kind(given, context)
                return adapter, frontend.prepare(adapter.task)

            adapter, record.replies = await self._preparation.read(body, read)
            self._begin(record, adapter.id, model)
            running_limit = served.settings.options.running_limit
            batch = Batch(model.service, record.replies, running_limit, past_limit=True)
            write = partial(adapter.whole, record.replies, frontend)
            return partial(self._run_batch, record, batch, write)

        async def route(request: Request) -> Response:
            run = await self._preparation.with_body(request, partial(prepare, request))
            return Response(await while_connected(request, run()), media_type="application/json")

        return route

    def answer(self, method: Callable[[TextRoutes, Json, Context], Json]) -> Route:
        """Returns a route that needs only a model's tokenizer, and answers with the method's result."""

        async def prepare(request: Request, body: bytearray) -> str:
            served, _ = await self._choose(request, body)
            model, context = await self._use(request.scope["record"], served)
            return await self._preparation.read(
                body, lambda given: to_json(method(model.text_routes, given, context), is_long=True)
            )

        async def route(request: Request) -> Response:
            text = await self._preparation.with_body(request, partial(prepare, request))
            return Response(text, media_type="application/json")

        return route

    async def stored_response(self, request: Request, response_id: str) -> Response:
        if request.query_params.get("stream") == "true":
            raise RequestError("a stored response cannot be streamed", "stream")
        body = self._stored[request.scope["record"].namespace].body(
            request.query_params.get("cache_salt", ""), response_id
        )
        return Response(body, media_type="application/json")

    async def delete_response(self, request: Request, response_id: str) -> Response:
        await asyncio.to_thread(
            self._stored[request.scope["record"].namespace].delete,
            request.query_params.get("cache_salt", ""),
            response_id,
        )
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _choose(
        self, request: Request, body: bytearray, input_field: str | None = None
    ) -> tuple[ServedModel, _Head]:
        """Returns the model that a request names.

        The body is parsed here and again later, since parsed JSON is too large to keep during a load.
        """
        is_ollamas, head = request.scope["path"].startswith("/api/"), _Head()

        def read(given: Json) -> _Head:
            request.scope["record"].note_user(given)
            if not isinstance(name := given.get("model"), str | None):
                raise RequestError("model must be a string", "model")
            keep_alive = given.get("keep_alive") if is_ollamas else None
            has_input = (
                not input_field or bool(given.get("suffix")) or given.get(input_field) not in (None, "", [])
            )
            return _Head(name, None if keep_alive is None else read_duration(keep_alive), has_input)

        if is_ollamas or self._pool.has_several:
            head = await self._preparation.read(body, read)
        served = self._pool.find(head.model or request.query_params.get("model"))
        request.scope["record"].model = served.name if self._pool.has_several else ""
        return served, head

    async def _use(
        self,
        record: RequestRecord,
        served: ServedModel,
        keep_seconds: float | None = None,
        counts_granted: bool = False,
    ) -> tuple[LoadedModel, Context]:
        """Waits for the model, which then stays loaded until the request ends."""
        assert record.namespace is not None
        use, started = self._pool.use(served, counts_granted), time.monotonic()
        record.held.callback(self._pool.end, use)
        model = await use.granted
        if keep_seconds is not None:
            served.idle_seconds = keep_seconds
        return model, Context(
            served.name,
            model.frontend.bundle.tokenizer,
            record.namespace,
            served.settings.options.images == "placeholder",
            model.frontend.limits.max_model_len,
            model.frontend.defaults,
            self._ignored_fields,
            self._stored[record.namespace],
            arrival_time=record.time,
            load_seconds=time.monotonic() - started,
        )

    async def _load_or_unload(
        self, record: RequestRecord, served: ServedModel, keep_seconds: float | None
    ) -> bool:
        """Obeys an Ollama request that has no input. Returns whether it asked for an unload."""
        if keep_seconds != 0:
            await self._use(record, served, keep_seconds)
        elif served.loaded:
            served.idle_seconds = 0
            self._pool.advance()
            if not served.loaded:  # A busy model is unloaded after its last request.
                await self._pool.settle()
        return keep_seconds == 0

    def _begin(self, record: RequestRecord, request_id: str, model: LoadedModel) -> None:
        record.id = request_id
        self._histories.begin(record, model.frontend.bundle.tokenizer.decode)

    async def _run_batch(self, record: RequestRecord, batch: Batch, write: Callable[[], Any]) -> bytes:
        async with aclosing(batch.async_deltas()) as deltas:
            async for _ in deltas:
                pass

        def as_json() -> bytes:
            return pydantic_core.to_json(write())  # This writes floats many times as fast as `json` does.

        is_short = len(record.replies) <= MAX_SHORT_INPUTS
        body = as_json() if is_short else await asyncio.wrap_future(self._long_responses.submit(as_json))
        record.end("finished")
        return body

    def _on_finish(self, model: LoadedModel, adapter: Adapter, reply: Reply, completion: Completion) -> None:
        if adapter.choices == 1:
            model.prewarm(reply, completion)
        if self._recorder:
            record = partial(self._recorder, reply.request, completion.tokens, reply.ending)
            model.in_background("recording a request", record)
