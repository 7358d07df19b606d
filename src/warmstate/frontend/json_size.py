"""JSON is measured before it is parsed, because three bytes of it can become eighty as Python objects."""

import json
from collections.abc import Iterator
from typing import Any

from warmstate.errors import RequestError

MAX_CONTAINERS = 250_000
MAX_VALUES = 1_200_000  # This leaves room for a prompt of a million token ids.
MAX_DIGITS = 400  # No float needs more, and converting digits takes quadratic time.
PIECE_CHARS = 1 << 16


class JsonBudget:
    """A budget limits the total size of all the JSON texts that it is asked to count."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._containers = 0
        self._values = 0

    def spend(self, text: str) -> None:
        for piece in _outside_strings(text):
            opened = piece.count("[") + piece.count("{")
            self._containers += opened
            self._values += opened + piece.count(",") + piece.count(":")
            if self._containers > MAX_CONTAINERS:
                limit = f"{MAX_CONTAINERS:,} arrays and objects"
            elif self._values > MAX_VALUES:
                limit = f"{MAX_VALUES:,} keys and values"
            else:
                continue
            raise RequestError(f"the JSON of {self._subject} is over the limit of {limit}")


def load_json(text: str, strict: bool = True) -> Any:
    return json.loads(text, strict=strict, parse_int=_whole_number)


def _whole_number(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise ValueError(f"a number has more than {MAX_DIGITS} digits")
    return int(digits)


def _outside_strings(text: str) -> Iterator[str]:
    in_string = False
    is_escaped = False  # This is true if the previous piece ended with a backslash.
    for start in range(0, len(text), PIECE_CHARS):
        piece = text[start + is_escaped : start + PIECE_CHARS].replace("\\\\", "")
        is_escaped = piece.endswith("\\")
        parts = piece.replace('\\"', "").split('"')
        yield "".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
