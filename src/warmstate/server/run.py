"""This module runs the HTTP server, from before the model loads until an orderly shutdown."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import uvicorn
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from warmstate.errors import EngineError
from warmstate.server.http.connections import http_config
from warmstate.server.http.origins import with_cors
from warmstate.server.observe.request_log import RequestLog
from warmstate.system.process import STOP_SIGNALS
from warmstate.system.progress import Stage

if TYPE_CHECKING:
    from warmstate.server.models.pool import ModelPool

log = logging.getLogger("warmstate")

DRAIN_SECONDS = 10
LAST_ERRORS_SECONDS = 1  # Unfinished requests have this long to send their errors.
EXIT_SECONDS = 25  # This covers the drain, the engine's flush, and a little more.
SIGNAL_SECONDS = 0.5  # The main thread polls, since a signal that reaches another thread does not wake it.
RETRY_SECONDS = "2"


class HttpServer(uvicorn.Server):
    """Runs on a thread of its own, so that it answers while the main thread loads the model."""

    def __init__(self, listener: socket.socket, stage: Stage, cors_origins: Sequence[str]) -> None:
        super().__init__(http_config(self._dispatch))
        self._stage = stage
        self._app: ASGIApp = RequestLog(with_cors(self._answer_loading, cors_origins))
        self._pool: ModelPool | None = None
        self._thread = threading.Thread(
            target=self.run, args=[[listener]], name="warmstate-http", daemon=True
        )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Shuts down in order, and waits until that is done."""
        self.should_exit = True
        self._thread.join()

    def take_requests(self, app: ASGIApp, pool: "ModelPool") -> None:
        """Switches to the real routes. Only the main thread may call this, since it sets signal handlers."""
        for number in STOP_SIGNALS:
            signal.signal(number, self.handle_exit)
        self._pool = pool
        self._app = app

    def wait(self) -> None:
        """Blocks until a signal stops the server, and raises an error if anything else does."""
        while self._thread.is_alive():
            self._thread.join(SIGNAL_SECONDS)
        failure = self._pool.failure if self._pool else None
        if failure or not self.should_exit:
            raise EngineError(failure or "the HTTP server has stopped")

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _answer_loading(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers 503 while the model loads. This needs no API key, so a stage must name no file."""
        stage = self._stage.text
        message = f"Loading model: {stage}"
        headers = {"retry-after": RETRY_SECONDS}
        response: Response
        if scope["path"] == "/":
            response = PlainTextResponse(message, 503, headers | {"refresh": RETRY_SECONDS})
        else:  # Clients of llama-server, OpenAI and Anthropic all read this as an error.
            error = {"message": message, "type": "unavailable_error", "code": 503}
            body = {"type": "error", "error": error, "status": "loading", "stage": stage}
            response = JSONResponse(body, 503, headers)
        scope["record"].end("refused" if scope["method"] == "POST" else "finished", f"503, {message}")
        await response(scope, receive, send)

    async def on_tick(self, counter: int) -> bool:
        if self._pool:
            self._pool.advance()  # This unloads the models whose time is up.
        return bool(self._pool and self._pool.failure) or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._pool is None:  # The model did not load.
            return
        last_resort = threading.Timer(EXIT_SECONDS, _exit_now)
        last_resort.daemon = True
        last_resort.start()
        wait = f": running requests have {DRAIN_SECONDS} s to finish" if self.server_state.tasks else ""
        log.info("shutting down%s", wait)
        draining = asyncio.ensure_future(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=DRAIN_SECONDS)
        await self._pool.stop()  # Requests that are left get an error that says why.
        await asyncio.wait([draining], timeout=LAST_ERRORS_SECONDS)
        for connection in list(self.server_state.connections):  # Their clients neither read nor send.
            connection.transport.abort()
        await draining


def _exit_now() -> None:
    """Exits without cleaning up. The cache folder survives a kill, and the worker ends with this process."""
    log.error("still not shut down after %d s: exiting at once", EXIT_SECONDS)
    os._exit(1)
