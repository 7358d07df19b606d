"""This module reads calls whose arguments are nested values, in Gemma's notation, in Python's or in JSON.

The reader is a recursive descent that pauses wherever the text runs out, so chunking makes no difference.
"""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from warmstate.frontend.literals import MAX_DEPTH, dump, whole_characters
from warmstate.frontend.messages import Json
from warmstate.frontend.tool_formats.arguments import Unquoted, allows_text
from warmstate.frontend.tool_formats.base import CallReader, Finish, Reading, Tool

T = TypeVar("T")
Steps = Generator[None, None, T]
Send = Callable[[str], None]

QUOTES = ("'''", '"""', "'", '"')
BRACKETS = {"{": "}", "[": "]", "(": ")"}
NULLS = ("null", "None")
BOOLEANS = ("true", "false", "True", "False")
SPACE = re.compile(r"\s*")
BARE_KEY = re.compile(r"[^:=,{}\[\]()<\n]*")
BARE_VALUE = re.compile(r"[^,{}\[\]()<\n]*")
NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
UNESCAPED = re.compile(r"""[^\\'"]*""")
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", **{each: each for each in "\\'\"/"}}
NUMBERED_ESCAPE = re.compile(
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    r"|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}"
)
LONGEST_ESCAPE = 12
# These two are patterns for Python's `re` and for Lark alike.
WORD = r"[^\x00-\x2f:-@\[-`{-\x7f]"  # This is a letter, a digit or anything beyond ASCII.
AFTER_STRING = r" \t\r\n,:)\]}<"  # These characters may follow a closing quote.


class NoCallError(ValueError):
    """The text has left the form of a call."""


class ValueReader(CallReader):
    raw_quote: ClassVar[str | None] = None  # Nothing is escaped in a string between these quotes.
    takes_bare_strings: ClassVar[bool] = False

    def __init__(self, tools: dict[str, Tool], start: int, closer: str, closes_at_once: bool) -> None:
        super().__init__(tools, start, closer, closes_at_once)
        self._quotes = (self.raw_quote, *QUOTES) if self.raw_quote else QUOTES
        self._text = ""
        self._has_stopped = False
        self._steps = self._call()
        self._whole: Reading | None = None

    @abstractmethod
    def _call(self) -> Steps[Reading]:
        """Sets the name, and reads up to the closing tag."""

    def read(self, text: str, finish: Finish) -> Reading | None:
        self._text = text
        self._has_stopped = finish is Finish.STOPPED
        try:
            if self._whole is None:
                next(self._steps)
                return None
        except StopIteration as finished:
            self._whole = finished.value
        except ValueError:
            return Reading(self._cursor, None)
        whole = self._whole
        assert whole is not None
        if whole.goes_on:
            return whole
        closed = self._closed(text, whole.end, None, finish)
        return closed and replace(whole, end=closed.end)

    def _arguments(self, closing: str) -> Steps[Json]:
        """Reads members up to a closing bracket. Strings stream as they come, and other values when whole."""
        tool = self._tools.get(self.name or "")
        if tool is None:
            raise NoCallError
        arguments: Json = {}
        while (yield from self._has_more(closing, bool(arguments), is_outermost=True)):
            key = yield from self._key()
            if key in arguments:
                raise NoCallError
            self._begin_member(key)
            if allows_text(tool.parameter(key)) and (quote := (yield from self._take(*self._quotes))):
                self.json += '"'
                arguments[key] = yield from self._string(quote, self._send)
                self.json += '"'
            else:
                arguments[key] = tool.typed(key, (yield from self._value(MAX_DEPTH - 1)))
                self.json += dump(arguments[key])
        return arguments

    def _send(self, piece: str) -> None:
        self.json += dump(piece)[1:-1]

    def _has_more(self, closing: str, has_some: bool, is_outermost: bool = False) -> Steps[bool]:
        """Consumes a comma or the closing bracket, which may be missing before the call's closing tag."""
        is_parted = not has_some or bool((yield from self._take(",")))
        if (yield from self._take(closing)):
            return False
        may_close = is_outermost and self._closer
        if may_close and ((yield from self._sees(self._closer)) or (yield from self._sees("</"))):
            self.repaired = True
            return False
        if not is_parted:
            raise NoCallError
        return True

    def _key(self) -> Steps[str]:
        quote = yield from self._take(*self._quotes)
        key = (yield from self._string(quote)) if quote else (yield from self._run(BARE_KEY)).strip()
        if not (quote or key) or not (yield from self._take(":", "=")):
            raise NoCallError
        return key

    def _value(self, depth: int) -> Steps[Any]:
        if depth == 0:
            raise NoCallError
        opening = yield from self._take(*self._quotes, *BRACKETS)
        if opening == "{":
            members: Json = {}
            while (yield from self._has_more("}", bool(members))):
                key = yield from self._key()
                members[key] = yield from self._value(depth - 1)
            return members
        if opening in BRACKETS:
            items: list[Any] = []
            while (yield from self._has_more(BRACKETS[opening], bool(items))):
                items.append((yield from self._value(depth - 1)))
            return items
        if opening:
            return (yield from self._string(opening))
        word = (yield from self._run(BARE_VALUE)).strip()
        if word in NULLS:
            return None
        if NUMBER.fullmatch(word):
            is_value = math.isfinite(float(word))
        else:
            is_value = word in BOOLEANS or (self.takes_bare_strings and bool(word))
        if not is_value:
            raise NoCallError
        return Unquoted(word)

    def _string(self, quote: str, send: Send | None = None) -> Steps[str]:
        pieces: list[str] = []

        def add(piece: str) -> None:
            pieces.append(piece)
            if send:
                send(piece)

        read = self._raw_string if quote == self.raw_quote else self._quoted_string
        yield from read(quote, add)
        return "".join(pieces)

    def _raw_string(self, quote: str, add: Send) -> Steps[None]:
        while (end := self._text.find(quote, self._cursor)) < 0:
            unsure = self._text.find(quote[0], max(self._cursor, len(self._text) - len(quote) + 1))
            add(self._advance_to(unsure if unsure >= 0 else len(self._text)))
            yield
        add(self._advance_to(end))
        self._cursor += len(quote)

    def _quoted_string(self, quote: str, add: Send) -> Steps[None]:
        """Reads a string in which a model may not have escaped its quotes. An inner pair of them is kept."""
        awaits_partner = False
        while True:
            add(self._advance_over(UNESCAPED))
            if self._cursor == len(self._text):
                yield
            elif self._text[self._cursor] == "\\":
                add((yield from self._escape()))
            elif not (yield from self._sees(quote)):
                add(self._advance_to(self._cursor + 1))
            else:
                before = self._text[self._cursor - 1]
                after = (yield from self._peek(len(quote) + 1))[len(quote) :]
                self._cursor += len(quote)
                follows_word, precedes_word = (bool(re.match(WORD, each)) for each in (before, after))
                if not (follows_word and precedes_word):  # A quote inside a word is an apostrophe.
                    may_close = awaits_partner or follows_word or re.match(rf"[{AFTER_STRING}]|\Z", after)
                    opens = precedes_word or not may_close
                    if not (opens or awaits_partner):
                        return
                    awaits_partner = opens
                add(quote)

    def _escape(self) -> Steps[str]:
        """Reads an escape. An unknown one, as in a regex or a Windows path, keeps its backslash."""
        letter = (yield from self._peek(2))[1:]
        if letter in ESCAPES:
            self._cursor += 2
            return ESCAPES[letter]
        ahead = (yield from self._peek(LONGEST_ESCAPE)) if letter in ("u", "U", "x") else ""
        if numbered := NUMBERED_ESCAPE.match(ahead):
            self._cursor += numbered.end()
            return whole_characters(numbered[0].encode().decode("unicode_escape"))
        return self._advance_to(self._cursor + 1)

    def _take(self, *options: str) -> Steps[str]:
        """Consumes whitespace and the first option that is there, and returns that option or ""."""
        yield from self._run(SPACE)
        for option in options:
            if (yield from self._sees(option)):
                return self._advance_to(self._cursor + len(option))
        return ""

    def _sees(self, wanted: str) -> Steps[bool]:
        while not self._has_stopped:
            ahead = self._text[self._cursor : self._cursor + len(wanted)]
            if ahead == wanted or not wanted.startswith(ahead):
                break
            yield
        return self._text.startswith(wanted, self._cursor)

    def _peek(self, count: int) -> Steps[str]:
        while len(self._text) < self._cursor + count and not self._has_stopped:
            yield
        return self._text[self._cursor : self._cursor + count]

    def _run(self, characters: re.Pattern[str]) -> Steps[str]:
        """Consumes and returns the longest run of these characters."""
        start = self._cursor
        self._advance_over(characters)
        while self._cursor == len(self._text) and not self._has_stopped:
            yield
            self._advance_over(characters)
        return self._text[start : self._cursor]

    def _advance_over(self, characters: re.Pattern[str]) -> str:
        run = characters.match(self._text, self._cursor)
        assert run is not None
        return self._advance_to(run.end())

    def _advance_to(self, end: int) -> str:
        start, self._cursor = self._cursor, end
        return self._text[start:end]
