"""The listening socket."""

import socket

from warmstate.errors import WarmstateError

UNSENT_BYTES = 16 << 10


def bind(host: str, port: int) -> socket.socket:
    """Done before the model loads, so that a busy port fails at once.

    Connections are refused until it serves.
    """
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Otherwise the system takes megabytes of a stream before we learn that nobody reads it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        listener.bind(address)
    except (OSError, OverflowError) as error:
        raise cannot_listen(host, port, error) from error
    return listener


def cannot_listen(host: str, port: int, error: Exception) -> WarmstateError:
    return WarmstateError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', None) or error}")
