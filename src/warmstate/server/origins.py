"""Which web pages may use the server. Any page can make a browser post to it."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from warmstate.errors import WarmstateError

WEB_SCHEMES = ("http", "https", "ftp", "ipfs", "ipns")  # any other is that of an installed program
PRIVATE_DOMAINS = (".local", ".internal", ".lan", ".home.arpa")  # not in the public DNS
DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def read_origin(text: str) -> str:
    """From how people write one, to how a browser sends it."""
    if text == "*":
        return text
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.:\[\]-]+)/?", text.lower())
    if not found:
        raise WarmstateError(
            f"--cors-origins takes * or origins like https://example.com:8443, with no path, not {text!r}"
        )
    scheme, host = found.groups()
    return f"{scheme}://{host.removesuffix(DEFAULT_PORTS.get(scheme, ''))}"


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),  # the vendors' clients add many of their own
        allow_private_network=True,
        expose_headers=("retry-after",),
    )


def is_foreign(origin: str, host: str) -> bool:
    """Takes the values of the two headers."""
    try:
        parts = urlsplit(origin)
    except ValueError:
        return True
    if not parts.scheme:  # "null", which any page can send from a sandboxed frame
        return True
    if parts.scheme not in WEB_SCHEMES:
        return False
    name = parts.hostname or ""
    if _is_this_machine(name):
        return False
    # The same host is not enough: the owner of a public name can point it at this server.
    return not (parts.netloc.lower() == host.lower() and _is_private(name))


def _is_this_machine(name: str) -> bool:
    if address := _address(name):
        return address.is_loopback or address.is_unspecified
    return name == "localhost" or name.endswith(".localhost")


def _is_private(name: str) -> bool:
    return _address(name) is not None or "." not in name or name.endswith(PRIVATE_DOMAINS)


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None
