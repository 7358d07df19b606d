"""This module sets a listening socket's options, and picks the event loop that accepts from it."""

import asyncio
import socket
import sys
from typing import Any

if sys.platform == "win32":
    CLIENT_IS_GONE = (64, 1236, 10053, 10054, 10057)  # These mean reset, aborted or not connected.

    class _Proactor(asyncio.IocpProactor):
        """asyncio would close the listener for good if a client left before it was accepted."""

        def accept(self, listener: socket.socket) -> "asyncio.Future[Any]":
            return asyncio.ensure_future(self._accept_next(listener))

        async def _accept_next(self, listener: socket.socket) -> Any:
            while True:
                try:
                    return await super().accept(listener)
                except OSError as error:
                    if error.winerror not in CLIENT_IS_GONE:
                        raise

    def new_loop() -> asyncio.AbstractEventLoop:
        return asyncio.ProactorEventLoop(_Proactor())

    UVICORN_LOOP = f"{__name__}:new_loop"
else:
    UVICORN_LOOP = "auto"


def own_address(listener: socket.socket) -> None:
    """Lets a server follow another on a port at once, but not share it. Call this before `bind`."""
    if sys.platform == "win32":  # Windows allows the first anyway, and its SO_REUSEADDR allows the second.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
    else:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def limit_unsent(listener: socket.socket, size_bytes: int) -> None:
    """Bounds the bytes that wait to be sent on each connection that the listener accepts."""
    if sys.platform == "win32":  # This option also counts bytes in flight, so it must be larger.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * size_bytes)
    else:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, size_bytes)
