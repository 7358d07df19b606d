"""A reply in gpt-oss's harmony format is a few messages with headers.

<|channel|>analysis<|message|>The file is missing.<|end|>
<|start|>assistant<|channel|>commentary to=functions.save <|constrain|>json<|message|>{"path": "notes.txt"}

The recipient may also stand before the channel, as the template writes it. A call here is all that follows
`to=functions`. The dot is not part of that, since it shares a token with the start of the name.
"""

import re
from collections.abc import Container
from dataclasses import dataclass, field

from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tags import CHANNEL, CONSTRAIN, END, HARMONY_TAGS, MESSAGE, START
from warmstate.frontend.tool_formats.base import Reading, ReasoningTags
from warmstate.frontend.tool_formats.channel_format import ChannelFormat, Part
from warmstate.frontend.tool_formats.named_json import ANY_ARGUMENTS_RULE, NamedJson
from warmstate.frontend.tool_formats.value_reader import NoCallError, Steps, ValueReader

NEXT_MESSAGE = f"{START}assistant"
PREAMBLE = f"{CHANNEL}commentary{MESSAGE}"
REASONING_TAGS = ReasoningTags(
    f"{CHANNEL}analysis{MESSAGE}",
    closer=END,
    padding="",
    after=NEXT_MESSAGE,
    opened_by_model=True,
    never_holds=(START, CHANNEL),
    efforts=("low", "medium", "high"),
)
CHANNEL_RULE = f'{dump(CHANNEL)} ("commentary" | "analysis")'
CONTENT_TYPE_RULE = f'(" " | " "? {dump(CONSTRAIN)} " "?) ("json" | "code")'
UP_TO_TAG = re.compile(r"[^<{\n]*")
CONTENT_TYPE = re.compile(r"\s+(?:json|code)\Z")
CHANNELS = ("analysis", "commentary", "final")
CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*({'|'.join(CHANNELS)})")
RECIPIENT = re.compile(r"\bto=([^\s<]+)")
HEADER_TAG = rf"<\|(?:start|channel|constrain)\|>(?:\s*(?:assistant|json|{'|'.join(CHANNELS)}))?"


def read_recipient(header: str) -> str | None:
    return next((name for name in RECIPIENT.findall(header) if name != "assistant"), None)


class HarmonyReader(ValueReader):
    def _call(self) -> Steps[Reading]:
        yield from self._take(".")
        name = (yield from self._run(UP_TO_TAG)).strip()
        self.name = name if name in self._tools else CONTENT_TYPE.sub("", name)
        while (yield from self._take(CHANNEL, CONSTRAIN)):  # These come in any order, and some twice.
            yield from self._run(UP_TO_TAG)
        has_message = yield from self._take(MESSAGE)
        if (yield from self._take("{")):
            arguments = yield from self._arguments("}")
            return Reading(self._cursor, arguments)
        tool = self._tools.get(self.name)
        if has_message and tool and tool.takes_nothing and self._cursor == len(self._text):
            return Reading(self._cursor, {})
        raise NoCallError


@dataclass(frozen=True)
class Harmony(ChannelFormat, NamedJson):
    reasoning_tags: ReasoningTags = field(default=REASONING_TAGS, kw_only=True)

    reader = HarmonyReader
    opener = "to=functions"
    body_start = "."
    reasoning_tokens = HARMONY_TAGS
    common_rules = (
        f"HEADER_END: ({CHANNEL_RULE})? ({CONTENT_TYPE_RULE})? {dump(MESSAGE)}",
        ANY_ARGUMENTS_RULE,
    )
    text_start = f"{CHANNEL}final{MESSAGE}"
    text_start_rule = f"({dump(text_start)} | {dump(f'{CHANNEL}final {CONSTRAIN}json{MESSAGE}')})"
    text_end = END + NEXT_MESSAGE
    message_end = END
    next_message = NEXT_MESSAGE
    next_headers = (NEXT_MESSAGE, *(CHANNEL + name for name in CHANNELS))
    header_starts = (START, CHANNEL, END)
    reply_starts = (*HARMONY_TAGS, "to=")
    header_ends = (MESSAGE,)
    header_words = re.compile(rf"(?:\s*(?:{HEADER_TAG}|to=assistant))*")

    def read_header(self, header: str, ending: str, tools: Container[str]) -> tuple[Part, str]:
        if ending == END:  # This header has no message.
            return Part.HEADER, ""
        recipient = read_recipient(header)
        if recipient and recipient in tools:
            return Part.CALL, f"{self.opener}.{recipient}{MESSAGE}"
        if recipient:  # Nobody will run a built-in tool that the model was trained with.
            return Part.TEXT, f"to={recipient} "
        # The last channel counts, since the model sometimes adds a stray one first.
        return Part.REASONING if CHANNEL_NAME.findall(header)[-1:] == ["analysis"] else Part.TEXT, ""

    def body(self, name: str, arguments: Json) -> str:
        return f".{name}{CHANNEL}commentary json{MESSAGE}{dump(arguments)}"

    def calls_rule(self, several: bool) -> str:
        return f"({dump(f' {self.opener}')} | {dump(f'{CHANNEL}commentary {self.opener}')}) call"
