"""The calls of Nemotron Nano 2, which are a JSON list between two tags.

<TOOLCALL>[{"name": "save", "arguments": {"path": "a.txt"}}, {"name": "close", "arguments": {}}]</TOOLCALL>
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from warmstate.frontend.messages import Json
from warmstate.frontend.tool_formats.base import CallReader, Ending, Reading, Tool
from warmstate.frontend.tool_formats.json_tags import JsonReader, JsonTags
from warmstate.frontend.tool_formats.lists import ListToolFormat

BEFORE_ITEM = re.compile(r"\[?\s*")
AFTER_ITEM = re.compile(r"\s*(?:,\s*)?")


@dataclass(frozen=True)
class JsonList(ListToolFormat, JsonTags):
    opener = "<TOOLCALL>"
    closer = "</TOOLCALL>"
    leftovers = (closer, "]", "}")

    def item(self, name: str, arguments: Json) -> str:
        return JsonTags().body(name, arguments)

    def reader(self, tools: Mapping[str, Tool], start: int, closes_at_once: bool) -> CallReader:
        return JsonItemReader(tools, start, self.closer)

    def calls_rule(self, several: bool) -> str:
        return rf'{super().calls_rule(several)} "\n"?'  # the template ends each reply's line


class JsonItemReader(JsonReader):
    """Reads one call of the list, and says whether another follows."""

    def read(self, text: str, ending: Ending) -> Reading | None:
        lead = BEFORE_ITEM.match(text, self._start)
        assert lead is not None
        if lead.end() == len(text):
            return None
        if text[lead.end()] != "{":
            return Reading(lead.end(), None)
        self._start = lead.end()
        return super().read(text, ending)

    def _after_object(self, text: str, end: int, ending: Ending) -> Reading | None:
        gap = AFTER_ITEM.match(text, end)
        assert gap is not None
        following = text[gap.end() : gap.end() + 1]
        if following == "{":
            return Reading(gap.end(), None, goes_on=True)
        return self._closed(text, gap.end() + (following == "]"), self._closer, None, ending)
