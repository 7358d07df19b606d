"""This module checks a request's API key, and parses its body into JSON that is safe to work with."""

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
EXACT_FIELDS = ("prompt", "cache_salt")  # A lone surrogate is refused in these, and replaced elsewhere.


def key_namespace(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def find_namespace(headers: Headers, namespaces: Sequence[str]) -> str | None:
    """Returns the namespace of the request's API key, or None if it has no valid key."""
    scheme, _, credential = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", "")]
    if scheme.lower() == "bearer":
        offered.append(credential.strip())
    elif scheme.lower() == "basic":  # A browser sends the key as the password, with any user name.
        try:
            offered.append(base64.b64decode(credential).decode().partition(":")[2])
        except ValueError:
            return None
    digests = map(key_namespace, offered)
    matches = [known for digest in digests for known in namespaces if hmac.compare_digest(digest, known)]
    return matches[0] if matches else None


def parse_body(body: bytes | bytearray) -> dict[str, Any]:
    parsed = _load(body)
    if not isinstance(parsed, dict):
        raise RequestError("the request body must be a JSON object")
    has_surrogates = not all(map(_is_unicode, parsed))
    for name, value in parsed.items():
        has_surrogates |= _check_field(name, value)
    mended: dict[str, Any] = map_strings(parsed, whole_characters) if has_surrogates else parsed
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
    """Refuses NaN, infinity and deep nesting, and returns whether the field holds a lone surrogate."""
    has_surrogates = False
    level = [field]
    for depth in range(1, MAX_NESTING + 1):
        deeper: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is str:
                has_surrogates = has_surrogates or not _is_unicode(value)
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
    if has_surrogates and name in EXACT_FIELDS:
        raise RequestError(f"{name} holds a lone surrogate, which is not valid Unicode", name)
    return has_surrogates


def _is_unicode(text: str) -> bool:
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
