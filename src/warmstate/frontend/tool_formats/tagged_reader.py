"""This module reads the calls of GLM and Muse Glimmer, in which each value stands bare between two tags.

Nothing is quoted or escaped, so a value ends only at a closing tag that another key or the call's end
follows. An argument that a value quotes is skipped whole.
"""

import re
from abc import abstractmethod
from typing import ClassVar

from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tool_formats.arguments import Unquoted
from warmstate.frontend.tool_formats.base import Tool
from warmstate.frontend.tool_formats.value_reader import NoCallError, Send, Steps, ValueReader

PLAIN_TEXT = re.compile(r"[^<\n]*")


class TaggedReader(ValueReader):
    key_open: ClassVar[str]
    value_close: ClassVar[str]
    arguments_ends: ClassVar[tuple[str, ...]]  # Any of these tags may follow the last value.
    closes_last_value: ClassVar[str] = ""  # If the reply ends with this, the last value needs no closing tag.

    @abstractmethod
    def _tagged_key(self) -> Steps[str]:
        """Reads from just after `key_open` to the start of the value, and returns the key."""

    @abstractmethod
    def _opens_value(self) -> Steps[bool]:
        """Tells whether the tags before a value are at the cursor, and may consume them."""

    def _tagged_arguments(self) -> Steps[Json]:
        tool = self._tools.get(self.name or "")
        if tool is None:
            raise NoCallError
        arguments: Json = {}
        while (yield from self._take(self.key_open)):
            key = yield from self._tagged_key()
            if key in arguments:
                raise NoCallError
            self._begin_member(key)
            is_string = {choice.type for choice in tool.parameter(key)} == {"string"}
            self.json += '"' * is_string
            text = yield from self._tagged_value(tool, self._send if is_string else None)
            arguments[key] = tool.typed(key, Unquoted(text))
            self.json += '"' if is_string else dump(arguments[key])
        if not (yield from self._ends_arguments()):
            raise NoCallError
        return arguments

    def _tagged_value(self, tool: Tool, send: Send | None) -> Steps[str]:
        start = sent = self._cursor
        quoted = 0  # The value has opened so many arguments of its own.
        while True:
            self._advance_over(PLAIN_TEXT)
            end = self._cursor
            if send:
                send(self._text[sent:end])
                sent = end
            if end == len(self._text):
                yield
            elif (yield from self._sees(self.value_close)):
                self._cursor += len(self.value_close)
                if (yield from self._ends_arguments()) or (yield from self._sees(self.key_open)):
                    if not quoted:
                        return self._text[start:end]
                    quoted -= 1
            elif (yield from self._ends_unclosed_value(start)):
                self.repaired = True
                return self._text[start:end]
            else:
                # A strict tool's grammar knows no quotes, and ends the value at the first closing tag.
                quoted += (yield from self._opens_value()) and not tool.strict
                self._cursor = max(self._cursor, end + 1)

    def _ends_unclosed_value(self, start: int) -> Steps[bool]:
        """Tells whether only the call's closing tags are left, after a value with no argument's tags."""
        tail = self.closes_last_value
        if not (tail and (yield from self._sees(tail)) and (yield from self._peek(len(tail) + 1)) == tail):
            return False
        return not any(tag in self._text[start:] for tag in (self.key_open, self.value_close))

    def _ends_arguments(self) -> Steps[bool]:
        """Skips whitespace, and tells whether a tag that ends the arguments follows, or the reply's end."""
        yield from self._take()
        for tag in self.arguments_ends:
            if (yield from self._sees(tag)):
                return True
        return self._cursor == len(self._text)
