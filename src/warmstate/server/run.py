"""Serving, and an orderly end."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator

import uvicorn

from warmstate.engine.frontend import Frontend
from warmstate.errors import EngineError
from warmstate.server.app import ServerOptions, make_app
from warmstate.server.connections import http_config
from warmstate.server.listener import cannot_listen

log = logging.getLogger("warmstate")

DRAIN_SECONDS = 10
LAST_WORDS_SECONDS = 1  # for sending the errors of requests that did not finish
EXIT_SECONDS = 25  # the drain, the engine's flush, and a little more


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, frontend: Frontend) -> None:
        super().__init__(config)
        self._service = frontend.service

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # Uvicorn's own raises the signal again at the end, which would cut the flush short.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield

    async def on_tick(self, counter: int) -> bool:
        return self._service.failure is not None or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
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


def serve(listener: socket.socket, frontend: Frontend, options: ServerOptions) -> None:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(2048)
    except OSError as error:  # someone took it while the model was loading
        raise cannot_listen(host, port, error) from error
    config = http_config(make_app(frontend, options))
    log.info("serving %s at http://%s:%d", options.model_name, f"[{host}]" if ":" in host else host, port)
    _Server(config, frontend).run([listener])
    if frontend.service.failure:
        raise EngineError(frontend.service.failure)
