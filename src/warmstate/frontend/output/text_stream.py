"""These classes follow a reply's text a token at a time: its characters, its stops and its Markdown."""

import codecs
import re
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # The import is slow, and the process that writes grammars has no use for it.
    from warmstate.frontend.tokenizer import Tokenizer

FENCE = re.compile(r"\s*(?:```[^`]*|~~~.*)\Z")


class TextStream:
    def __init__(self, tokenizer: "Tokenizer", hidden: frozenset[int] | None = None) -> None:
        self._tokenizer = tokenizer
        self._hidden = tokenizer.hidden if hidden is None else hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def in_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, token: int | None, final: bool = False) -> str:
        data = b""
        if token is not None and token not in self._hidden:
            data = self._tokenizer.token_bytes(token)
        return self._decoder.decode(data, final)


class StopStrings:
    """This ends the text at a stop string, and holds back what may be the start of one."""

    def __init__(self, stops: tuple[str, ...], included: bool = False) -> None:
        self.stopped_by: str | None = None
        self._stops, self._included = stops, included
        self._held = ""

    def push(self, text: str, final: bool = False) -> str:
        text, self._held = self._held + text, ""
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            position, self.stopped_by = min(found)
            return text[: position + len(self.stopped_by)] if self._included else text[:position]
        kept = 0 if final else max((partial_suffix(text, stop) for stop in self._stops), default=0)
        self._held = text[len(text) - kept :]
        return text[: len(text) - kept]


@dataclass(frozen=True)
class LineLimits:
    """An editor sets these limits to get no more than the block that its cursor is in. 0 is no limit."""

    indent: int = 0  # Each line after the first must be indented this far.
    seconds: float = 0.0  # The reply ends at the first line break this long after its first token.


class LineStops:
    def __init__(self, limits: LineLimits) -> None:
        self.has_stopped = False
        self._limits = limits
        self._deadline: float | None = None
        self._missing_indent = 0

    def push(self, text: str) -> str:
        self._deadline = self._deadline or time.monotonic() + self._limits.seconds
        for position, character in enumerate(text):
            if self._missing_indent and character not in " \t":
                self.has_stopped = True
                return text[:position]
            self._missing_indent = max(0, self._missing_indent - 1)
            if character == "\n":
                self._missing_indent = self._limits.indent
                if self._limits.seconds and time.monotonic() > self._deadline:
                    self.has_stopped = True
                    return text[: position + 1]
        return text


class MarkdownState(NamedTuple):
    """This tells whether the text so far ends in Markdown code, where tags are quoted and not meant."""

    line: str = ""
    fenced: bool = False

    def after(self, text: str) -> "MarkdownState":
        *lines, line = (self.line + text).split("\n")
        fences = sum(FENCE.match(each) is not None for each in lines)
        return MarkdownState(line, self.fenced != (fences % 2 == 1))

    @property
    def in_code(self) -> bool:
        return self.fenced or self.line.count("`") % 2 == 1


def partial_suffix(text: str, marker: str) -> int:
    """Returns how many of the text's last characters could be the start of the marker."""
    return next((n for n in range(min(len(text), len(marker) - 1), 0, -1) if text.endswith(marker[:n])), 0)
