"""Which callers may use a server that has no key. Any web page can make a browser post to it."""

from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

WEB_SCHEMES = ("http", "https", "ftp", "ipfs", "ipns")  # any other is that of an installed program
PRIVATE_DOMAINS = (".local", ".internal", ".lan", ".home.arpa")  # not in the public DNS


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
