"""GLM writes a call like this. GLM-4.5 and 4.6 also end a line after the name, each key and each value.

<tool_call>save<arg_key>path</arg_key><arg_value>notes.txt</arg_value></tool_call>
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
from warmstate.frontend.tool_formats.base import QUOTING_MARKS, Reading, ReasoningTags, Tool, ToolFormat
from warmstate.frontend.tool_formats.tagged_reader import TaggedReader
from warmstate.frontend.tool_formats.tagged_values import TaggedValues
from warmstate.frontend.tool_formats.value_reader import NoCallError, Steps

NAME = re.compile(r"[^<\n]*")
REASONING_TAGS = ReasoningTags(padding="", after="")


class GlmReader(TaggedReader):
    key_open = KEY_OPEN
    value_close = VALUE_CLOSE
    arguments_ends = (CALL_CLOSE,)

    def _call(self) -> Steps[Reading]:
        self.name = (yield from self._run(NAME)).strip()
        arguments = yield from self._tagged_arguments()
        return Reading(self._cursor, arguments)

    def _tagged_key(self) -> Steps[str]:
        key = (yield from self._run(NAME)).strip()
        if not ((yield from self._take(KEY_CLOSE)) and (yield from self._take(VALUE_OPEN))):
            raise NoCallError
        return key

    def _opens_value(self) -> Steps[bool]:
        if not (yield from self._sees(KEY_CLOSE)):
            return False
        self._cursor += len(KEY_CLOSE)
        return bool((yield from self._take(VALUE_OPEN)))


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
        return self._values.loose_rules(
            rule, tool, tool.name + self.line_end, self.closing_rule, (CALL_CLOSE,)
        )

    @property
    def between_calls(self) -> str:
        return self.line_end
