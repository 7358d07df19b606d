"""What every request passes first: the key, the body's size, and JSON that is safe to work with."""

import base64
import hashlib
import hmac
import json
import math
from collections.abc import Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request

from warmstate.chat.literals import map_strings, whole_characters
from warmstate.errors import RequestError

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_CHOICES = 16
EXACT_FIELDS = ("prompt", "cache_salt")  # elsewhere, half a character is replaced and not refused


class TooLargeError(RequestError):
    code = "request_too_large"


def key_namespace(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._namespaces = [key_namespace(key) for key in keys]

    def namespace(self, headers: Headers) -> str | None:
        """None if the request has no valid key."""
        if not self._namespaces:
            return ""
        scheme, _, credential = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), credential.strip() if scheme.lower() == "bearer" else ""]
        if (
            scheme.lower() == "basic"
        ):  # how a browser can send one: any user name, and the key as the password
            try:
                offered.append(base64.b64decode(credential).decode().partition(":")[2])
            except ValueError:
                return None
        digests = [key_namespace(key) for key in offered]
        matches = [
            known for digest in digests for known in self._namespaces if hmac.compare_digest(digest, known)
        ]
        return matches[0] if matches else None


async def read_body(request: Request) -> bytes:
    too_large = TooLargeError(f"the request body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def parse_body(body: bytes) -> dict[str, Any]:
    too_deep = RequestError(f"the request is nested more than {MAX_NESTING} levels deep")
    try:
        parsed = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise RequestError("the request body must be a JSON object")
    pending: list[tuple[str, Any, int]] = [(name, value, 1) for name, value in parsed.items()]
    has_halves = not all(map(_is_unicode, parsed))
    while pending:
        name, value, depth = pending.pop()
        if isinstance(value, float) and not math.isfinite(value):
            raise RequestError(f"{name} holds NaN or infinity", name)
        if isinstance(value, str) and not value.isascii() and not _is_unicode(value):
            has_halves = True
            if name in EXACT_FIELDS:
                raise RequestError(f"{name} holds a lone surrogate, which is not valid Unicode", name)
        if isinstance(value, dict | list):
            if depth >= MAX_NESTING:
                raise too_deep
            members = [*value, *value.values()] if isinstance(value, dict) else value
            pending += [(name, member, depth + 1) for member in members if not isinstance(member, int)]
    mended: dict[str, Any] = map_strings(parsed, whole_characters) if has_halves else parsed
    return mended


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
