"""The one form of a conversation, whichever protocol it came by."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from warmstate.errors import RequestError
from warmstate.frontend.images.parts import ImagePart

DEFAULT_KEEP_SECONDS = 300.0
MAX_KEEP_SECONDS = 86400.0
MAX_TOOLS = 5000
MAX_NAME_CHARS = 1024  # of a tool. Templates and namespaces repeat it

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json


@dataclass
class Message:
    role: str  # system, user, assistant or tool
    content: str = ""
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    extra: Json = field(default_factory=dict)  # for the template: name, tool_call_id
    keeps: list[tuple[int, float]] = field(default_factory=list)  # characters of the content, and seconds
    number: int | None = None  # in the client's own list
    images: list[tuple[int, ImagePart]] = field(default_factory=list)  # each stands for one character

    def extend(self, field_name: Literal["content", "reasoning"], more: str) -> None:
        """In linear time overall: Python grows a string in place only if one local name alone holds it."""
        text = getattr(self, field_name) or ""
        setattr(self, field_name, "")
        text += more
        setattr(self, field_name, text)


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[Json] = field(default_factory=list)  # in Chat Completions form
    tool_choice: Literal["none", "auto", "required"] = "auto"
    parallel_calls: bool = True
    allowed_tools: frozenset[str] | None = None  # if only some of them may be called
    strict_tools: set[str] = field(default_factory=set)
    later_tools: list[Json] = field(default_factory=list)  # described in a message, not in the prompt's list
    template_options: Json = field(default_factory=dict)
    thinking_budget: int | None = None  # in tokens
    names_thinking: bool = False  # the request itself turns it on or off
    names_budget: bool = False
    reply_start: str = ""  # text that the reply goes on from
    reasoning_start: str = ""  # and the reasoning before that text
    thought_is_open: bool = False  # the reply goes on from the reasoning
    _defined_tools: int = 0

    def callable_tools(self) -> list[Json]:
        tools = [] if self.tool_choice == "none" else [*self.tools, *self.later_tools]
        allowed = self.allowed_tools
        return [tool for tool in tools if allowed is None or tool["function"]["name"] in allowed]

    def images(self) -> list[ImagePart]:
        return [part for message in self.messages for _, part in message.images]

    def with_sorted_tools(self) -> "Conversation":
        return replace(self, tools=sorted(self.tools, key=lambda tool: tool["function"]["name"]))

    def define_tool(
        self, definition: Mapping[str, Any], where: str, schema_field: str = "parameters"
    ) -> Json:
        """Checks a tool and notes whether it is strict. Returns it in Chat Completions form."""
        self._defined_tools += 1
        if self._defined_tools > MAX_TOOLS:
            raise RequestError(f"there must be at most {MAX_TOOLS:,} tools", "tools")
        function = {"name": checked_name(required(definition, "name", str, where))}
        for ours, theirs, kind in (("description", "description", str), ("parameters", schema_field, dict)):
            if (value := optional(definition, theirs, kind, where)) is not None:
                function[ours] = value
        if definition.get("strict") is True:
            self.strict_tools.add(function["name"])
        return {"type": "function", "function": function}


def keep_seconds(cache_control: Any, where: str) -> float:
    """Of `{"type": "ephemeral", "ttl": "5m"}`. The time is a number of seconds, or has the unit s, m or h."""
    ttl = cache_control.get("ttl") if isinstance(cache_control, Mapping) else "?"
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smh]?)", str(DEFAULT_KEEP_SECONDS if ttl is None else ttl))
    seconds = float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1) if found else 0
    if not 0 < seconds <= MAX_KEEP_SECONDS:
        raise RequestError(
            f'{where} must be like {{"type": "ephemeral", "ttl": "5m"}}, for at most 24h', where
        )
    return seconds


def add_keep(message: Message, holder: Mapping[str, Any], where: str) -> None:
    if holder.get("cache_control") is not None:
        message.keeps.append(
            (len(message.content), keep_seconds(holder["cache_control"], f"{where}.cache_control"))
        )


def objects(items: Any, where: str) -> Iterable[tuple[Mapping[str, Any], str]]:
    """The objects of a list, each with its path."""
    if items is not None and (isinstance(items, str) or not isinstance(items, Sequence)):
        raise RequestError(f"{where} must be a list", where)
    for number, item in enumerate(items or ()):
        if not isinstance(item, Mapping):
            raise RequestError(f"{where}[{number}] must be an object", f"{where}[{number}]")
        yield item, f"{where}[{number}]"


def required(holder: Mapping[str, Any], name: str, kind: type, where: str) -> Any:
    if not isinstance(holder.get(name), kind):
        expected = {"str": "a string", "dict": "an object", "list": "a list", "bool": "true or false"}[
            kind.__name__
        ]
        raise RequestError(f"{where}.{name} must be {expected}", f"{where}.{name}")
    return holder[name]


def optional(holder: Mapping[str, Any], name: str, kind: type, where: str) -> Any:
    return None if holder.get(name) is None else required(holder, name, kind, where)


def checked_name(name: str) -> str:
    if len(name) > MAX_NAME_CHARS:
        raise RequestError(f"a tool's name must be at most {MAX_NAME_CHARS:,} characters", "tools")
    return name


def full_name(namespace: Any, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def check_role(role: Any, allowed: tuple[str, ...], where: str) -> str:
    if role not in allowed:
        raise RequestError(f"{where}.role must be one of {', '.join(allowed)}, not {role!r}", f"{where}.role")
    return "system" if role == "developer" else str(role)
