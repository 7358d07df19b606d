"""What every request passes first: the key, and JSON that is safe to work with."""

import base64
import hashlib
import hmac
import json
import math
from collections.abc import Sequence
from typing import Any

from starlette.datastructures import Headers

from warmstate.errors import RequestError
from warmstate.frontend.json_size import JsonBudget, load_json
from warmstate.frontend.literals import map_strings, whole_characters

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
TOO_DEEP = f"the request is nested more than {MAX_NESTING} levels deep"
EXACT_FIELDS = ("prompt", "cache_salt")  # elsewhere, half a character is replaced and not refused


def key_namespace(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._namespaces = [key_namespace(key) for key in keys]
        self.are_needed = bool(keys)

    def namespace(self, headers: Headers) -> str | None:
        """None if the request has no valid key."""
        if not self.are_needed:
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


def parse_body(body: bytes | bytearray) -> dict[str, Any]:
    parsed = _load(body)
    if not isinstance(parsed, dict):
        raise RequestError("the request body must be a JSON object")
    has_halves = not all(map(_is_unicode, parsed))
    for name, value in parsed.items():
        has_halves |= _check_field(name, value)
    mended: dict[str, Any] = map_strings(parsed, whole_characters) if has_halves else parsed
    return mended


def _load(body: bytes | bytearray) -> Any:
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        JsonBudget("the request").spend(text)
        return load_json(text)
    except RequestError:
        raise
    except RecursionError:
        raise RequestError(TOO_DEEP) from None
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None


def _check_field(name: str, field: Any) -> bool:
    """Returns whether it holds half of a character."""
    has_halves = False
    level = [field]
    for depth in range(1, MAX_NESTING + 1):
        deeper: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is str:
                has_halves = has_halves or not _is_unicode(value)
            elif kind is float and not math.isfinite(value):
                raise RequestError(f"{name} holds NaN or infinity", name)
            elif kind is list or kind is dict:
                if depth == MAX_NESTING:
                    raise RequestError(TOO_DEEP)
                deeper += value
                if kind is dict:
                    deeper += value.values()
        if not deeper:
            break
        level = deeper
    if has_halves and name in EXACT_FIELDS:
        raise RequestError(f"{name} holds a lone surrogate, which is not valid Unicode", name)
    return has_halves


def _is_unicode(text: str) -> bool:
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
