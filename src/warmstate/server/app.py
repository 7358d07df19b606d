"""The routes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmstate.cache import Ending
from warmstate.chat.messages import Json
from warmstate.engine.frontend import Frontend
from warmstate.engine.jobs import Job
from warmstate.engine.reply import Reply
from warmstate.engine.results import Completion
from warmstate.errors import RequestError, WarmstateError
from warmstate.server.adapter import Adapter, Context
from warmstate.server.anthropic import Messages
from warmstate.server.background import Background
from warmstate.server.completions import ChatCompletions
from warmstate.server.exchange import Exchange, error_response, json_response
from warmstate.server.guards import Keys
from warmstate.server.middleware import AccessCheck, FailureReport, protocol_of
from warmstate.server.observer import Observer
from warmstate.server.preparation import Preparation
from warmstate.server.responses import Responses
from warmstate.server.status import StatusRoutes
from warmstate.server.text_completions import TextCompletions

ADAPTERS: dict[str, type[Adapter]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": TextCompletions,
    "/v1/messages": Messages,
    "/v1/responses": Responses,
}
MAX_USER_CHARS = 256  # that the list of recent requests keeps


@dataclass(frozen=True)
class ServerOptions:
    model_name: str
    api_keys: Sequence[str] = ()
    image_placeholders: bool = False
    record: Callable[[Job, Sequence[int], Ending], None] | None = None  # with the reply's tokens


class Routes:
    def __init__(self, frontend: Frontend, options: ServerOptions, observer: Observer) -> None:
        self._frontend, self._service, self._options = frontend, frontend.service, options
        self._observer, self._started = observer, int(time.time())
        self._long_responses = ThreadPoolExecutor(1, "warmstate-response")  # each takes much memory
        self._preparation = Preparation(frontend)
        self._background = Background()

    def generate(self, kind: type[Adapter]) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            arrived = time.monotonic()
            adapter, replies = await self._preparation.replies(request, kind, self._context(request))
            on_finish = partial(self._on_finish, adapter)
            return Exchange(adapter, replies, self._service, arrived, on_finish, self._long_responses)

        return route

    async def count_tokens(self, request: Request) -> Response:
        count = await self._preparation.count_tokens(request, Messages, self._context(request))
        return json_response({"input_tokens": count})

    async def models(self) -> Response:
        ends = dict.fromkeys(("first_id", "last_id"), self._options.model_name)
        return json_response({"object": "list", "data": [self._model()], "has_more": False, **ends})

    async def model(self, name: str) -> Response:
        return json_response(self._model())

    def wait_for_prewarms(self) -> None:
        """Until those of finished replies have been handed to the engine."""
        self._background.wait()

    def _on_finish(self, adapter: Adapter, reply: Reply, completion: Completion, wait: float) -> None:
        user = adapter.shared.user and adapter.shared.user[:MAX_USER_CHARS]
        self._observer.record(adapter.id, reply.generation.namespace, user, completion, wait)
        if adapter.choices == 1:
            self._background.offer("a prewarm", partial(self._frontend.prewarm, reply, completion))
        if self._options.record:
            record = partial(self._options.record, reply.job, completion.tokens, reply.ending)
            self._background.submit("recording a request", record)

    def _context(self, request: Request) -> Context:
        return Context(
            self._options.model_name,
            self._frontend.assets.tokenizer,
            request.scope["namespace"],
            self._options.image_placeholders,
            self._frontend.limits.max_model_len,
            self._frontend.assets.sampling_defaults,
        )

    def _model(self) -> Json:
        name, length = self._options.model_name, self._frontend.limits.max_model_len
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
    if isinstance(error, HTTPException):
        return error_response(
            protocol, RequestError(f"{error.detail}: {request.method} {request.url.path}"), error.status_code
        )
    response = error_response(protocol, error)
    if response.status_code == 408:
        response.headers["connection"] = "close"
    return response


def make_app(frontend: Frontend, options: ServerOptions) -> FastAPI:
    app = FastAPI(openapi_url=None)
    observer = Observer()
    routes = Routes(frontend, options, observer)
    app.add_middleware(AccessCheck, keys=Keys(options.api_keys))
    app.add_middleware(FailureReport)
    for error in (WarmstateError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error, _on_error)
    for path, adapter in ADAPTERS.items():
        app.post(path)(routes.generate(adapter))
    app.post("/v1/messages/count_tokens")(routes.count_tokens)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    shared = len(set(options.api_keys)) > 1
    status = StatusRoutes(frontend.service, observer, options.model_name, shared, routes.wait_for_prewarms)
    status.add_to(app)
    return app
