"""Ends a number whose digits would go on for ever. llguidance's rules for JSON numbers have no such bound."""

import math
import re

import numpy as np
from numpy.typing import NDArray

MAX_NUMBER_CHARS = 40  # any integer of 128 bits fits
RECENT_BYTES = 512  # of a reply, in which a number's start is looked for
OPEN_NUMBER = re.compile(rb"[\s:=,\[(](-?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]*)?)\Z")
DIGITS = re.compile(rb"[0-9]+")


class NumberLimit:
    def __init__(self, tokens: list[bytes]) -> None:
        self._letter = tokens.index(b"x")
        self._digits = {token: found[0] for token, text in enumerate(tokens) if (found := DIGITS.match(text))}

    def narrow(self, mask: NDArray[np.int32], recent: bytes) -> NDArray[np.int32]:
        """Removes the digits that would make the number too long or infinite, if the grammar allows more."""
        number = OPEN_NUMBER.search(recent)
        if number is None:
            return mask
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
        if allowed[self._letter]:  # the digits are part of a string or a thought
            return mask
        for token, digits in self._digits.items():
            longer = number[1] + digits
            if len(longer) > MAX_NUMBER_CHARS or math.isinf(float(longer)):
                allowed[token] = 0
        return np.packbits(allowed, bitorder="little").view(np.int32) if allowed.any() else mask
