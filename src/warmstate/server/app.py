"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from warmstate.cache import PromptLayout
from warmstate.cache.tokens import Ids
from warmstate.chat.messages import Json
from warmstate.engine.frontend import Frontend, Reply
from warmstate.engine.results import Completion
from warmstate.errors import RequestError, WarmstateError
from warmstate.server.adapter import Adapter, Context
from warmstate.server.anthropic import Messages
from warmstate.server.completions import ChatCompletions, TextCompletions
from warmstate.server.exchange import Exchange, error_response, json_response
from warmstate.server.guards import Keys, parse_body, read_body
from warmstate.server.observer import Observer
from warmstate.server.responses import Responses
from warmstate.server.status import StatusRoutes

ADAPTERS: dict[str, type[Adapter]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": TextCompletions,
    "/v1/messages": Messages,
    "/v1/responses": Responses,
}
LARGE_BODY_BYTES = 256 << 10

T = TypeVar("T")


class InvalidKeyError(RequestError):
    code = "invalid_api_key"


@dataclass(frozen=True)
class ServerOptions:
    model_name: str
    api_keys: Sequence[str] = ()
    image_placeholders: bool = False
    record: Callable[[str, Ids, PromptLayout, Sequence[int]], None] | None = (
        None  # salt, prompt, its layout, reply
    )


def _dialect(path: str) -> type[Adapter]:
    return Messages if path.startswith("/v1/messages") else ChatCompletions


class KeyCheck:
    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            scope["namespace"] = self._keys.namespace(Headers(scope=scope))
            if scope["namespace"] is None:
                response = error_response(
                    _dialect(scope["path"]), InvalidKeyError("the API key is missing or wrong"), 401
                )
                response.headers["www-authenticate"] = (
                    'Basic realm="warmstate"' if scope["path"] == "/" else "Bearer"
                )
                return await response(scope, receive, send)
        return await self._app(scope, receive, send)


class Routes:
    def __init__(self, frontend: Frontend, options: ServerOptions, observer: Observer) -> None:
        self._frontend, self._service, self._options = frontend, frontend.service, options
        self._observer, self._started = observer, int(time.time())
        # Large prompts are tokenised apart, so that no small one waits behind them.
        self._small, self._large, self._afterwards = (
            ThreadPoolExecutor(n, "warmstate-text") for n in (2, 1, 1)
        )

    def generate(self, kind: type[Adapter]) -> Callable[[Request], Awaitable[Response]]:
        def prepare(adapter: Adapter) -> tuple[Adapter, list[Reply]]:
            prepared = [self._frontend.prepare(generation) for generation in adapter.generations]
            return adapter, [reply.again(number) for reply in prepared for number in range(adapter.choices)]

        async def route(request: Request) -> Response:
            arrived = time.monotonic()
            adapter, replies = await self._read(request, kind, prepare)

            def on_finish(reply: Reply, completion: Completion, wait: float) -> None:
                self._observer.record(
                    adapter.id, reply.generation.namespace, adapter.shared.user, completion, wait
                )
                if adapter.choices == 1:
                    self._afterwards.submit(self._frontend.prewarm, reply, completion)
                if self._options.record:
                    job = reply.job
                    self._afterwards.submit(
                        self._options.record, job.salt, job.tokens, job.layout, completion.tokens
                    )

            return Exchange(adapter, replies, self._service, arrived, on_finish)

        return route

    async def count_tokens(self, request: Request) -> Response:
        def count(adapter: Adapter) -> int:
            return len(self._frontend.prompt(adapter.generations[0], limited=False).tokens)

        return json_response({"input_tokens": await self._read(request, Messages, count)})

    async def models(self) -> Response:
        ends = dict.fromkeys(("first_id", "last_id"), self._options.model_name)
        return json_response({"object": "list", "data": [self._model()], "has_more": False, **ends})

    async def model(self, name: str) -> Response:
        return json_response(self._model())

    def wait_for_prewarms(self) -> None:
        """Until those of finished replies have been handed to the engine."""
        self._afterwards.submit(lambda: None).result()

    async def _read(self, request: Request, kind: type[Adapter], then: Callable[[Adapter], T]) -> T:
        body, options = await read_body(request), self._options
        context = Context(
            options.model_name,
            self._frontend.assets.tokenizer,
            request.scope["namespace"],
            options.image_placeholders,
            self._frontend.limits.max_model_len,
            self._frontend.assets.sampling_defaults,
        )
        executor = self._large if len(body) > LARGE_BODY_BYTES else self._small
        return await asyncio.get_running_loop().run_in_executor(
            executor, lambda: then(kind(parse_body(body), context))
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
    dialect = _dialect(request.url.path)
    if isinstance(error, HTTPException):
        return error_response(
            dialect, RequestError(f"{error.detail}: {request.method} {request.url.path}"), error.status_code
        )
    return error_response(dialect, error)


def make_app(frontend: Frontend, options: ServerOptions) -> FastAPI:
    app = FastAPI(openapi_url=None)
    observer = Observer()
    routes = Routes(frontend, options, observer)
    app.add_middleware(KeyCheck, keys=Keys(options.api_keys))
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
