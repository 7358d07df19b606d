"""The routes that say how the server is doing."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from warmstate.engine.jobs import Service
from warmstate.server.exchange import json_response
from warmstate.server.observer import Observer

PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:"
)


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
        app.api_route("/", methods=["GET", "HEAD"])(self.page)

    def health(self) -> Response:
        ready = self._service.ready
        return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)

    def metrics(self) -> Response:
        return Response(self._observer.metrics(self._service.snapshot()), media_type=CONTENT_TYPE_LATEST)

    async def cache(self, request: Request) -> Response:
        namespace = request.scope["namespace"]
        status = await asyncio.wrap_future(
            self._waiting_for_engine.submit(self._service.status, f"{namespace}/", self._shared)
        )
        return json_response({"model": self._model_name} | status | self._observer.summary(namespace))

    async def clear_cache(self, request: Request) -> Response:
        def clear() -> None:
            self._wait_for_prewarms()  # or one that is on its way would refill the cache
            self._service.clear(f"{request.scope['namespace']}/")

        await asyncio.wrap_future(self._waiting_for_engine.submit(clear))
        return await self.cache(request)

    def page(self) -> Response:
        html = files("warmstate.server").joinpath("static/index.html").read_bytes()
        return Response(html, media_type="text/html", headers={"content-security-policy": PAGE_POLICY})
