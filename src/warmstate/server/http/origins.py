"""This module decides which web pages may use the server, and under which host names.

Any page can make a browser post to the server. The owner of a public name can also point it at this machine
(DNS rebinding). The browser then lets that page read the answers, and sends no `Origin` with a GET.
"""

import re
from collections.abc import Collection, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from warmstate.errors import WarmstateError

WEB_SCHEMES = ("http", "https", "ftp", "ipfs", "ipns")  # Any other scheme belongs to an installed program.
PRIVATE_DOMAINS = (".local", ".internal", ".lan", ".home.arpa", ".localdomain")  # Public DNS lacks these.
DEFAULT_PORTS = {"http": ":80", "https": ":443"}
HOST = re.compile(r"(?:\[([0-9a-f:.]+)(?:%[\w.%-]+)?\]|([a-z0-9_.-]+?)\.?)(?::[0-9]*)?")
ANY_HOST = "*"


def read_origin(text: str) -> str:
    """Converts an origin as people write it to the form in which a browser sends it."""
    if text == "*":
        return text
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.:\[\]-]+)/?", text.lower())
    if not found:
        wanted = "* or origins like https://example.com:8443, with no path"
        raise WarmstateError(f"--cors-origins takes {wanted}, not {text!r}")
    scheme, host = found.groups()
    return f"{scheme}://{host.removesuffix(DEFAULT_PORTS.get(scheme, ''))}"


def read_host(text: str) -> str:
    name = host_name(text)
    if name is None:
        raise WarmstateError(f"--allowed-hosts takes * or whole names like llm.example.com, not {text!r}")
    return name


def host_name(text: str) -> str | None:
    """Returns the bare name in a flag's value, which may have a scheme and a port."""
    return text if text == ANY_HOST else _bare_name(text.rpartition("://")[2].removesuffix("/"))


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),  # The vendors' clients add many of their own.
        allow_private_network=True,
        expose_headers=("retry-after",),
    )


def is_allowed_host(host: str, allowed: Collection[str]) -> bool:
    """Returns whether a `Host` header holds an allowed name, or one that no stranger can point here."""
    name = _bare_name(host)
    if ANY_HOST in allowed or name in allowed:
        return True
    return name is not None and (_is_this_machine(name) or _is_private(name))


def is_foreign(origin: str, host: str, allowed_hosts: Collection[str]) -> bool:
    """Returns whether a page is a stranger's, from the values of the headers `Origin` and `Host`."""
    try:
        parts = urlsplit(origin)
    except ValueError:
        return True
    if not parts.scheme:  # Any page can send "null" from a sandboxed frame.
        return True
    if parts.scheme not in WEB_SCHEMES:
        return False
    name = (parts.hostname or "").removesuffix(".")
    if _is_this_machine(name):
        return False
    # The same host is not enough: the owner of a public name can point it at this server.
    return not (parts.netloc.lower() == host.lower() and (_is_private(name) or name in allowed_hosts))


def _is_this_machine(name: str) -> bool:
    if address := _address(name):
        return address.is_loopback or address.is_unspecified
    return name == "localhost" or name.endswith(".localhost")


def _bare_name(host: str) -> str | None:
    """Returns the name or address without its port, brackets or last dot, or None if it is malformed."""
    found = HOST.fullmatch(host.lower())
    return found and (found[1] or found[2])


def _is_private(name: str) -> bool:
    return _address(name) is not None or "." not in name or name.endswith(PRIVATE_DOMAINS)


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None
