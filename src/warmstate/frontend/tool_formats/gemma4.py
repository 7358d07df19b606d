"""Gemma 4 writes reasoning and calls like this. Keys are bare and sorted, and strings have no escapes.

<|channel>thought
The file is missing.
<channel|><|tool_call>call:save{lines:[1,2],path:<|"|>notes.txt<|"|>}<tool_call|>
"""

import re
from dataclasses import dataclass, field
from typing import Any

from warmstate.frontend import tags
from warmstate.frontend.grammar.patterns import text_without
from warmstate.frontend.grammar.schema_rules import SchemaRules
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tags import GEMMA_QUOTE
from warmstate.frontend.tool_formats.base import QUOTING_MARKS, Reading, ReasoningTags, Tool, ToolFormat
from warmstate.frontend.tool_formats.value_reader import BRACKETS, NoCallError, Steps, ValueReader
from warmstate.frontend.tool_formats.value_rules import BARE_KEY, Notation, ValueRules, is_bare

CALL = "call:"
NAME = re.compile(r"[^{(<\n]*")
REASONING_TAGS = ReasoningTags(
    tags.GEMMA_THINK_OPEN,
    "thought",
    tags.GEMMA_THINK_CLOSE,
    after="",
    opened_by_model=True,
    recurs=True,
    never_holds=(tags.GEMMA_CALL_OPEN,),
)


def _quoted(text: str) -> str:
    return f"{dump(GEMMA_QUOTE)} {text} {dump(GEMMA_QUOTE)}"


def _limited(text: str) -> str:
    return _quoted(f"({text} & {text_without(GEMMA_QUOTE)})")


class GemmaNotation(Notation):
    comma = ","
    any_string = _quoted(text_without(GEMMA_QUOTE))

    def scalar_spellings(self, value: Any) -> list[str]:
        if isinstance(value, str):
            return [GEMMA_QUOTE + value + GEMMA_QUOTE]
        return ["None", "null"] if value is None else [dump(value)]

    def key_spellings(self, key: str, is_parameter: bool) -> list[str]:
        quoted = f"{GEMMA_QUOTE}{key}{GEMMA_QUOTE}:"
        return [f"{key}:", quoted] if is_bare(key) else [quoted]

    def any_key(self, is_parameter: bool) -> str:
        return f'(/{BARE_KEY}/ | {self.any_string}) ":"'

    def limited_key(self, text: str) -> str:
        return f'(({text} & /{BARE_KEY}/) | {_limited(text)}) ":"'

    def limited_string(self, text: str, as_json: str, has_pattern: bool) -> tuple[str, list[str]]:
        return _limited(text), []

    def in_order(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower)


class GemmaReader(ValueReader):
    raw_quote = GEMMA_QUOTE
    takes_bare_strings = True

    def _call(self) -> Steps[Reading]:
        name = (yield from self._run(NAME)).strip().removeprefix(CALL)
        opening = yield from self._take("{", "(")
        if not opening:
            raise NoCallError
        # The model sometimes makes up a namespace, as in google:mcp:search.
        self.name = name if name in self._tools else name.rpartition(":")[2].strip()
        arguments = yield from self._arguments(BRACKETS[opening])
        return Reading(self._cursor, arguments)


@dataclass(frozen=True)
class Gemma4(ToolFormat):
    reasoning_tags: ReasoningTags = field(default=REASONING_TAGS, kw_only=True)

    reader = GemmaReader
    opener = tags.GEMMA_CALL_OPEN
    closer = tags.GEMMA_CALL_CLOSE
    gap = ""
    body_start = ""  # The model sometimes leaves out `call:`.
    bare_starts = ()
    leftovers = (closer, "}")
    between_calls = ""
    mentioned_after = QUOTING_MARKS
    reasoning_tokens = (REASONING_TAGS.opener, REASONING_TAGS.closer)
    call_tokens = (closer, GEMMA_QUOTE)
    common_rules = GemmaNotation().common_rules

    def body(self, name: str, arguments: Json) -> str:
        return f"{CALL}{name}{{{GemmaNotation().members(arguments)}}}"

    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        values = ValueRules(rule, GemmaNotation(), schemas)
        arguments = values.arguments(tool.schema, tool.name)
        return [f'{rule}: {dump(f"{CALL}{tool.name}{{")} {arguments} "}}"', *values.rules]

    def loose_rules(self, rule: str, tool: Tool) -> list[str]:
        arguments = "" if tool.takes_nothing else "any_arguments"
        return [f'{rule}: {dump(f"{CALL}{tool.name}{{")} {arguments} "}}" {self.closing_rule}']
