"""These base classes say what every tool format provides: its tags, a reader for calls, and grammar rules."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar

from warmstate.frontend.grammar.patterns import ANY_TEXT, text_without
from warmstate.frontend.grammar.schema import Choice, Schema
from warmstate.frontend.grammar.schema_rules import SchemaRules
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tags import THINK_CLOSE, THINK_OPEN
from warmstate.frontend.tool_formats.arguments import as_declared, member_choices

QUOTING_MARKS = "`'\"([{"
TAG_NAME = r"[\w:.-]{1,64}"


class Finish(Enum):
    NOT_YET = "not yet"
    STOPPED = "stopped"  # The model ended the reply.
    CUT = "cut"  # The token limit ended the reply.


@dataclass(frozen=True)
class ReasoningTags:
    """These tags mark the reasoning in a reply."""

    opener: str = THINK_OPEN
    label: str = ""  # This word follows the opener.
    closer: str = THINK_CLOSE
    padding: str = "\n"  # This stands inside both tags.
    after: str = "\n\n"  # This stands between the closer and the answer.
    opened_by_model: bool = False  # The model writes the opener, and the prompt does not.
    recurs: bool = False  # More reasoning may follow a part of the answer.
    never_holds: tuple[str, ...] = ()  # A grammar bans these, with which a model leaves reasoning unclosed.
    efforts: tuple[str, ...] = ()  # The model knows only these efforts, though its template takes any.

    @property
    def start(self) -> str:
        return self.opener + self.label + self.padding

    @property
    def end(self) -> str:
        return self.padding + self.closer + self.after

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener + self.label)

    @property
    def rule(self) -> str:
        """Returns a Lark expression for the reasoning and its closer, which must be matched lazily."""
        text = text_without(*self.never_holds) if self.never_holds else f"/{ANY_TEXT}/"
        return f"{text} {dump(self.closer)}"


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
        takes_some = (each.properties or each.other_properties or each.is_bare_object for each in self.shapes)
        return self.schema.document.root == {} or not any(takes_some)

    def parameter(self, name: str) -> list[Choice]:
        return member_choices(self.shapes, name)

    def typed(self, name: str, value: Any) -> Any:
        return as_declared(value, self.parameter(name), removes_repeats=self.strict)


@dataclass(frozen=True)
class Reading:
    end: int  # The call ends at this offset in the text.
    arguments: Json | None  # None means that the text is not a call.
    goes_on: bool = False  # Another call follows behind the same opener.


class CallReader(ABC):
    """A reader reads one call from just after its opener. Each `read` gets the same text, but longer."""

    def __init__(self, tools: dict[str, Tool], start: int, closer: str, closes_at_once: bool) -> None:
        """`closes_at_once` makes an XML reader trust closing tags before it knows what follows them."""
        self.name: str | None = None
        self.json = ""  # The arguments are sure to begin like this, if the text turns out to be a call.
        self.repaired = False  # The text was not in the form that the grammar has.
        self._tools, self._cursor, self._closer, self._closes_at_once = tools, start, closer, closes_at_once

    @abstractmethod
    def read(self, text: str, finish: Finish) -> Reading | None:
        """Returns None while the call is unfinished."""

    def _begin_member(self, key: str) -> None:
        self.json += f"{', ' if self.json else '{'}{dump(key)}: "

    def _closed(self, text: str, end: int, arguments: Json | None, finish: Finish) -> Reading | None:
        """Waits for the closing tag, though a call is good without it."""
        rest = text[end:].lstrip()
        if self._closer and rest.startswith(self._closer):
            return Reading(len(text) - len(rest) + len(self._closer), arguments)
        if self._closer and self._closer.startswith(rest) and finish is Finish.NOT_YET:
            return None
        return Reading(end, arguments)


@dataclass(frozen=True)
class ToolFormat(ABC):
    """A call is `opener`, `gap`, a body, `gap` and `closer`."""

    reasoning_tags: ReasoningTags = field(default=ReasoningTags(), kw_only=True)

    reader: ClassVar[type[CallReader]]
    opener: ClassVar[str]
    closer: ClassVar[str]
    gap: ClassVar[str]
    body_start: ClassVar[str]
    bare_starts: ClassVar[tuple[str, ...]]  # A call that lacks its opener is recognised by these.
    needs_opener: ClassVar[bool] = True
    leftovers: ClassVar[tuple[str, ...]]  # These may trail a call, and mean nothing.
    list_start: ClassVar[str] = ""  # A call that follows another behind the same opener lacks this start.
    mentioned_after: ClassVar[str] = f" \t{QUOTING_MARKS}*_:=>"  # An opener after these is only mentioned.
    reasoning_tokens: ClassVar[tuple[str, ...]] = ()  # The parser always needs these special tokens' text.
    call_tokens: ClassVar[
        tuple[str, ...]
    ] = ()  # The parser needs these and the opener if the reply may call.
    common_rules: ClassVar[tuple[str, ...]] = ()  # The tools' Lark rules refer to these.
    # These frame the answer's text, in a format where that is a message of its own.
    text_start: ClassVar[str] = ""
    text_start_rule: ClassVar[str] = ""
    text_end: ClassVar[str] = ""
    answer_end: ClassVar[str] = ""  # The model writes this after its answer, before the stop token.

    @abstractmethod
    def body(self, name: str, arguments: Json) -> str:
        """Writes a call's body as the template does."""

    @abstractmethod
    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        """Returns Lark rules for a body whose arguments fit the tool's schema."""

    @abstractmethod
    def loose_rules(self, rule: str, tool: Tool) -> list[str]:
        """Returns Lark rules for a body with any arguments, and for as much of the rest as is enforced."""

    def write(self, name: str, arguments: Json) -> str:
        opener = self.opener if self.needs_opener else ""
        return f"{opener}{self.gap}{self.body(name, arguments)}{self.gap}{self.closer}"

    def alone(self, body: str) -> str:
        """Returns a body that was read as it would follow the opener if it were the only call."""
        return self.gap + body

    @property
    def call_lead(self) -> str:
        """Returns the last text before a call that the template is sure to render as the model wrote it."""
        return self.opener

    @property
    def between_calls(self) -> str:
        return "\n"

    def call_rules(self, tools: dict[str, str], several: bool) -> list[str]:
        """Returns the Lark rules that define `call`, which is what follows an opener.

        `tools` gives the rule for each tool's name.
        """
        return [f"call: {dump(self.gap)} ({' | '.join(tools.values())})"]

    def calls_rule(self, several: bool) -> str:
        """Returns a Lark expression for an answer that consists of calls."""
        opened = f"{dump(self.opener)} call" if self.needs_opener else "call"
        return f"{opened} ({dump(self.between_calls)} {opened})*" if several else opened

    @property
    def closing_rule(self) -> str:
        return dump(self.gap + self.closer) if self.closer else ""


@dataclass(frozen=True)
class ListToolFormat(ToolFormat):
    """These formats put all of a reply's calls into one list, between one pair of tags."""

    gap = ""
    body_start = ""  # The list's brackets are sometimes left out.
    bare_starts: ClassVar[tuple[str, ...]] = ()
    list_start = "["
    closing_rule = "rest_of_list"

    @abstractmethod
    def item(self, name: str, arguments: Json) -> str:
        """Writes one call of the list, as the template does."""

    def body(self, name: str, arguments: Json) -> str:
        return self.listing([(name, arguments)])

    def listing(self, calls: list[tuple[str, Json]]) -> str:
        return f"[{', '.join(self.item(*call) for call in calls)}]"

    def alone(self, body: str) -> str:
        item = body.removeprefix("[").removesuffix(self.closer).rstrip().removesuffix("]").removesuffix(",")
        return f"[{item}]{self.closer}"

    def call_rules(self, tools: dict[str, str], several: bool) -> list[str]:
        any_tool = f"({' | '.join(tools.values())})"
        more = f' | ", " {any_tool}' if several else ""
        return [f'call: "[" {any_tool}', f"rest_of_list: {dump(']' + self.closer)}{more}"]

    def calls_rule(self, several: bool) -> str:
        return f"{dump(self.opener)} call"
