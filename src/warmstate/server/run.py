"""The listening socket, and an orderly end."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator

import uvicorn

from warmstate.engine.frontend import Frontend
from warmstate.errors import WarmstateError
from warmstate.server.app import ServerOptions, make_app

log = logging.getLogger("warmstate")

DRAIN_SECONDS = 10


def bind(host: str, port: int) -> socket.socket:
    """Done before the model loads, so that a busy port fails at once.

    Connections are refused until it serves.
    """
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, OverflowError) as error:
        raise _cannot_listen(host, port, error) from error
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> WarmstateError:
    return WarmstateError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', None) or error}")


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

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("shutting down: running requests have %d s to finish", DRAIN_SECONDS)
        draining = asyncio.ensure_future(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=DRAIN_SECONDS)
        await asyncio.to_thread(self._service.close)  # those left get an error that says why
        await draining


def serve(listener: socket.socket, frontend: Frontend, options: ServerOptions) -> None:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(2048)
    except OSError as error:  # someone took it while the model was loading
        raise _cannot_listen(host, port, error) from error
    config = uvicorn.Config(
        make_app(frontend, options),
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=120,
        timeout_graceful_shutdown=DRAIN_SECONDS + 5,
    )
    log.info("serving %s at http://%s:%d", options.model_name, f"[{host}]" if ":" in host else host, port)
    _Server(config, frontend).run([listener])
