"""The commands that talk to a running server share these flags and this client."""

import argparse
import contextlib
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, Self
from urllib.parse import urlsplit

from warmstate.cli.flags import Group
from warmstate.errors import RequestError, WarmstateError

THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")
RECOVERABLE_STATUSES = (400, 413, 429, 503)  # A chat can go on after these.


def add_server_flags(add: Group) -> None:
    add("--url URL", "the server's address (default: http://127.0.0.1:PORT)")
    add("--port PORT", "the port of a server on this machine", type=int, default=8000)
    add("--api-key KEY", "the server's API key; of several, the first is used", action="append")


@dataclass(frozen=True)
class Remote:
    url: str
    key: str

    @classmethod
    def of(cls, arguments: argparse.Namespace, url: str | None = None) -> Self:
        url = url or arguments.url
        if not url and not 0 < arguments.port < 65536:
            cause = (
                "with port 0 the server takes any free port"
                if not arguments.port
                else "there is no such port"
            )
            raise WarmstateError(f"{cause}: give --port or --url the address that the server's log shows")
        url = (url or f"http://127.0.0.1:{arguments.port}").rstrip("/").removesuffix("/v1")
        return cls(url, arguments.api_key[0] if arguments.api_key else "")

    @contextlib.contextmanager
    def open(self, path: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        """Yields the response. The server's refusals and a lost connection become our own errors."""
        try:
            headers = {"content-type": "application/json", "authorization": f"Bearer {self.key}"}
            data = None if body is None else json.dumps(body).encode()
            is_local = urlsplit(self.url).hostname in THIS_MACHINE  # No proxy could reach it, or should try.
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
            with opener.open(urllib.request.Request(self.url + path, data, headers)) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise _refusal(error) from error
        except WarmstateError:
            raise
        except (OSError, ValueError, HTTPException) as error:
            raise WarmstateError(
                f"no server answers at {self.url}: {getattr(error, 'reason', error)}"
            ) from error

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with self.open(path, body) as response:
            return json.load(response)

    def default_model(self) -> str | None:
        """Returns the first model that generates text, or None if the server does not say now."""
        with contextlib.suppress(WarmstateError, LookupError, TypeError):
            models = self.ask("/api/tags")["models"]
            return next((str(each["name"]) for each in models if "completion" in each["capabilities"]), None)
        return None


def _refusal(error: urllib.error.HTTPError) -> WarmstateError:
    try:
        details = json.load(error)["error"]
        message, code = (
            (details, None) if isinstance(details, str) else (details["message"], details.get("code"))
        )
    except (ValueError, LookupError, TypeError):
        message, code = f"status {error.code}", None
    if error.code in RECOVERABLE_STATUSES:
        return RequestError(str(message), code=code)
    return WarmstateError(str(message))
