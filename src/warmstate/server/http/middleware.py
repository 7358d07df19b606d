"""This middleware wraps every route. It checks who may ask, and answers unexpected failures with a 500."""

import asyncio
import logging
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmstate.errors import RequestError, WarmstateError
from warmstate.protocols.adapter import Adapter
from warmstate.protocols.anthropic import Messages
from warmstate.protocols.chat_completions import ChatCompletions
from warmstate.protocols.ollama import OllamaChat
from warmstate.server.http.guards import find_namespace, key_namespace
from warmstate.server.http.origins import is_allowed_host, is_foreign
from warmstate.server.observe.request_log import HEALTH_PATHS
from warmstate.server.response_stream import ErrorResponse

log = logging.getLogger("warmstate")


def protocol_of(path: str) -> type[Adapter]:
    """Returns the protocol in whose form an error on this path is written."""
    if path.startswith("/api/"):
        return OllamaChat
    return Messages if path.startswith("/v1/messages") else ChatCompletions


def _refusal(path: str, status: int, code: str, problem: str) -> Response:
    return ErrorResponse(protocol_of(path), RequestError(problem, code=code), status)


class AccessCheck:
    def __init__(
        self, app: ASGIApp, keys: Sequence[str], cors_origins: Sequence[str], allowed_hosts: Collection[str]
    ) -> None:
        self._app = app
        self._namespaces = [key_namespace(key) for key in keys]
        self._cors_origins = cors_origins
        self._allowed_hosts = allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._check(scope) or self._app)(scope, receive, send)

    def _check(self, scope: Scope) -> Response | None:
        """Notes the caller's namespace, and returns a refusal if the caller may not ask."""
        path, headers = scope["path"], Headers(scope=scope)
        if problem := self._origin_problem(scope["method"], headers):
            return _refusal(path, 403, "foreign_origin", problem)
        host = headers.get("host")  # A browser always sends one.
        if host and not self._namespaces and not is_allowed_host(host, self._allowed_hosts):
            problem = f"the Host {host!r} is a public name: it needs --allowed-hosts or --api-key"
            return _refusal(path, 403, "foreign_host", problem)
        scope["record"].namespace = find_namespace(headers, self._namespaces) if self._namespaces else ""
        if scope["record"].namespace is not None or path in HEALTH_PATHS:
            return None
        response = _refusal(path, 401, "invalid_api_key", "the API key is missing or wrong")
        is_page = path == "/" or path.startswith("/static/")
        response.headers["www-authenticate"] = 'Basic realm="warmstate"' if is_page else "Bearer"
        return response

    def _origin_problem(self, method: str, headers: Headers) -> str | None:
        origin = headers.get("origin")
        if not origin or origin in self._cors_origins or "*" in self._cors_origins:
            return None
        if not is_foreign(origin, headers.get("host", ""), self._allowed_hosts):
            return None
        if not self._namespaces:
            return (
                f"a web page at {origin} may use this server only if --cors-origins names it; "
                "the server's own page under a public name needs --allowed-hosts or --api-key"
            )
        # A browser adds the password that it remembers to any page's form, but asks first before JSON.
        is_remembered = headers.get("authorization", "").lower().startswith("basic")
        is_json = headers.get("content-type", "").lower().startswith("application/json")
        if method == "POST" and is_remembered and not is_json:
            return f"a web page at {origin} must send its request as application/json"
        return None


class FailureReport:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def note(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await self._app(scope, receive, note)
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # A panic in Rust is not an Exception.
            if has_begun:
                raise  # Uvicorn logs it, and closes the connection.
            log.exception("%s %r failed", scope["method"], scope["path"])
            error = WarmstateError("the server failed on this request; its log has the cause")
            await ErrorResponse(protocol_of(scope["path"]), error, 500)(scope, receive, send)
