"""LFM2 and LFM2.5 write their calls as a Python list, in which JSON's words and quotes are accepted too.

<|tool_call_start|>[save(path='notes.txt', force=True), close()]<|tool_call_end|>
"""

import re
from dataclasses import dataclass, field
from typing import Any

from warmstate.frontend.grammar.patterns import ANY_TEXT
from warmstate.frontend.grammar.schema_rules import SchemaRules
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tags import LIST_CLOSE, LIST_OPEN
from warmstate.frontend.tool_formats.base import QUOTING_MARKS, ListToolFormat, Reading, ReasoningTags, Tool
from warmstate.frontend.tool_formats.value_reader import AFTER_STRING, WORD, NoCallError, Steps, ValueReader
from warmstate.frontend.tool_formats.value_rules import BARE_KEY, Notation, ValueRules, is_bare

NAME = re.compile(r"[^(\[\]{<\n]*")
REASONING_TAGS = ReasoningTags(padding="", after="", opened_by_model=True)
STRING_QUOTES = ("'", '"')
_PLAIN_KEY = r"""/'[^'\\\x00-\x1f]*'|"[^"\\\x00-\x1f]*"/"""


def _between(quote: str, escapes: bool) -> str:
    """Returns a pattern for a string's text, with the unescaped quotes that `ValueReader` keeps in one.

    Without those, a model that writes 'print('a')' would have to end its value at the second quote.
    """
    escape = r"|\\(?s:.)" if escapes else ""
    in_word = f"{WORD}(?:{quote}{WORD})+"
    text = rf"(?:[^{quote}\\]{escape}|{in_word})"
    quoted = rf"{quote}(?:(?:[^{AFTER_STRING}{quote}\\]{escape}|{in_word}){text}*)?{quote}"
    sign = rf"[[\x00-\x7f]&&[^0-9A-Za-z{quote}\\]]"
    return f"(?:{text}|{sign}(?:{quoted}{sign})+)*(?:(?:{sign}{quoted})+)?"


def escaped(text: str) -> str:
    """Returns the text as it is written between single quotes."""
    return text.replace("\\", "\\\\").replace("'", "\\'")


class PythonNotation(Notation):
    comma = ", "
    any_string = f"/{'|'.join(each + _between(each, escapes=True) + each for each in STRING_QUOTES)}/"

    def scalar_spellings(self, value: Any) -> list[str]:
        if isinstance(value, str):
            # Grammars count and match the characters of a string with escapes only in JSON's form.
            single = f"'{escaped(value)}'"
            return [single, dump(value)] if escaped(value) == value else [dump(value), single]
        return list(dict.fromkeys([repr(value), dump(value)]))

    def key_spellings(self, key: str, is_parameter: bool) -> list[str]:
        if not is_parameter:
            return [f"{dump(key)}: ", f"'{escaped(key)}': "]
        return [f"{key}="] if is_bare(key) else [f"{dump(key)}="]

    def any_key(self, is_parameter: bool) -> str:
        return f'/{BARE_KEY}/ "="' if is_parameter else f'{_PLAIN_KEY} ": "'

    def limited_key(self, text: str) -> str:
        return f'{_PLAIN_KEY} ": " & (/["\']/ {text} /["\']: /)'

    def limited_string(self, text: str, as_json: str, has_pattern: bool) -> tuple[str, list[str]]:
        # llguidance's lexer cannot follow inner quotes, a pattern and a length at once.
        single = r"[^'\\]*" if has_pattern else _between("'", escapes=False)
        return f""" "'" ({text} & /{single}/) "'" """, [as_json]


class PythonReader(ValueReader):
    """This reads one call of the list, and says whether another follows."""

    def _call(self) -> Steps[Reading]:
        yield from self._take("[")
        yield from self._take()  # This only skips whitespace.
        name = (yield from self._run(NAME)).strip()
        if not (yield from self._take("(")):
            raise NoCallError
        self.name = name
        arguments = yield from self._arguments(")")
        has_comma = bool((yield from self._take(",")))
        is_last = (yield from self._take("]")) or (yield from self._sees("<"))
        if is_last or self._cursor == len(self._text):
            return Reading(self._cursor, arguments)
        if not has_comma:  # The bracket was inside a string whose quotes were not escaped.
            raise NoCallError
        return Reading(self._cursor, arguments, goes_on=True)


@dataclass(frozen=True)
class Pythonic(ListToolFormat):
    reasoning_tags: ReasoningTags = field(default=REASONING_TAGS, kw_only=True)

    reader = PythonReader
    opener = LIST_OPEN
    closer = LIST_CLOSE
    leftovers = (LIST_CLOSE, "]")
    mentioned_after = QUOTING_MARKS
    call_tokens = (LIST_CLOSE,)
    common_rules = PythonNotation().common_rules

    def item(self, name: str, arguments: Json) -> str:
        return f"{name}({PythonNotation().members(arguments, is_parameter=True)})"

    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        values = ValueRules(rule, PythonNotation(), schemas)
        arguments = values.arguments(tool.schema, tool.name)
        return [f'{rule}: {dump(f"{tool.name}(")} {arguments} ")"', *values.rules]

    def loose_rules(self, rule: str, tool: Tool) -> list[str]:
        header, empty = dump(f"{tool.name}("), f'")" {self.closing_rule}'
        if tool.takes_nothing:
            return [f"{rule}: {header} {empty}"]
        # Only the reader can say where a string ends, so this only keeps the reply from ending inside one.
        return [
            f"{rule}: {header} ({empty} | ANY_PARAMETER {rule}_rest)",
            f"{rule}_rest[lazy]: /{ANY_TEXT}/ {dump(self.closer)}",
        ]
