"""Every protocol reads its requests into the `Conversation` defined here, with these field readers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from warmstate.errors import RequestError
from warmstate.frontend.cancellation import check_cancelled
from warmstate.frontend.images.parts import ImagePart

DEFAULT_KEEP_SECONDS = 300.0
MAX_KEEP_SECONDS = 86400.0
MAX_TOOLS = 5000
MAX_NAME_CHARS = 1024  # A tool's name is limited because templates and namespaces repeat it.

JSON_TYPE_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "true or false"}

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json


@dataclass
class Message:
    role: str  # The roles are system, user, assistant and tool.
    content: str = ""
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    extra: Json = field(default_factory=dict)  # The template also gets these: name and tool_call_id.
    keeps: list[tuple[int, float]] = field(default_factory=list)  # A cache hint is (offset, seconds).
    number: int | None = None  # This is the message's index in the client's own list.
    images: list[tuple[int, ImagePart]] = field(default_factory=list)  # Each image replaces one character.

    def extend(self, field_name: Literal["content", "reasoning"], more: str) -> None:
        """Appends in linear time overall. Python grows a string in place only if one local name holds it."""
        text = getattr(self, field_name) or ""
        setattr(self, field_name, "")
        text += more
        setattr(self, field_name, text)


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[Json] = field(default_factory=list)  # They are in Chat Completions form.
    tool_choice: Literal["none", "auto", "required"] = "auto"
    parallel_calls: bool = True
    allowed_tools: frozenset[str] | None = None  # None allows all of them.
    strict_tools: set[str] = field(default_factory=set)
    later_tools: list[Json] = field(default_factory=list)  # A message describes these, not the tool list.
    lists_no_tools: bool = False  # The request lists none, so any in `tools` come from its messages.
    template_options: Json = field(default_factory=dict)
    thinking_budget: int | None = None  # The budget counts tokens.
    names_thinking: bool = False  # The request itself turns reasoning on or off.
    names_budget: bool = False
    reply_start: str = ""  # The reply continues this prefilled text.
    reasoning_start: str = ""  # This prefilled reasoning comes before that text.
    reasoning_is_open: bool = False  # The reply continues the prefilled reasoning.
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
    """Returns the `ttl` of a cache hint, which is a number of seconds or has the unit s, m or h."""
    ttl = cache_control.get("ttl") if isinstance(cache_control, Mapping) else "?"
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smh]?)", str(DEFAULT_KEEP_SECONDS if ttl is None else ttl))
    seconds = float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1) if found else 0
    if not 0 < seconds <= MAX_KEEP_SECONDS:
        message = f'{where} must be like {{"type": "ephemeral", "ttl": "5m"}}, for at most 24h'
        raise RequestError(message, where)
    return seconds


def add_keep(message: Message, holder: Mapping[str, Any], where: str) -> None:
    if holder.get("cache_control") is not None:
        seconds = keep_seconds(holder["cache_control"], f"{where}.cache_control")
        message.keeps.append((len(message.content), seconds))


def objects(items: Any, where: str) -> Iterable[tuple[Mapping[str, Any], str]]:
    """Yields each object of a list with its path in the request, and refuses any other item."""
    if items is not None and (isinstance(items, str) or not isinstance(items, Sequence)):
        raise RequestError(f"{where} must be a list", where)
    for number, item in enumerate(items or ()):
        check_cancelled()
        if not isinstance(item, Mapping):
            raise RequestError(f"{where}[{number}] must be an object", f"{where}[{number}]")
        yield item, f"{where}[{number}]"


def required(holder: Mapping[str, Any], name: str, kind: type, where: str) -> Any:
    if not isinstance(holder.get(name), kind):
        raise RequestError(f"{where}.{name} must be {JSON_TYPE_NAMES[kind]}", f"{where}.{name}")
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
