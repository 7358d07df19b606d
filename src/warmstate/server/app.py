"""This module defines the server's routes, and wraps them in its middleware."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from warmstate.api.results import Completion
from warmstate.errors import RequestError, WarmstateError
from warmstate.frontend.frontend import Frontend
from warmstate.frontend.messages import Json
from warmstate.frontend.reply import Reply
from warmstate.protocols.adapter import Adapter, Context
from warmstate.protocols.anthropic import Messages
from warmstate.protocols.chat_completions import ChatCompletions
from warmstate.protocols.completions import TextCompletions
from warmstate.protocols.fields import IgnoredFields
from warmstate.protocols.infill import Infills
from warmstate.protocols.responses import Responses
from warmstate.protocols.stored_items import StoredItems
from warmstate.protocols.tokenize import TextRoutes
from warmstate.server.http.middleware import AccessCheck, FailureReport, protocol_of
from warmstate.server.http.origins import with_cors
from warmstate.server.observe.history import History
from warmstate.server.observe.metrics import Metrics
from warmstate.server.observe.recorder import Recorder
from warmstate.server.observe.request_log import RequestLog, RequestRecord
from warmstate.server.preparation import Preparation
from warmstate.server.response_stream import ErrorResponse, ResponseStream, json_response

log = logging.getLogger("warmstate")

ADAPTERS: dict[str, type[Adapter]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": TextCompletions,
    "/v1/messages": Messages,
    "/v1/responses": Responses,
    "/infill": Infills,
}
MAX_USER_CHARS = 80  # The list of recent requests keeps this much of the `user` field.
MAX_WAITING_PREWARMS = 64  # Each holds a whole conversation, so further ones are skipped.
PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    ),
    "cache-control": "no-cache",  # Otherwise an upgrade would mix old files with new ones.
    "x-content-type-options": "nosniff",
}
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


@dataclass(frozen=True)
class ServerOptions:
    model_names: Sequence[str]  # Responses carry the first.
    api_keys: Sequence[str] = ()
    cors_origins: Sequence[str] = ()
    allowed_hosts: Collection[str] = ()  # These public names need no API key.
    image_placeholders: bool = False
    record: Recorder | None = None


def make_app(frontend: Frontend, options: ServerOptions) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    routes = Routes(frontend, options)
    text = TextRoutes(frontend)
    for path, adapter in ADAPTERS.items():
        app.post(path)(routes.generate(adapter))
    app.post("/v1/messages/count_tokens")(routes.answer(text.count_tokens))
    app.post("/tokenize")(routes.answer(text.tokenize))
    app.post("/detokenize")(routes.answer(text.detokenize))
    app.post("/apply-template")(routes.answer(text.apply_template))
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/v1/cache")(routes.cache)
    app.delete("/v1/cache")(routes.clear_cache)
    app.api_route("/", methods=["GET", "HEAD"])(routes.page)
    app.get("/static/{name}")(routes.page_file)
    for error in (WarmstateError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error, _on_error)
    app.add_middleware(AccessCheck, options.api_keys, options.cors_origins, options.allowed_hosts)
    app.add_middleware(FailureReport)
    return RequestLog(with_cors(app, options.cors_origins), routes.note_end)


class Routes:
    def __init__(self, frontend: Frontend, options: ServerOptions) -> None:
        self._frontend = frontend
        self._service = frontend.service
        self._options = options
        self._has_several_keys = len(set(options.api_keys)) > 1
        self._started = int(time.time())
        self._preparation = Preparation(frontend)
        self._metrics = Metrics()
        self._ignored_fields = IgnoredFields()
        self._page_files = {
            each.name: each.read_bytes() for each in (files(__package__) / "static").iterdir()
        }
        # Each API key's namespace has its own history and its own stored items.
        self._histories: defaultdict[str, History] = defaultdict(History)
        self._stored_items: defaultdict[str, StoredItems] = defaultdict(StoredItems)
        self._long_responses = ThreadPoolExecutor(1, "warmstate-response")  # Each takes much memory.
        # The cache is read between steps. Requests that wait for that must not take the threads of /health.
        self._status_threads = ThreadPoolExecutor(2, "warmstate-status")
        self._background = ThreadPoolExecutor(1, "warmstate-background")
        self._prewarm_places = threading.Semaphore(MAX_WAITING_PREWARMS)

    def generate(self, kind: type[Adapter]) -> Callable[[Request], Awaitable[Response]]:
        """Returns the route that runs the model for one protocol."""

        async def route(request: Request) -> Response:
            record = request.scope["record"]
            adapter, record.replies = await self._preparation.replies(request, kind, self._context(request))
            record.id = adapter.id
            record.user = (adapter.shared.user or "")[:MAX_USER_CHARS]
            self._histories[record.namespace].begin(record)
            on_finish = partial(self._on_finish, adapter)
            return ResponseStream(adapter, record, self._service, on_finish, self._long_responses)

        return route

    def answer(self, method: Callable[[Json, Context], Json]) -> Callable[[Request], Awaitable[Response]]:
        """Returns a route that runs no model, and answers with the method's result."""

        async def route(request: Request) -> Response:
            context = self._context(request)
            body = await self._preparation.answer(request, lambda body: method(body, context))
            return Response(body, media_type="application/json")

        return route

    async def models(self) -> Response:
        names = self._options.model_names
        listing = {"object": "list", "data": [self._model(name) for name in names]}
        return json_response(listing | {"has_more": False, "first_id": names[0], "last_id": names[-1]})

    async def model(self, name: str) -> Response:
        names = self._options.model_names
        return json_response(self._model(name if name in names else names[0]))

    def health(self) -> Response:
        ready = self._service.ready
        return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)

    def metrics(self) -> Response:
        return Response(self._metrics.render(self._service.snapshot()), media_type=CONTENT_TYPE_LATEST)

    async def cache(self, request: Request) -> Response:
        namespace = request.scope["record"].namespace
        history = self._histories[namespace]
        choice = request.query_params.get("choice", "0")
        if not (choice.isascii() and choice.isdecimal() and len(choice) < 10):
            raise RequestError("choice must be a whole number", "choice")
        path = history.path(request.query_params.get("request", ""), int(choice))
        reading = self._status_threads.submit(
            self._service.status, f"{namespace}/", self._has_several_keys, path
        )
        status = await asyncio.wrap_future(reading)
        if path:
            status["path_tokens"] = len(path.tokens)
        return json_response({"model": self._options.model_names[0]} | status | history.summary())

    async def clear_cache(self, request: Request) -> Response:
        # Earlier replies' prewarms must reach the engine first, or they would refill the cache.
        await asyncio.wrap_future(self._background.submit(lambda: None))
        namespace = request.scope["record"].namespace
        self._frontend.forget(f"{namespace}/")
        erase = partial(self._service.erase, f"{namespace}/", with_unlabelled=not self._has_several_keys)
        await asyncio.wrap_future(self._status_threads.submit(erase))
        return await self.cache(request)

    async def page(self) -> Response:
        return await self.page_file("index.html")

    async def page_file(self, name: str) -> Response:
        if name not in self._page_files:
            raise HTTPException(404)
        return Response(self._page_files[name], 200, PAGE_HEADERS, MEDIA_TYPES.get(name.rpartition(".")[2]))

    def note_end(self, record: RequestRecord) -> None:
        if not record.is_poll:
            self._metrics.count(record)
            if record.namespace is not None and record.method == "POST":
                self._histories[record.namespace].end(record)

    def _on_finish(self, adapter: Adapter, reply: Reply, completion: Completion) -> None:
        if adapter.choices == 1 and self._prewarm_places.acquire(blocking=False):
            prewarm = self._in_background("a prewarm", partial(self._frontend.prewarm, reply, completion))
            prewarm.add_done_callback(lambda _: self._prewarm_places.release())
        if self._options.record:
            record = partial(self._options.record, reply.request, completion.tokens, reply.ending)
            self._in_background("recording a request", record)

    def _in_background(self, what: str, work: Callable[[], object]) -> Future[None]:
        """Queues work that no client waits for, and logs it if it fails."""

        def run() -> None:
            try:
                work()
            except BaseException:  # A panic in Rust is not an Exception.
                log.exception("%s failed", what)

        return self._background.submit(run)

    def _context(self, request: Request) -> Context:
        namespace = request.scope["record"].namespace
        return Context(
            self._options.model_names[0],
            self._frontend.bundle.tokenizer,
            namespace,
            self._options.image_placeholders,
            self._frontend.limits.max_model_len,
            self._frontend.defaults,
            self._ignored_fields,
            self._stored_items[namespace],
        )

    def _model(self, name: str) -> Json:
        length = self._frontend.limits.max_model_len
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "warmstate",
            "max_model_len": length,
            # The rest is Anthropic's ModelInfo.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._started, UTC).isoformat().replace("+00:00", "Z"),
            "lifecycle": "active",
            "max_input_tokens": length - 1,
            "max_tokens": length - 1,
            **dict.fromkeys(("capabilities", "deprecated_at", "retires_at", "line")),
        }


async def _on_error(request: Request, error: Exception) -> Response:
    protocol = protocol_of(request.url.path)
    if isinstance(error, ClientDisconnect):
        request.scope["record"].end("cancelled")
    if isinstance(error, HTTPException):
        problem = RequestError(f"{error.detail}: {request.method} {request.url.path}")
        return ErrorResponse(protocol, problem, error.status_code)
    response = ErrorResponse(protocol, error)
    if response.status_code == 408:
        response.headers["connection"] = "close"
    return response
