"""Nemotron Nano 2 writes its calls as a JSON list between two tags, and Granite 3 after one.

<TOOLCALL>[{"name": "save", "arguments": {"path": "a.txt"}}, {"name": "close", "arguments": {}}]</TOOLCALL>
"""

import re
from dataclasses import dataclass
from typing import ClassVar

from warmstate.frontend.messages import Json
from warmstate.frontend.tags import GRANITE_CALL_OPEN
from warmstate.frontend.tool_formats.base import Finish, ListToolFormat, Reading
from warmstate.frontend.tool_formats.json_tags import JsonReader, JsonTags

BEFORE_ITEM = re.compile(r"\[?\s*")
AFTER_ITEM = re.compile(r"\s*(?:,\s*)?")


class JsonItemReader(JsonReader):
    """This reads one call of the list, and says whether another follows."""

    def read(self, text: str, finish: Finish) -> Reading | None:
        lead = BEFORE_ITEM.match(text, self._start)
        assert lead is not None
        if lead.end() == len(text):
            return None
        if text[lead.end()] != "{":
            return Reading(lead.end(), None)
        self._start = lead.end()
        return super().read(text, finish)

    def _after_object(self, text: str, end: int, finish: Finish) -> Reading | None:
        gap = AFTER_ITEM.match(text, end)
        assert gap is not None
        following = text[gap.end() : gap.end() + 1]
        if not following and finish is Finish.NOT_YET:
            return None
        if following == "{":
            return Reading(gap.end(), None, goes_on=True)
        return self._closed(text, gap.end() + (following == "]"), None, finish)


@dataclass(frozen=True)
class JsonList(ListToolFormat, JsonTags):
    reader = JsonItemReader
    opener = "<TOOLCALL>"
    closer = "</TOOLCALL>"
    leftovers: ClassVar[tuple[str, ...]] = (closer, "]", "}")

    def item(self, name: str, arguments: Json) -> str:
        return JsonTags().body(name, arguments)

    def calls_rule(self, several: bool) -> str:
        return rf'{super().calls_rule(several)} "\n"?'  # The template ends each reply's line.


@dataclass(frozen=True)
class Granite3(JsonList):
    opener = GRANITE_CALL_OPEN
    closer = ""
    bare_starts = ('[{"name"',)
    leftovers = ("]", "}")
