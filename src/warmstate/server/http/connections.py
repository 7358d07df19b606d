"""This module opens the listening socket, and sets the limits of HTTP connections."""

import asyncio
import logging
import socket

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from warmstate.errors import WarmstateError
from warmstate.system.sockets import UVICORN_LOOP, limit_unsent, own_address

IDLE_SECONDS = 120
HEADER_SECONDS = 15.0
MAX_HEADER_BYTES = 64 << 10
UNSENT_BYTES = 16 << 10


def listen(host: str, port: int) -> socket.socket:
    """Opens the port. This happens before the model loads, so that a busy port fails at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        own_address(listener)
        # Otherwise the system takes megabytes of a stream before we learn that nobody reads it.
        limit_unsent(listener, UNSENT_BYTES)
        listener.bind(address)
        listener.listen()
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise WarmstateError(f"cannot listen on {host} port {port}: {cause}") from error
    return listener


class _Connection(H11Protocol):
    """Adds a deadline for headers. Uvicorn times only idle connections, and one byte stops that clock."""

    _closing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_clock()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:  # This is a header or a refused body.
            self._start_clock()

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle is not None and not self.cycle.response_complete:
            self._stop_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_clock()
        super().connection_lost(exc)

    def _start_clock(self) -> None:
        if self._closing is None:
            self._closing = self.loop.call_later(HEADER_SECONDS, self.transport.close)

    def _stop_clock(self) -> None:
        if self._closing is not None:
            self._closing.cancel()
            self._closing = None


def http_config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=_Connection,
        loop=UVICORN_LOOP,
        ws="none",
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        interface="asgi3",
        log_level=max(logging.WARNING, logging.getLogger("warmstate").getEffectiveLevel()),
        lifespan="off",
        timeout_keep_alive=IDLE_SECONDS,
    )
