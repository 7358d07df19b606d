"""Qwen3, Granite and Hermes write a call as JSON between two tags.

<tool_call>
{"name": "save", "arguments": {"path": "notes.txt"}}
</tool_call>
"""

import json
import re
from dataclasses import dataclass, replace
from typing import ClassVar

from warmstate.frontend.grammar.schema import Choice, read_schema
from warmstate.frontend.grammar.schema_rules import SchemaRules
from warmstate.frontend.literals import dump, load_literal
from warmstate.frontend.messages import Json
from warmstate.frontend.tags import CALL_CLOSE, CALL_OPEN
from warmstate.frontend.tool_formats.arguments import allows_text
from warmstate.frontend.tool_formats.base import CallReader, Finish, Reading, Tool, ToolFormat

NAME = re.compile(r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"\\]*)"')
HEADER = re.compile(NAME.pattern + r',\s*"(\w+)"\s*:\s*(?=\{)')
KEY = re.compile(r'\s*[{,]\s*"([^"\\]*)"\s*:\s*(?=\S)')
SCALAR = re.compile(r"(?:-?(?:0|[1-9][0-9]{0,17})|true|false|null)(?=\s*[,}])")
# This matches only whole characters, so the two escapes of a surrogate pair stay together.
CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)
STRUCTURE = re.compile(r"""\\.|["'{}<]""", re.DOTALL)


def argument_shapes(tool: Tool, schemas: SchemaRules) -> list[Choice]:
    """Returns the choices for a tool's arguments. A tool that names no parameter takes none."""
    shapes = schemas.objects(tool.schema, tool.name)
    return [replace(each, type="object", nodes=(*each.nodes, {"properties": {}})) for each in shapes]


class JsonReader(CallReader):
    """The call ends with its object. Until then, its leading strings and scalars stream as they come."""

    argument_keys: ClassVar[tuple[str, ...]] = ("arguments", "parameters")

    def __init__(self, tools: dict[str, Tool], start: int, closer: str, closes_at_once: bool) -> None:
        super().__init__(tools, start, closer, closes_at_once)
        self._start = start
        self._in_string = False  # The cursor is inside a string.
        self._searched, self._depth, self._quote = start, 0, ""  # These belong to the search in `_find_end`.
        self._end: int | None = None

    def read(self, text: str, finish: Finish) -> Reading | None:
        if (named := NAME.match(text, self._start)) and named[1] not in self._tools:
            return Reading(named.end(), None)
        header = HEADER.match(text, self._start) if self.name is None else None
        if header and header[2] in self.argument_keys:
            self.name, self._cursor = header[1], header.end()
        while self.name is not None and self._stream(text):
            pass
        self._end = self._end or self._find_end(text)
        if self._end is None and finish is not Finish.STOPPED:
            return None
        end = self._end or len(text)
        reading = self._after_object(text, end, finish)
        return reading and replace(reading, arguments=self._arguments(text[self._start : end]))

    def _after_object(self, text: str, end: int, finish: Finish) -> Reading | None:
        return self._closed(text, end, None, finish)

    def _stream(self, text: str) -> bool:
        if self._in_string:
            characters = CHARACTERS.match(text, self._cursor)
            assert characters is not None
            self.json += dump(json.loads(f'"{characters[0]}"', strict=False))[1:-1]
            self._cursor = characters.end()
            if not text.startswith('"', self._cursor):
                return False
            self.json += '"'
            self._cursor, self._in_string = self._cursor + 1, False
            return True
        key = KEY.match(text, self._cursor)
        if key is None:
            return False
        scalar, tool = SCALAR.match(text, key.end()), self._tools[self.name or ""]
        self._in_string = text[key.end()] == '"' and allows_text(tool.parameter(key[1]))
        if not scalar and not self._in_string:
            return False
        self._begin_member(key[1])
        self.json += dump(tool.typed(key[1], json.loads(scalar[0]))) if scalar else '"'
        self._cursor = scalar.end() if scalar else key.end() + 1
        return True

    def _find_end(self, text: str) -> int | None:
        for found in STRUCTURE.finditer(text, self._searched):
            mark, self._searched = found[0], found.end()
            if self._quote:
                self._quote = "" if mark == self._quote else self._quote
            elif mark in ('"', "'"):
                self._quote = mark
            elif mark == "<":  # The closing tag has come while a brace is still open.
                return len(text[: found.start()].rstrip())
            elif mark in ("{", "}"):
                self._depth += 1 if mark == "{" else -1
                if self._depth == 0:
                    return found.end()
        self._searched = max(self._searched, len(text) - 1)  # A final backslash waits for what it escapes.
        return None

    def _arguments(self, body: str) -> Json | None:
        try:
            call = load_literal(body + "}" * min(self._depth, 1))
            if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                return None
            given = [call[key] for key in self.argument_keys if key in call]
            if not given and set(call) != {"name"}:  # The arguments are under another key, and would be lost.
                return None
            arguments = given[0] if given and given[0] else {}
            arguments = load_literal(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return None
        self.name, tool = call["name"], self._tools.get(call["name"])
        if tool is None or not isinstance(arguments, dict):
            return None
        return {key: tool.typed(key, value) for key, value in arguments.items()}


@dataclass(frozen=True)
class JsonTags(ToolFormat):
    reader: ClassVar[type[CallReader]] = JsonReader
    opener = CALL_OPEN
    closer = CALL_CLOSE
    gap = "\n"
    body_start = "{"
    bare_starts: ClassVar[tuple[str, ...]] = ('{"name"',)
    leftovers: ClassVar[tuple[str, ...]] = (CALL_CLOSE, "}")
    arguments_key: ClassVar[str] = "arguments"

    def body(self, name: str, arguments: Json) -> str:
        return dump({"name": name, self.arguments_key: arguments})

    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        # The whole body is one JSON rule. Otherwise llguidance could not tell a call from an answer in JSON.
        def around(arguments: Json) -> Json:
            members = {"name": {"const": tool.name}, self.arguments_key: arguments}
            closed = {"required": list(members), "additionalProperties": False}
            return {"type": "object", "properties": members, **closed}

        return [f"{rule}: {schemas.json(argument_shapes(tool, schemas), tool.name, around)}"]

    def loose_rules(self, rule: str, tool: Tool) -> list[str]:
        anything = Tool(tool.name, read_schema({"additionalProperties": not tool.takes_nothing}))
        body = f"{rule}_body"
        return [f"{rule}: {body} {self.closing_rule}", *self.exact_rules(body, anything, SchemaRules())]
