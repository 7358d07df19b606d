"""The calls of LFM2 and LFM2.5: a Python list, in which JSON's words and quotes are as good as Python's.

<|tool_call_start|>[save(path='notes.txt', force=True), close()]<|tool_call_end|>
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warmstate.chat.dialects.base import QUOTING_MARKS, CallReader, Dialect, Reading, Tool
from warmstate.chat.dialects.thoughts import Thoughts
from warmstate.chat.dialects.value_reader import SPACE, NoCallError, Steps, ValueReader
from warmstate.chat.dialects.value_rules import BARE_KEY, Notation, ValueRules, is_bare
from warmstate.chat.literals import dump
from warmstate.chat.messages import Json
from warmstate.chat.schema_rules import SchemaRules
from warmstate.chat.tags import LIST_CLOSE, LIST_OPEN

NAME = re.compile(r"[^(\[\]{<\n]*")
THOUGHTS = Thoughts(padding="", after="", opened_by_model=True)
_PLAIN_KEY = r"""/'[^'\\\x00-\x1f]*'|"[^"\\\x00-\x1f]*"/"""


def escaped(text: str) -> str:
    """As it stands between single quotes."""
    return text.replace("\\", "\\\\").replace("'", "\\'")


class PythonNotation(Notation):
    comma = ", "
    any_string = r"""/(?s:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")/"""

    def spellings(self, value: Any) -> list[str]:
        if isinstance(value, str):
            # Grammars count and match the characters of a string with escapes only in JSON's form.
            single = f"'{escaped(value)}'"
            return [single, dump(value)] if escaped(value) == value else [dump(value), single]
        if isinstance(value, dict):
            return [f"{{{self.members(value)}}}"]
        if isinstance(value, list):
            return [self.items(value)]
        return list(dict.fromkeys([repr(value), dump(value)]))

    def key_spellings(self, key: str, is_parameter: bool) -> list[str]:
        if not is_parameter:
            return [f"{dump(key)}: ", f"'{escaped(key)}': "]
        return [f"{key}="] if is_bare(key) else [f"{dump(key)}="]

    def any_key(self, is_parameter: bool) -> str:
        return f'/{BARE_KEY}/ "="' if is_parameter else f'{_PLAIN_KEY} ": "'

    def limited_key(self, text: str) -> str:
        return f'{_PLAIN_KEY} ": " & (/["\']/ {text} /["\']: /)'

    def limited_string(self, text: str, as_json: str) -> tuple[str, list[str]]:
        return rf""" "'" ({text} & /[^'\\]*/) "'" """, [as_json]


@dataclass(frozen=True)
class Pythonic(Dialect):
    thoughts: Thoughts = field(default=THOUGHTS, kw_only=True)

    opener = LIST_OPEN
    closer = LIST_CLOSE
    gap = ""
    body_start = ""  # the list's brackets are sometimes left out
    bare_starts = ()
    leftovers = (LIST_CLOSE, "]")
    mentioned_after = QUOTING_MARKS
    call_tags = (LIST_CLOSE,)

    def body(self, name: str, arguments: Json) -> str:
        return self.listing([(name, arguments)])

    def listing(self, calls: list[tuple[str, Json]]) -> str:
        written = (f"{name}({PythonNotation().members(each, is_parameter=True)})" for name, each in calls)
        return f"[{', '.join(written)}]"

    def alone(self, body: str) -> str:
        return f"[{body[: body.rfind(')') + 1].removeprefix('[')}]{self.closer}"

    def reader(self, tools: Mapping[str, Tool], start: int, closes_at_once: bool) -> CallReader:
        return PythonReader(tools, start, self.closer)

    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        values = ValueRules(rule, PythonNotation(), schemas)
        arguments = values.arguments(tool.schema, tool.name)
        return [f'{rule}: {dump(f"{tool.name}(")} {arguments} ")"', *values.rules]

    def loose_rules(self, rule: str, tool: Tool) -> list[str]:
        arguments = "" if tool.takes_nothing else "any_arguments"
        return [f'{rule}: {dump(f"{tool.name}(")} {arguments} ")"']

    @property
    def common_rules(self) -> list[str]:
        return PythonNotation().common_rules

    @property
    def closing_rule(self) -> str:
        return ""  # the list is closed, and not each call

    def call_rule(self, any_tool: str, several: bool) -> str:
        more = f'(", " {any_tool})*' if several else ""
        return f'"[" {any_tool} {more} {dump("]" + self.closer)}'

    def calls_rule(self, several: bool) -> str:
        return f"{dump(self.opener)} call"


class PythonReader(ValueReader):
    """Reads one call of the list, and says whether another follows."""

    def _call(self) -> Steps[Reading]:
        yield from self._take("[")
        yield from self._run(SPACE)
        name = (yield from self._run(NAME)).strip()
        if not (yield from self._take("(")):
            raise NoCallError
        self.name = name
        arguments = yield from self._arguments(")")
        has_comma = bool((yield from self._take(",")))
        is_last = (yield from self._take("]")) or (yield from self._sees(self._closer))
        if is_last or self._cursor == len(self._text):
            return Reading(self._cursor, arguments)
        if not has_comma:  # the bracket was in a string, whose quotes were not escaped
            raise NoCallError
        return Reading(self._cursor, arguments, goes_on=True)
