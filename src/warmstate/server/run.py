"""Serving, from before the model loads to an orderly end."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from warmstate.errors import EngineError
from warmstate.server.http.connections import http_config
from warmstate.server.http.origins import with_cors
from warmstate.server.loading import Loading
from warmstate.server.observe.request_log import RequestLog
from warmstate.system.process import STOP_SIGNALS
from warmstate.system.progress import Stage

if TYPE_CHECKING:
    from warmstate.core.service import Service

log = logging.getLogger("warmstate")

DRAIN_SECONDS = 10
LAST_WORDS_SECONDS = 1  # for sending the errors of requests that did not finish
EXIT_SECONDS = 25  # the drain, the engine's flush, and a little more
SIGNAL_SECONDS = 0.5  # a signal that reaches another thread does not wake this one


class HttpServer(uvicorn.Server):
    """On a thread of its own, so that it answers while the main thread loads the model."""

    def __init__(self, listener: socket.socket, stage: Stage, cors_origins: Sequence[str]) -> None:
        super().__init__(http_config(self._dispatch))
        self._app: ASGIApp = RequestLog(with_cors(Loading(stage), cors_origins))
        self._service: Service | None = None
        self._thread = threading.Thread(
            target=self.run, args=([listener],), name="warmstate-http", daemon=True
        )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.should_exit = True
        self._thread.join()

    def take_requests(self, app: ASGIApp, service: "Service") -> None:
        """From the main thread."""
        for number in STOP_SIGNALS:
            signal.signal(number, self.handle_exit)
        self._service = service
        self._app = app

    def wait(self) -> None:
        """Until a signal has ended the server."""
        while self._thread.is_alive():
            self._thread.join(SIGNAL_SECONDS)
        failure = self._service.failure if self._service else None
        if failure or not self.should_exit:
            raise EngineError(failure or "the HTTP server has stopped")

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def on_tick(self, counter: int) -> bool:
        return bool(self._service and self._service.failure) or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._service is None:  # the model did not load
            return
        last_resort = threading.Timer(EXIT_SECONDS, _exit_now)
        last_resort.daemon = True
        last_resort.start()
        log.info("shutting down: running requests have %d s to finish", DRAIN_SECONDS)
        draining = asyncio.ensure_future(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=DRAIN_SECONDS)
        await asyncio.to_thread(self._service.close)  # those left get an error that says why
        await asyncio.wait([draining], timeout=LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):  # their clients neither read nor send
            connection.transport.abort()
        await draining


def _exit_now() -> None:
    """The cache folder is safe against a kill, and the worker ends with this process."""
    log.error("still not shut down after %d s: exiting at once", EXIT_SECONDS)
    os._exit(1)
