"""What every tool format provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar

from warmstate.frontend.grammar.schema import Choice, Schema
from warmstate.frontend.grammar.schema_rules import SchemaRules
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tool_formats.arguments import as_declared, member_choices
from warmstate.frontend.tool_formats.reasoning_tags import Thoughts

QUOTING_MARKS = "`'\"([{"
TAG_NAME = r"[\w:.-]{1,64}"
LONGEST_CLOSING_TAG = len("</>") + 64


class Ending(Enum):
    NOT_YET = "not yet"
    STOPPED = "stopped"  # by the model
    CUT = "cut"  # by the token limit


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema
    strict: bool = False

    @cached_property
    def shapes(self) -> list[Choice]:
        return [choice for choice in self.schema.choices if choice.type in ("object", None)]

    @property
    def takes_nothing(self) -> bool:
        if self.schema.document.root == {}:
            return True
        return not any(
            each.properties or each.other_properties or each.is_bare_object for each in self.shapes
        )

    def parameter(self, name: str) -> list[Choice]:
        return member_choices(self.shapes, name)

    def settled(self, name: str, value: Any) -> Any:
        return as_declared(value, self.parameter(name), removes_repeats=self.strict)


@dataclass(frozen=True)
class Reading:
    end: int  # in the text
    arguments: Json | None  # None if that text is no call
    goes_on: bool = False  # another call follows, behind the same opener


class CallReader(ABC):
    """Reads one call, from just after its opening tag. It is given the same text each time, but longer."""

    def __init__(self, tools: Mapping[str, Tool], start: int, closes_at_once: bool) -> None:
        """With `closes_at_once`, a call's closing tags are believed before what follows them is known."""
        self.name: str | None = None
        self.json = ""  # how the arguments are sure to begin, if this turns out to be a call
        self.repaired = False  # the text was not in the form that the grammar has
        self._tools, self._cursor, self._closes_at_once = tools, start, closes_at_once

    @abstractmethod
    def read(self, text: str, ending: Ending) -> Reading | None:
        """None while the call is unfinished."""

    def _begin_member(self, key: str) -> None:
        self.json += f"{', ' if self.json else '{'}{dump(key)}: "

    @staticmethod
    def _closed(text: str, end: int, closer: str, arguments: Json | None, ending: Ending) -> Reading | None:
        """Waits for the closing tag, though a call is good without it."""
        rest = text[end:].lstrip()
        if closer and rest.startswith(closer):
            return Reading(len(text) - len(rest) + len(closer), arguments)
        if closer and closer.startswith(rest) and ending is Ending.NOT_YET:
            return None
        return Reading(end, arguments)


@dataclass(frozen=True)
class ToolFormat(ABC):
    """A call is `opener`, `gap`, a body, `gap` and `closer`."""

    thoughts: Thoughts = field(default=Thoughts(), kw_only=True)

    opener: ClassVar[str]
    closer: ClassVar[str]
    gap: ClassVar[str]
    body_start: ClassVar[str]
    bare_starts: ClassVar[tuple[str, ...]]  # by which a call without its opener is known
    needs_opener: ClassVar[bool] = True
    leftovers: ClassVar[tuple[str, ...]]  # what may trail a call and mean nothing
    list_start: ClassVar[str] = ""  # which a call that follows another behind the same opener lacks
    between_calls: ClassVar[str] = "\n"
    mentioned_after: ClassVar[str] = (
        f" \t{QUOTING_MARKS}*_:=>"  # an opener there is probably being talked about
    )
    # Special tokens whose text the parser needs: in any reply, and beside the opener in one that may call.
    thought_tags: ClassVar[tuple[str, ...]] = ()
    call_tags: ClassVar[tuple[str, ...]] = ()
    # Where the answer's text is a message of its own.
    text_start: ClassVar[str] = ""
    text_end: ClassVar[str] = ""

    @abstractmethod
    def body(self, name: str, arguments: Json) -> str:
        """As the template writes it."""

    @abstractmethod
    def reader(self, tools: Mapping[str, Tool], start: int, closes_at_once: bool) -> CallReader: ...

    @abstractmethod
    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        """Lark rules for a body whose arguments fit the tool's schema."""

    @abstractmethod
    def loose_rules(self, rule: str, tool: Tool) -> list[str]:
        """Lark rules for a body with any arguments, and for as much of what follows as is enforced."""

    def write(self, name: str, arguments: Json) -> str:
        opener = self.opener if self.needs_opener else ""
        return f"{opener}{self.gap}{self.body(name, arguments)}{self.gap}{self.closer}"

    def alone(self, body: str) -> str:
        """A body that was read, as it would follow the opener if it were the only call."""
        return self.gap + body

    @property
    def call_lead(self) -> str:
        """The last of a reply that is sure to be rendered as it was written, if a call follows."""
        return self.opener

    @property
    def common_rules(self) -> list[str]:
        """Lark rules that those of the tools refer to."""
        return []

    def call_rules(self, any_tool: str, several: bool) -> list[str]:
        """Returns the Lark rules that define `call`, which is what follows an opener."""
        return [f"call: {dump(self.gap)} {any_tool}"]

    def calls_rule(self, several: bool) -> str:
        """An answer that is all calls."""
        opened = f"{dump(self.opener)} call" if self.needs_opener else "call"
        return f"{opened} ({dump(self.between_calls)} {opened})*" if several else opened

    @property
    def text_start_rule(self) -> str:
        return ""

    @property
    def closing_rule(self) -> str:
        return dump(self.gap + self.closer) if self.closer else ""
