"""Reads a conversation in Chat Completions form, which is also the Python API's."""

from collections.abc import Mapping
from typing import Any

from warmstate.chat.content import ContentReader
from warmstate.chat.messages import (
    Conversation,
    Message,
    add_keep,
    check_role,
    full_name,
    objects,
    optional,
    required,
)
from warmstate.chat.tags import THINK_CLOSE, THINK_OPEN
from warmstate.chat.thinking import read_thinking
from warmstate.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
VERBOSITY_NOTES = {"low": "Keep your answers short.", "medium": "", "high": "Give full, detailed answers."}


def read_conversation(body: Mapping[str, Any], placeholders: bool = False) -> Conversation:
    items, reader = list(objects(body.get("messages"), "messages")), ContentReader(placeholders, "")
    conversation = Conversation(
        [_message(item, where, n, reader, n == len(items) - 1) for n, (item, where) in enumerate(items)]
    )
    read_continuation(conversation, body)
    read_system(conversation, body, reader)
    read_verbosity(conversation, body)
    for tool, where in objects(body.get("tools"), "tools"):
        if tool.get("type", "function") != "function":
            raise RequestError(f"{where}: tools of type {tool['type']!r} are not supported", where)
        conversation.define_tool(required(tool, "function", dict, where), f"{where}.function")
        # As sent, so that the prompt is the one that transformers would render.
        conversation.tools.append({name: value for name, value in tool.items() if name != "cache_control"})
    conversation.parallel_calls = body.get("parallel_tool_calls") is not False
    set_tool_choice(conversation, body.get("tool_choice"))
    read_thinking(conversation, body)
    return conversation


def read_system(conversation: Conversation, body: Mapping[str, Any], reader: ContentReader) -> None:
    """Puts a top-level `system`, which Anthropic and Ollama define, before the other messages."""
    if body.get("system"):
        conversation.messages.insert(0, reader.add(Message("system"), body["system"], "system", is_new=True))


def read_verbosity(conversation: Conversation, body: Mapping[str, Any]) -> None:
    """No template has a variable for OpenAI's `verbosity`, so the system prompt asks for it in words."""
    asked = body.get("verbosity") or (optional(body, "text", dict, "request") or {}).get("verbosity")
    if asked not in (None, *VERBOSITY_NOTES):
        raise RequestError(f"verbosity must be one of {', '.join(VERBOSITY_NOTES)}", "verbosity")
    if asked and VERBOSITY_NOTES[asked]:
        messages = conversation.messages
        place = next((n for n, message in enumerate(messages) if message.role != "system"), len(messages))
        messages.insert(place, Message("system", VERBOSITY_NOTES[asked]))


def read_continuation(conversation: Conversation, body: Mapping[str, Any], by_default: bool = False) -> None:
    """Makes a last assistant message the start of the reply, if the request asks for that."""
    asked = optional(body, "continue_final_message", bool, "request")
    if optional(body, "add_generation_prompt", bool, "request") is False and not asked:
        raise RequestError("add_generation_prompt can be false only with continue_final_message")
    last = conversation.messages[-1] if conversation.messages else Message("")
    if last.role != "assistant" or last.calls:
        if asked:
            problem = "continue_final_message needs a last message from the assistant, without tool calls"
            raise RequestError(problem, "continue_final_message")
    elif asked or (by_default and asked is None):
        conversation.messages.pop()
        conversation.reply_start, conversation.thought_start = last.content, last.reasoning or ""
        if last.content.startswith(THINK_OPEN) and not last.reasoning:
            thought, closed, answer = last.content.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
            conversation.reply_start = answer.lstrip("\n")
            conversation.thought_start = thought.strip() if closed else thought.lstrip("\n")
            conversation.thought_is_open = not closed
        else:
            conversation.thought_is_open = bool(last.reasoning and not last.content)


def set_tool_choice(conversation: Conversation, choice: Any) -> None:
    """In any protocol's form. The prompt keeps every tool, so that the cache still hits."""
    names = None
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = optional(choice, "allowed_tools", dict, "tool_choice") or choice
        names = [_name(tool) for tool, _ in objects(allowed.get("tools"), "tool_choice.tools")]
        choice = allowed.get("mode") or "auto"
    elif isinstance(choice, dict) and _name(choice):
        names, choice, conversation.parallel_calls = [_name(choice)], "required", False
    if choice not in (None, "none", "auto", "required"):
        raise RequestError("tool_choice must be none, auto or required, or name a function", "tool_choice")
    known = [tool["function"]["name"] for tool in conversation.callable_tools()]
    conversation.tool_choice = choice or "auto"
    if names is not None:
        conversation.allowed_tools = frozenset(filter(None, names))  # hosted tools have no name
        if unknown := sorted(conversation.allowed_tools.difference(known)):
            raise RequestError(f"tool_choice names {unknown[0]!r}, which is not in tools", "tool_choice")


def _name(tool: Mapping[str, Any]) -> str | None:
    named = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
    return full_name(named.get("namespace"), named["name"]) if isinstance(named.get("name"), str) else None


def _message(
    item: Mapping[str, Any], where: str, number: int, reader: ContentReader, is_last: bool
) -> Message:
    role = check_role(item.get("role"), ROLES, where)
    message = Message("tool" if role == "function" else role, number=number)
    is_new = is_last and role in ("system", "user")
    if is_new and item.get("content") is None:
        raise RequestError(f"{where}.content is missing", f"{where}.content")
    for number_in_list, image in enumerate(optional(item, "images", list, where) or ()):  # Ollama's form
        part = image if isinstance(image, Mapping) else {"type": "image", "data": image}
        reader.add(message, part, f"{where}.images[{number_in_list}]")
    reader.add(message, item.get("content"), f"{where}.content", is_new)
    message.content = message.content or reader.text_of(item.get("refusal"), where)
    add_keep(message, item, where)
    thought = item.get("reasoning_content") or item.get("reasoning") or item.get("thinking")
    reasoning = reader.text_of(thought, where)
    if reasoning or item.get("reasoning") == "":
        message.reasoning = reasoning
    message.extra = {name: item[name] for name in ("name", "tool_call_id") if isinstance(item.get(name), str)}
    calls = [call for call, _ in objects(item.get("tool_calls"), f"{where}.tool_calls")]
    if not calls and isinstance(item.get("function_call"), Mapping):
        calls = [item["function_call"]]
    for call in calls:
        function = next(
            (call[key] for key in ("function", "custom") if isinstance(call.get(key), Mapping)), call
        )
        arguments = {"input": function["input"]} if "input" in function else function.get("arguments")
        message.calls.append(reader.call(call.get("id"), function.get("name"), arguments))
    return message
