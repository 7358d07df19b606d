"""Options of a listening socket."""

import socket
import sys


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
