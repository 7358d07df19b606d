"""A reply in Muse Glimmer's ATEM format is a few messages, each to a recipient: `self`, `user` or a tool.

 to=self<|message|>The file is missing.<|eom|><|start|>assistant to=save<|message|><atem:function_calls>
<atem:invoke name="save">
<atem:parameter name="path">notes.txt</atem:parameter>
</atem:invoke>
</atem:function_calls>
"""

import re
from collections.abc import Container
from dataclasses import dataclass, field

from warmstate.frontend.grammar.patterns import ANY_TEXT
from warmstate.frontend.grammar.schema_rules import SchemaRules
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tags import END_OF_MESSAGE, MESSAGE, START
from warmstate.frontend.tool_formats.base import Reading, ReasoningTags, Tool
from warmstate.frontend.tool_formats.channel_format import NamedHeaders, Part
from warmstate.frontend.tool_formats.harmony import NEXT_MESSAGE, read_recipient
from warmstate.frontend.tool_formats.tagged_reader import TaggedReader
from warmstate.frontend.tool_formats.tagged_values import TaggedValues
from warmstate.frontend.tool_formats.value_reader import NoCallError, Steps

CALLS_OPEN, CALLS_CLOSE = "<atem:function_calls>", "</atem:function_calls>"
INVOKE_OPEN, INVOKE_CLOSE = "<atem:invoke", "</atem:invoke>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<atem:parameter", "</atem:parameter>"
VALUES = TaggedValues(
    f'{PARAMETER_OPEN} name="',
    '">',
    PARAMETER_CLOSE,
    "\n",
    any_string=f"/{ANY_TEXT}/",
    any_key=r'/[^<>"\n]{1,256}/',
)
INSIDE_TAG = re.compile(r"[^<>\n]*")
NAME_ATTRIBUTE = re.compile(r"""\s+name\s*=\s*(["']?)(.*)\1\s*""")
REASONING_TAGS = ReasoningTags(
    f" to=self{MESSAGE}",
    closer=END_OF_MESSAGE,
    padding="",
    after=NEXT_MESSAGE,
    opened_by_model=True,
    never_holds=(START,),
    efforts=("low", "medium", "high", "xhigh"),
)


class AtemReader(TaggedReader):
    key_open = PARAMETER_OPEN
    value_close = PARAMETER_CLOSE
    arguments_ends = (INVOKE_CLOSE, CALLS_CLOSE, END_OF_MESSAGE)
    closes_last_value = f"\n{INVOKE_CLOSE}\n{CALLS_CLOSE}"

    def _call(self) -> Steps[Reading]:
        yield from self._take(INVOKE_OPEN)
        name = yield from self._tagged_key()
        # The prompt lists each tool as a namespace, so the model may put one before the name.
        self.name = name if name in self._tools else name.rpartition(".")[2]
        arguments = yield from self._tagged_arguments()
        while (yield from self._take(INVOKE_CLOSE)):
            pass
        return Reading(self._cursor, arguments, goes_on=(yield from self._sees(INVOKE_OPEN)))

    def _tagged_key(self) -> Steps[str]:
        attribute = NAME_ATTRIBUTE.fullmatch((yield from self._run(INSIDE_TAG)))
        if attribute is None or not (yield from self._take(">")):
            raise NoCallError
        return attribute[2]

    def _opens_value(self) -> Steps[bool]:
        return (yield from self._sees(VALUES.key_start))


@dataclass(frozen=True)
class Atem(NamedHeaders):
    reasoning_tags: ReasoningTags = field(default=REASONING_TAGS, kw_only=True)

    reader = AtemReader
    opener = CALLS_OPEN
    closer = CALLS_CLOSE
    gap = list_start = "\n"
    body_start = INVOKE_OPEN
    bare_starts = (INVOKE_OPEN,)
    leftovers = (CALLS_CLOSE, END_OF_MESSAGE)
    reasoning_tokens = (START, MESSAGE, END_OF_MESSAGE)
    text_start = f" to=user{MESSAGE}"
    text_start_rule = dump(text_start)
    text_end = between_calls = END_OF_MESSAGE + NEXT_MESSAGE
    message_end = END_OF_MESSAGE
    next_message = NEXT_MESSAGE
    next_headers = (NEXT_MESSAGE,)
    header_starts = (START, END_OF_MESSAGE)
    reply_starts = (*reasoning_tokens, "to=", CALLS_OPEN)
    header_ends = (MESSAGE,)
    header_words = re.compile(rf"(?:\s*(?:{re.escape(START)}(?:assistant)?|to=(?:self|user)\b))*")

    def read_header(self, header: str, ending: str, tools: Container[str]) -> tuple[Part, str]:
        recipient = read_recipient(header) or "user"
        if ending == END_OF_MESSAGE:  # This header has no message.
            return Part.HEADER, ""
        if recipient == "self":
            return Part.REASONING, ""
        return Part.TEXT if recipient == "user" and recipient not in tools else Part.CALL, ""

    def call_header(self, name: str) -> str:
        return f" to={name}{MESSAGE}"

    def body(self, name: str, arguments: Json) -> str:
        return _invoke(name) + VALUES.write(arguments) + INVOKE_CLOSE

    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        arguments, rules = VALUES.rules(rule, tool, schemas)
        return [f"{rule}: {dump(_invoke(tool.name))} {arguments} {dump(INVOKE_CLOSE)}", *rules]

    def loose_rules(self, rule: str, tool: Tool) -> list[str]:
        empty = f"{dump(INVOKE_CLOSE)} {self.closing_rule}"
        return VALUES.loose_rules(rule, tool, _invoke(tool.name), empty, (INVOKE_CLOSE, CALLS_CLOSE))


def _invoke(name: str) -> str:
    return f'{INVOKE_OPEN} name="{name}">\n'
