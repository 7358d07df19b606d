"""The routes."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from fastapi import FastAPI, Request, Response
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
from warmstate.protocols.ignored_fields import IgnoredFields
from warmstate.protocols.infill import Infills
from warmstate.protocols.responses import Responses
from warmstate.protocols.stored_items import StoredItems
from warmstate.protocols.tokenize import TextRoutes
from warmstate.server.background import Background
from warmstate.server.http.guards import Keys
from warmstate.server.http.middleware import AccessCheck, FailureReport, protocol_of
from warmstate.server.http.origins import with_cors
from warmstate.server.observe.metrics import Observer
from warmstate.server.observe.recorder import Recorder
from warmstate.server.observe.request_log import RequestLog
from warmstate.server.observe.status import StatusRoutes
from warmstate.server.page import add_page
from warmstate.server.preparation import Preparation
from warmstate.server.response_stream import ErrorResponse, Exchange, json_response

ADAPTERS: dict[str, type[Adapter]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": TextCompletions,
    "/v1/messages": Messages,
    "/v1/responses": Responses,
    "/infill": Infills,
}
MAX_USER_CHARS = 80  # that the list of recent requests keeps


@dataclass(frozen=True)
class ServerOptions:
    model_names: Sequence[str]  # responses give the first
    api_keys: Sequence[str] = ()
    cors_origins: Sequence[str] = ()
    allowed_hosts: Collection[str] = ()  # public names that need no key
    image_placeholders: bool = False
    record: Recorder | None = None


class Routes:
    def __init__(self, frontend: Frontend, options: ServerOptions, observer: Observer) -> None:
        self._frontend, self._service, self._options = frontend, frontend.service, options
        self._observer, self._started = observer, int(time.time())
        self._long_responses = ThreadPoolExecutor(1, "warmstate-response")  # each takes much memory
        self._preparation = Preparation(frontend)
        self._background = Background()
        self._ignored_fields = IgnoredFields()
        self._stored_items: defaultdict[str, StoredItems] = defaultdict(StoredItems)  # by namespace

    def generate(self, kind: type[Adapter]) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            record = request.scope["record"]
            adapter, replies = await self._preparation.replies(request, kind, self._context(request))
            record.id = adapter.id
            record.user = (adapter.shared.user or "")[:MAX_USER_CHARS]
            record.replies = replies
            self._observer.histories[record.namespace].begin(record)
            on_finish = partial(self._on_finish, adapter)
            return Exchange(adapter, record, self._service, on_finish, self._long_responses)

        return route

    def answer(self, method: Callable[[Json, Context], Json]) -> Callable[[Request], Awaitable[Response]]:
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

    def wait_for_prewarms(self) -> None:
        """Until those of finished replies have been handed to the engine."""
        self._background.wait()

    def _on_finish(self, adapter: Adapter, reply: Reply, completion: Completion) -> None:
        if adapter.choices == 1:
            self._background.offer("a prewarm", partial(self._frontend.prewarm, reply, completion))
        if self._options.record:
            record = partial(self._options.record, reply.request, completion.tokens, reply.ending)
            self._background.submit("recording a request", record)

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
        return ErrorResponse(
            protocol, RequestError(f"{error.detail}: {request.method} {request.url.path}"), error.status_code
        )
    response = ErrorResponse(protocol, error)
    if response.status_code == 408:
        response.headers["connection"] = "close"
    return response


def make_app(frontend: Frontend, options: ServerOptions) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    observer = Observer()
    routes = Routes(frontend, options, observer)
    app.add_middleware(
        AccessCheck,
        keys=Keys(options.api_keys),
        cors_origins=options.cors_origins,
        allowed_hosts=options.allowed_hosts,
    )
    app.add_middleware(FailureReport)
    for error in (WarmstateError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error, _on_error)
    for path, adapter in ADAPTERS.items():
        app.post(path)(routes.generate(adapter))
    text = TextRoutes(frontend)
    app.post("/v1/messages/count_tokens")(routes.answer(text.count_tokens))
    app.post("/tokenize")(routes.answer(text.tokenize))
    app.post("/detokenize")(routes.answer(text.detokenize))
    app.post("/apply-template")(routes.answer(text.apply_template))
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    shared = len(set(options.api_keys)) > 1
    status = StatusRoutes(
        frontend.service, observer, options.model_names[0], shared, routes.wait_for_prewarms
    )
    status.add_to(app)
    add_page(app)
    return RequestLog(with_cors(app, options.cors_origins), observer.end)
