"""What wraps every route: who may ask, and the answer to a failure that nothing else expects."""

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
from warmstate.server.http.guards import Keys
from warmstate.server.http.origins import is_allowed_host, is_foreign
from warmstate.server.page import is_page
from warmstate.server.response_stream import ErrorResponse

log = logging.getLogger("warmstate")


class InvalidKeyError(RequestError):
    code = "invalid_api_key"


class ForeignOriginError(RequestError):
    code = "foreign_origin"


class ForeignHostError(RequestError):
    code = "foreign_host"


def protocol_of(path: str) -> type[Adapter]:
    """For the shape of an error."""
    return Messages if path.startswith("/v1/messages") else ChatCompletions


class AccessCheck:
    def __init__(
        self, app: ASGIApp, keys: Keys, cors_origins: Sequence[str], allowed_hosts: Collection[str]
    ) -> None:
        self._app = app
        self._allowed_hosts = allowed_hosts
        self._cors_origins = cors_origins
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        path = scope["path"]
        headers = Headers(scope=scope)
        if problem := self._origin_problem(scope["method"], headers):
            return ErrorResponse(protocol_of(path), ForeignOriginError(problem), 403)
        host = headers.get("host")  # a browser always sends one
        if host and not self._keys.are_needed and not is_allowed_host(host, self._allowed_hosts):
            problem = f"the Host {host!r} is a public name: it needs --allowed-hosts or --api-key"
            return ErrorResponse(protocol_of(path), ForeignHostError(problem), 403)
        namespace = scope["record"].namespace = self._keys.namespace(headers)
        if namespace is not None or path == "/health":
            return None
        response = ErrorResponse(protocol_of(path), InvalidKeyError("the API key is missing or wrong"), 401)
        response.headers["www-authenticate"] = 'Basic realm="warmstate"' if is_page(path) else "Bearer"
        return response

    def _origin_problem(self, method: str, headers: Headers) -> str | None:
        origin = headers.get("origin")
        if not origin or origin in self._cors_origins or "*" in self._cors_origins:
            return None
        if not is_foreign(origin, headers.get("host", ""), self._allowed_hosts):
            return None
        if not self._keys.are_needed:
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
        except BaseException:  # a panic in Rust is no Exception
            if has_begun:
                raise  # uvicorn logs it, and closes the connection
            log.exception("%s %r failed", scope["method"], scope["path"])
            error = WarmstateError("the server failed on this request; its log has the cause")
            await ErrorResponse(protocol_of(scope["path"]), error, 500)(scope, receive, send)
