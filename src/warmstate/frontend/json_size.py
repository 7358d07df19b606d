"""Measures JSON before it is parsed: as Python objects, three bytes of it can take eighty."""

import json
from collections.abc import Iterator
from typing import Any

from warmstate.errors import RequestError

MAX_CONTAINERS = 250_000
MAX_VALUES = 1_200_000  # room for a prompt of a million token ids
MAX_DIGITS = 400  # more than a float holds. Converting them takes quadratic time
PIECE_CHARS = 1 << 16


class JsonBudget:
    """One allowance for all the texts that are loaded through it."""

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
                raise self._refusal(f"{MAX_CONTAINERS:,} arrays and objects")
            if self._values > MAX_VALUES:
                raise self._refusal(f"{MAX_VALUES:,} keys and values")

    def _refusal(self, limit: str) -> RequestError:
        return RequestError(f"the JSON of {self._subject} is over the limit of {limit}")


def load_json(text: str, strict: bool = True) -> Any:
    return json.loads(text, strict=strict, parse_int=_whole_number)


def _whole_number(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise ValueError(f"a number has more than {MAX_DIGITS} digits")
    return int(digits)


def _outside_strings(text: str) -> Iterator[str]:
    in_string = False
    is_escaped = False  # the piece before ended with a backslash
    for start in range(0, len(text), PIECE_CHARS):
        piece = text[start + is_escaped : start + PIECE_CHARS].replace("\\\\", "")
        is_escaped = piece.endswith("\\")
        parts = piece.replace('\\"', "").split('"')
        yield "".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
