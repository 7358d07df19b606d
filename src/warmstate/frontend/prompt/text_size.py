"""These checks refuse a conversation that is too large to render, since a template copies text many times."""

from typing import Any

from warmstate.errors import ContextLengthError
from warmstate.frontend.messages import Conversation

MAX_MESSAGES = 50_000
MAX_TEXT_CHARS = 8 << 20
INDENT = 4  # Some templates write each value of a schema on its own indented line.


def check_size(chat: Conversation) -> None:
    if sum(1 + len(message.calls) for message in chat.messages) > MAX_MESSAGES:
        raise _too_long(f"{MAX_MESSAGES:,} messages and calls")
    size = len(chat.reply_start) + len(chat.reasoning_start)
    size += _size(chat.tools) + _size(chat.template_options)
    for message in chat.messages:
        size += len(message.content) + len(message.reasoning or "") + _size(message.extra)
        for call in message.calls:
            size += len(call.id) + len(call.name) + _size(call.arguments)
    check_length(size)


def check_length(characters: int) -> None:
    if characters > MAX_TEXT_CHARS:
        raise _too_long(f"{MAX_TEXT_CHARS:,} characters")


def _too_long(limit: str) -> ContextLengthError:
    return ContextLengthError(f"the prompt is too long: the limit is {limit}", "messages")


def _size(value: Any, depth: int = 1) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        members = [*value, *value.values()]
    elif isinstance(value, list | tuple):
        members = list(value)
    else:
        return 1
    size = len(value) * depth * INDENT
    for member in members:
        size += _size(member, depth + 1)
    return size
