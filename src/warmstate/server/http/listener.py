"""The listening socket."""

import socket

from warmstate.errors import WarmstateError
from warmstate.system.sockets import limit_unsent, own_address

UNSENT_BYTES = 16 << 10


def listen(host: str, port: int) -> socket.socket:
    """Done before the model loads, so that a busy port fails at once."""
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
