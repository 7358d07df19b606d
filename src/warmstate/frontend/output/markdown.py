"""Follows a reply's Markdown, to tell the markup that it quotes from the markup that it means."""

import re
from typing import NamedTuple

FENCE = re.compile(r"\s*(?:```[^`]*|~~~.*)\Z")


class Place(NamedTuple):
    line: str = ""  # so far
    fenced: bool = False

    def after(self, text: str) -> "Place":
        *lines, line = (self.line + text).split("\n")
        fences = sum(FENCE.match(each) is not None for each in lines)
        return Place(line, self.fenced != (fences % 2 == 1))

    @property
    def in_code(self) -> bool:
        return self.fenced or self.line.count("`") % 2 == 1
