"""The one form of a conversation, whichever protocol it came by."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from warmstate.errors import RequestError

IMAGE_PLACEHOLDER = "[An image was here. This model reads only text.]"
TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
IMAGE_PARTS = ("image_url", "input_image", "image")
DEFAULT_KEEP_SECONDS = 300.0
MAX_KEEP_SECONDS = 86400.0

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


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[Json] = field(default_factory=list)  # in Chat Completions form
    tool_choice: Literal["none", "auto", "required"] = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    json_schema: Json | None = None
    template_options: Json = field(default_factory=dict)
    reply_start: str = ""  # text that the reply goes on from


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


def add_content(
    message: Message, content: Any, where: str, placeholders: bool, separator: str = ""
) -> Message:
    """Appends a string, or a list of parts in any of the three protocols' forms."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for part, here in objects(parts, where):
        kind = part.get("type", "text")
        if kind in TEXT_PARTS:
            text = required(part, "refusal" if kind == "refusal" else "text", str, here)
        elif kind in IMAGE_PARTS and placeholders:
            text = IMAGE_PLACEHOLDER
        else:
            advice = " (--images placeholder replaces images with a note)" * (kind in IMAGE_PARTS)
            raise RequestError(f"{here}: {kind!r} content is not supported, only text{advice}", here)
        message.content += separator * bool(message.content and text) + text
        add_keep(message, part, here)
    return message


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
        expected = {"str": "a string", "dict": "an object", "list": "a list"}[kind.__name__]
        raise RequestError(f"{where}.{name} must be {expected}", f"{where}.{name}")
    return holder[name]


def optional(holder: Mapping[str, Any], name: str, kind: type, where: str) -> Any:
    return None if holder.get(name) is None else required(holder, name, kind, where)


def parse_arguments(arguments: Any, where: str) -> Json:
    try:
        parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments or {}
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise RequestError(f"{where} must be a JSON object, or a string that holds one", where)
    return parsed


def function_tool(definition: Mapping[str, Any], where: str, schema_field: str = "parameters") -> Json:
    function = {"name": required(definition, "name", str, where)}
    for ours, theirs, kind in (("description", "description", str), ("parameters", schema_field, dict)):
        if (value := optional(definition, theirs, kind, where)) is not None:
            function[ours] = value
    return {"type": "function", "function": function}


def check_role(role: Any, allowed: tuple[str, ...], where: str) -> str:
    if role not in allowed:
        raise RequestError(f"{where}.role must be one of {', '.join(allowed)}, not {role!r}", f"{where}.role")
    return "system" if role == "developer" else str(role)
