"""Mistral's models since 2025 write a call like this. Mistral Small 3.2 may put [CALL_ID] and an id first.

[THINK]The file is missing.[/THINK][TOOL_CALLS]save[ARGS]{"path": "notes.txt"}
"""

import re
from dataclasses import dataclass, field

from warmstate.frontend import tags
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tool_formats.base import QUOTING_MARKS, Reading, ReasoningTags
from warmstate.frontend.tool_formats.named_json import ANY_ARGUMENTS_RULE, NamedJson
from warmstate.frontend.tool_formats.value_reader import NoCallError, Steps, ValueReader

ID_CHARS = 9  # Some templates refuse an id of any other length.
UP_TO_TAG = re.compile(r"[^\[{\n]*")
REASONING_TAGS = ReasoningTags(
    tags.MISTRAL_THINK_OPEN, closer=tags.MISTRAL_THINK_CLOSE, padding="", after="", opened_by_model=True
)


class MistralReader(ValueReader):
    def _call(self) -> Steps[Reading]:
        self.name = (yield from self._run(UP_TO_TAG)).strip()
        if (yield from self._take(tags.MISTRAL_CALL_ID)):
            yield from self._run(UP_TO_TAG)
        yield from self._take(tags.MISTRAL_ARGUMENTS)
        if not (yield from self._take("{")):
            raise NoCallError
        arguments = yield from self._arguments("}")
        return Reading(self._cursor, arguments)


@dataclass(frozen=True)
class Mistral(NamedJson):
    reasoning_tags: ReasoningTags = field(default=REASONING_TAGS, kw_only=True)

    reader = MistralReader
    opener = tags.MISTRAL_CALL_OPEN
    body_start = ""
    between_calls = ""
    mentioned_after = QUOTING_MARKS
    reasoning_tokens = (REASONING_TAGS.opener, REASONING_TAGS.closer)
    call_tokens = (tags.MISTRAL_CALL_ID, tags.MISTRAL_ARGUMENTS)
    common_rules = (
        f"CALL_ID: {dump(tags.MISTRAL_CALL_ID)} /[a-zA-Z0-9]{{{ID_CHARS}}}/",
        f"HEADER_END: CALL_ID? {dump(tags.MISTRAL_ARGUMENTS)}",
        ANY_ARGUMENTS_RULE,
    )

    def body(self, name: str, arguments: Json) -> str:
        return f"{name}{tags.MISTRAL_ARGUMENTS}{dump(arguments)}"
