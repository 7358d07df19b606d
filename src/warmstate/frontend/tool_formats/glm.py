"""GLM writes a call like this. GLM-4.5 and 4.6 also end a line after the name, each key and each value.

<tool_call>save<arg_key>path</arg_key><arg_value>notes.txt</arg_value></tool_call>

Nothing is quoted or escaped, so a value ends only at a closing tag that another key or the call's end
follows. An argument that a value quotes is skipped whole.
"""

import re
from dataclasses import dataclass, field

from warmstate.frontend.grammar.patterns import ANY_TEXT
from warmstate.frontend.grammar.schema_rules import SchemaRules
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tags import (
    CALL_CLOSE,
    CALL_OPEN,
    GLM_TAGS,
    KEY_CLOSE,
    KEY_OPEN,
    VALUE_CLOSE,
    VALUE_OPEN,
)
from warmstate.frontend.tool_formats.arguments import Unquoted
from warmstate.frontend.tool_formats.base import QUOTING_MARKS, Reading, ReasoningTags, Tool, ToolFormat
from warmstate.frontend.tool_formats.tagged_values import ANY_KEY, TaggedValues
from warmstate.frontend.tool_formats.value_reader import NoCallError, Send, Steps, ValueReader

NAME = re.compile(r"[^<\n]*")
PLAIN_TEXT = re.compile(r"[^<]*")
REASONING_TAGS = ReasoningTags(padding="", after="")


class GlmReader(ValueReader):
    def _call(self) -> Steps[Reading]:
        self.name = (yield from self._run(NAME)).strip()
        tool = self._tools.get(self.name)
        if tool is None:
            raise NoCallError
        arguments: Json = {}
        while (yield from self._take(KEY_OPEN)):
            key = (yield from self._run(NAME)).strip()
            if key in arguments or not (
                (yield from self._take(KEY_CLOSE)) and (yield from self._take(VALUE_OPEN))
            ):
                raise NoCallError
            self._begin_member(key)
            is_string = {choice.type for choice in tool.parameter(key)} == {"string"}
            self.json += '"' * is_string
            text = yield from self._tagged_value(tool, self._send if is_string else None)
            arguments[key] = tool.typed(key, Unquoted(text))
            self.json += '"' if is_string else dump(arguments[key])
        if not (yield from self._ends_arguments()):
            raise NoCallError
        return Reading(self._cursor, arguments)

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
            elif (yield from self._take(VALUE_CLOSE)):
                if (yield from self._ends_arguments()) or (yield from self._sees(KEY_OPEN)):
                    if not quoted:
                        return self._text[start:end]
                    quoted -= 1
            elif (yield from self._take(KEY_CLOSE)):
                # A strict tool's grammar knows no quotes, and ends the value at the first closing tag.
                quoted += bool((yield from self._take(VALUE_OPEN))) and not tool.strict
            else:
                self._cursor += 1

    def _ends_arguments(self) -> Steps[bool]:
        """Skips whitespace, and tells whether the call's closing tag follows, or the reply's end."""
        yield from self._take()
        return (yield from self._sees(CALL_CLOSE)) or self._cursor == len(self._text)


@dataclass(frozen=True)
class Glm(ToolFormat):
    line_end: str = ""  # This follows the name, each key and each call.
    after_value: str = ""
    reasoning_tags: ReasoningTags = field(default=REASONING_TAGS, kw_only=True)

    reader = GlmReader
    opener = CALL_OPEN
    closer = CALL_CLOSE
    gap = ""
    body_start = ""
    bare_starts = ()
    leftovers = (CALL_CLOSE,)
    mentioned_after = QUOTING_MARKS
    call_tokens = GLM_TAGS

    @property
    def _values(self) -> TaggedValues:
        key_end = KEY_CLOSE + self.line_end + VALUE_OPEN
        return TaggedValues(KEY_OPEN, key_end, VALUE_CLOSE, self.after_value, any_string=f"/{ANY_TEXT}/")

    def body(self, name: str, arguments: Json) -> str:
        return name + self.line_end + self._values.write(arguments)

    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        arguments, rules = self._values.rules(rule, tool, schemas)
        return [f"{rule}: {dump(tool.name + self.line_end)} {arguments}", *rules]

    def loose_rules(self, rule: str, tool: Tool) -> list[str]:
        name = dump(tool.name + self.line_end)
        if tool.takes_nothing:
            return [f"{rule}: {name} {self.closing_rule}"]
        # Only the reader can say where a value ends, so this only keeps the reply from ending inside one.
        first_key = f"{dump(KEY_OPEN)} {ANY_KEY} {dump(self._values.key_end)}"
        return [
            f"{rule}: {name} ({self.closing_rule} | {first_key} {rule}_rest /{ANY_TEXT}/)",
            f"{rule}_rest[lazy]: /{ANY_TEXT}/ {self.closing_rule}",
        ]

    def calls_rule(self, several: bool) -> str:
        call = f"{dump(self.opener)} call"
        return f"{call} ({dump(self.line_end)} {call})*" if several else call
