"""`warm` and `replay` use this module to read requests, in any protocol, that were saved to a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from warmstate.errors import RequestError, WarmstateError
from warmstate.frontend.messages import Conversation, Json
from warmstate.protocols import anthropic, chat_completions
from warmstate.protocols.fields import resolve_aliases
from warmstate.protocols.responses import InputReader
from warmstate.system.records import read_lines, read_records

RECORD_FIELDS = {"messages", "input", "prompt", "body", "params", "input_length"}
ANTHROPIC_FIELDS = {"system", "stop_sequences", "thinking", "output_config", "anthropic_version"}
ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


@dataclass(frozen=True)
class SavedRequest:
    input: Conversation | str | list[int]
    body: Json


def read_saved(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each record's place and value. A .txt file that holds no requests has a prompt on each line."""
    if path.suffix.lower() == ".txt" and not _holds_records(path):
        return ((f"{path}, line {number}", line) for number, line in read_lines(path))
    records = read_records(path)
    first = list(islice(records, 1))
    if first and isinstance(first[0][1], dict) and "role" in first[0][1]:  # The file is one conversation.
        return iter([(str(path), [record for _, record in chain(first, records)])])
    return chain(first, records)


def _holds_records(path: Path) -> bool:
    try:
        _, first = next(read_records(path), ("", None))
    except WarmstateError:
        return False
    return isinstance(first, dict) and not RECORD_FIELDS.isdisjoint(first)


def read_request(record: Any, placeholders: bool = False) -> SavedRequest:
    """Reads a request body (bare or from either vendor's batch file), a list of messages, or a prompt."""
    if not isinstance(record, dict):
        is_chat = isinstance(record, list) and record and isinstance(record[0], dict)
        record = {"messages" if is_chat else "prompt": record}
    given = next((record[key] for key in ("body", "params") if isinstance(record.get(key), dict)), record)
    body, _ = resolve_aliases(given)
    if "messages" in body:
        url = str(record.get("url", ""))
        is_anthropic = given is record.get("params") or "/messages" in url
        if is_anthropic or ("/chat/completions" not in url and _looks_anthropic(body)):
            return SavedRequest(anthropic.read_conversation(body, placeholders), body)
        return SavedRequest(chat_completions.read_conversation(body, placeholders), body)
    if isinstance(body.get("prompt"), str | list):
        return SavedRequest(body["prompt"], body)
    if "input" in body:
        return SavedRequest(InputReader(body, placeholders).conversation, body)
    raise RequestError("not a request: expected a string, or an object with messages, input or prompt")


def _looks_anthropic(body: Json) -> bool:
    messages, tools = _objects(body["messages"]), _objects(body.get("tools"))
    if any("function" in tool for tool in tools):
        return False
    if any(each.get("role") in ("tool", "developer") or "tool_calls" in each for each in messages):
        return False
    blocks = [block for message in messages for block in _objects(message.get("content"))]
    return (
        not ANTHROPIC_FIELDS.isdisjoint(body)
        or any("input_schema" in tool for tool in tools)
        or any(block.get("type") in ANTHROPIC_BLOCKS for block in blocks)
    )


def _objects(items: Any) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
