"""How HTTP connections are kept."""

import asyncio
import logging

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from warmstate.system.sockets import UVICORN_LOOP

IDLE_SECONDS = 120
HEADER_SECONDS = 15.0
MAX_HEADER_BYTES = 64 << 10


class _Connection(H11Protocol):
    """Uvicorn times only the silence after a response, and one byte stops that clock."""

    _closing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_clock()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:  # headers, or the rest of a refused body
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
