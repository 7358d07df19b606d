"""The routes that say how the server is doing."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from warmstate.core.service import Service
from warmstate.errors import RequestError
from warmstate.server.observe.metrics import Observer
from warmstate.server.response_stream import json_response


class StatusRoutes:
    def __init__(
        self,
        service: Service,
        observer: Observer,
        model_name: str,
        shared: bool,
        wait_for_prewarms: Callable[[], None],
    ) -> None:
        """A `shared` server has several keys."""
        self._service = service
        self._observer = observer
        self._model_name = model_name
        self._shared = shared
        self._wait_for_prewarms = wait_for_prewarms
        # The tree is read between steps. Those who wait for it must not take the threads of /health.
        self._waiting_for_engine = ThreadPoolExecutor(2, "warmstate-status")

    def add_to(self, app: FastAPI) -> None:
        app.get("/health")(self.health)
        app.get("/metrics")(self.metrics)
        app.get("/v1/cache")(self.cache)
        app.delete("/v1/cache")(self.clear_cache)

    def health(self) -> Response:
        ready = self._service.ready
        return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)

    def metrics(self) -> Response:
        return Response(self._observer.metrics(self._service.snapshot()), media_type=CONTENT_TYPE_LATEST)

    async def cache(self, request: Request) -> Response:
        namespace = request.scope["record"].namespace
        history = self._observer.histories[namespace]
        choice = request.query_params.get("choice", "0")
        if not (choice.isascii() and choice.isdecimal() and len(choice) < 10):
            raise RequestError("choice must be a whole number", "choice")
        path = history.path(request.query_params.get("request", ""), int(choice))
        status = await asyncio.wrap_future(
            self._waiting_for_engine.submit(self._service.status, f"{namespace}/", self._shared, path)
        )
        if path:
            status["path_tokens"] = len(path.tokens)
        return json_response({"model": self._model_name} | status | history.summary())

    async def clear_cache(self, request: Request) -> Response:
        def clear() -> None:
            self._wait_for_prewarms()  # or one that is on its way would refill the cache
            self._service.clear(f"{request.scope['record'].namespace}/")

        await asyncio.wrap_future(self._waiting_for_engine.submit(clear))
        return await self.cache(request)
