"""Reads a conversation in Chat Completions form, which is also the Python API's."""

from collections.abc import Mapping
from typing import Any

from warmstate.chat.messages import (
    Conversation,
    Json,
    Message,
    ToolCall,
    add_content,
    add_keep,
    check_role,
    function_tool,
    objects,
    optional,
    parse_arguments,
    required,
)
from warmstate.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def read_conversation(body: Mapping[str, Any], placeholders: bool = False) -> Conversation:
    items = objects(body.get("messages"), "messages")
    conversation = Conversation(
        [_message(item, where, n, placeholders) for n, (item, where) in enumerate(items)]
    )
    for tool, where in objects(body.get("tools"), "tools"):
        if tool.get("type", "function") != "function":
            raise RequestError(f"{where}: tools of type {tool['type']!r} are not supported", where)
        function_tool(required(tool, "function", dict, where), f"{where}.function")
        # As sent, so that the prompt is the one that transformers would render.
        conversation.tools.append({name: value for name, value in tool.items() if name != "cache_control"})
    choice = body.get("tool_choice")
    set_tool_choice(conversation, choice.get("function", choice) if isinstance(choice, dict) else choice)
    conversation.parallel_calls = body.get("parallel_tool_calls") is not False
    conversation.json_schema = read_format(body.get("response_format"), "response_format")
    conversation.template_options = template_options(body, body.get("reasoning_effort"), "reasoning_effort")
    return conversation


def set_tool_choice(conversation: Conversation, choice: Any) -> None:
    if isinstance(choice, dict) and isinstance(choice.get("name"), str):
        conversation.tool_choice, conversation.forced_tool = "required", choice["name"]
    elif choice in ("none", "auto", "required"):
        conversation.tool_choice = choice
    elif choice is not None:
        raise RequestError("tool_choice must be none, auto or required, or name a function", "tool_choice")


def read_format(response_format: Any, where: str) -> Json | None:
    kind = response_format.get("type") if isinstance(response_format, dict) else response_format and "?"
    if kind in (None, "text"):
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        raise RequestError(f"{where}.type must be text, json_object or json_schema", where)
    holder = optional(response_format, "json_schema", dict, where) or response_format
    schema: Json = required(holder, "schema", dict, where)
    return schema


def template_options(body: Mapping[str, Any], effort: Any, where: str) -> Json:
    """Any effort but none or minimal turns thinking on. `chat_template_kwargs` has the last word."""
    if effort is not None and effort not in EFFORTS:
        raise RequestError(f"{where} must be one of {', '.join(EFFORTS)}", where)
    options = {"enable_thinking": effort not in EFFORTS[:2], "reasoning_effort": effort} if effort else {}
    return options | (optional(body, "chat_template_kwargs", dict, "request") or {})


def _message(item: Mapping[str, Any], where: str, number: int, placeholders: bool) -> Message:
    message = Message(check_role(item.get("role"), ROLES, where), number=number)
    if item.get("content") is None and message.role not in ("assistant", "tool"):
        raise RequestError(f"{where}.content is missing", f"{where}.content")
    add_content(message, item.get("content"), f"{where}.content", placeholders)
    add_keep(message, item, where)
    message.reasoning = optional(item, "reasoning_content", str, where) or optional(
        item, "reasoning", str, where
    )
    message.extra = {name: item[name] for name in ("name", "tool_call_id") if isinstance(item.get(name), str)}
    for call, here in objects(item.get("tool_calls"), f"{where}.tool_calls"):
        function = required(call, "function", dict, here)
        arguments = parse_arguments(function.get("arguments"), f"{here}.function.arguments")
        message.calls.append(
            ToolCall(str(call.get("id", "")), required(function, "name", str, here), arguments)
        )
    return message
