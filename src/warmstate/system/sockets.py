"""A listening socket: its options, and the event loop that accepts from it."""

import asyncio
import socket
import sys
from typing import Any

if sys.platform == "win32":
    CLIENT_IS_GONE = (64, 1236, 10053, 10054, 10057)  # Windows' codes for reset, aborted and not connected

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
    """Before `bind`. A server can then follow another at once, but not share its port."""
    if sys.platform == "win32":  # which allows the first anyway, and where SO_REUSEADDR allows the second
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
    else:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def limit_unsent(listener: socket.socket, size_bytes: int) -> None:
    """For each connection that it accepts."""
    if sys.platform == "win32":  # this counts what is on its way too, so it must be larger
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * size_bytes)
    else:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, size_bytes)
