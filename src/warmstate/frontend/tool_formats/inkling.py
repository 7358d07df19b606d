"""A reply of Inkling's is a few messages, each with a tag for its kind. The model writes every header itself.

<|message_model|><|content_thinking|>The file is missing.<|end_message|>
<|message_model|>save<|content_invoke_tool_json|>{"name":"save","args":{"path":"notes.txt"}}<|end_message|>
"""

import re
from collections.abc import Container
from dataclasses import dataclass, field

from warmstate.frontend.grammar.schema_rules import SchemaRules
from warmstate.frontend.literals import dump, dump_canonical
from warmstate.frontend.messages import Json
from warmstate.frontend.tags import (
    INKLING_CALL,
    INKLING_END,
    INKLING_MODEL,
    INKLING_TAGS,
    INKLING_TEXT,
    INKLING_THINKING,
)
from warmstate.frontend.tool_formats.base import ReasoningTags, Tool
from warmstate.frontend.tool_formats.channel_format import NamedHeaders, Part
from warmstate.frontend.tool_formats.json_tags import JsonReader, JsonTags, argument_shapes

REASONING_TAGS = ReasoningTags(
    INKLING_MODEL + INKLING_THINKING,
    closer=INKLING_END,
    padding="",
    after="",
    opened_by_model=True,
    never_holds=(INKLING_MODEL,),
)


class InklingReader(JsonReader):
    argument_keys = ("args", *JsonReader.argument_keys)


@dataclass(frozen=True)
class Inkling(NamedHeaders, JsonTags):
    reasoning_tags: ReasoningTags = field(default=REASONING_TAGS, kw_only=True)

    reader = InklingReader
    opener = INKLING_CALL
    closer = gap = ""
    message_end = text_end = answer_end = between_calls = INKLING_END
    bare_starts = ()
    leftovers = (INKLING_END, "}")
    reasoning_tokens = header_starts = reply_starts = INKLING_TAGS
    text_start = INKLING_MODEL + INKLING_TEXT
    text_start_rule = dump(text_start)
    next_message = INKLING_MODEL
    next_headers = (REASONING_TAGS.opener, text_start)
    header_ends = (INKLING_THINKING, INKLING_TEXT)
    header_words = re.compile(rf"(?:\s*{re.escape(INKLING_MODEL)})*")

    def read_header(self, header: str, ending: str, tools: Container[str]) -> tuple[Part, str]:
        if ending == INKLING_END:  # The model left out the tag for the message's kind.
            return Part.TEXT, header.replace(INKLING_MODEL, "").strip() + ending
        return Part.REASONING if ending == INKLING_THINKING else Part.TEXT, ""

    def call_header(self, name: str) -> str:
        return INKLING_MODEL + name

    def calls_rule(self, several: bool) -> str:
        return f"{super().calls_rule(several)} {dump(INKLING_END)}?"

    def body(self, name: str, arguments: Json) -> str:
        return f"{_before_arguments(name)}{dump_canonical(arguments)}}}"

    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        arguments = schemas.json(argument_shapes(tool, schemas), tool.name, canonical=True)
        return [f'{rule}: {dump(_before_arguments(tool.name))} {rule}_json "}}"', f"{rule}_json: {arguments}"]


def _before_arguments(name: str) -> str:
    return f'{{"name":{dump(name)},"args":'
