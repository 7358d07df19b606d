"""Reads a conversation in the form of Anthropic's Messages."""

from collections.abc import Mapping
from typing import Any

from warmstate.chat.anthropic_tools import client_tool
from warmstate.chat.content import ContentReader
from warmstate.chat.deferred_tools import unlist_deferred
from warmstate.chat.messages import Conversation, Json, Message, add_keep, check_role, objects, optional
from warmstate.chat.openai_format import read_continuation, read_verbosity, set_tool_choice
from warmstate.chat.thinking import read_thinking
from warmstate.errors import RequestError

BILLING_BLOCK = "x-anthropic-billing-header:"  # Claude Code changes it on every request
HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")


def read_conversation(body: Json, placeholders: bool = False) -> Conversation:
    conversation = Conversation([])
    deferred, can_search = _read_tools(conversation, body)
    reader = ContentReader(placeholders, "\n", dict(deferred), conversation.later_tools)
    conversation.messages = _system(body.get("system"), reader)
    items = list(objects(body.get("messages"), "messages"))
    for number, (item, where) in enumerate(items):
        conversation.messages += _messages(item, where, number, reader, number == len(items) - 1)
    if not conversation.messages:
        raise RequestError("messages must not be empty", "messages")
    read_continuation(conversation, body, by_default=True)
    if conversation.messages and conversation.messages[0].role == "system":
        for tool, where in objects(body.get("tools"), "tools"):
            add_keep(conversation.messages[0], tool, where)
    _read_tool_choice(conversation, body)
    unlist_deferred(conversation, deferred, can_search)
    read_verbosity(conversation, body)
    read_thinking(conversation, body, default=False)
    return conversation


def _system(system: Any, reader: ContentReader) -> list[Message]:
    if isinstance(system, str):
        system = [
            {"text": system.partition("\n")[2].lstrip("\n") if system.startswith(BILLING_BLOCK) else system}
        ]
    blocks = [b for b, _ in objects(system, "system") if not str(b.get("text")).startswith(BILLING_BLOCK)]
    message = reader.add(Message("system"), blocks, "system")
    return [message] if message.content else []


def _messages(
    item: Mapping[str, Any], where: str, number: int, reader: ContentReader, is_last: bool
) -> list[Message]:
    """Tool results become messages of their own: ahead of a user's text, and in place within a reply."""
    role = check_role(item.get("role"), ("user", "assistant", "system"), where)
    message, content, is_new = Message(role, number=number), item.get("content"), is_last and role == "user"
    if is_new and content is None:
        raise RequestError(f"{where}.content is missing", f"{where}.content")
    blocks: list[Any] = content if isinstance(content, list) else [content]
    is_new &= not any(map(_is_result, blocks))  # what comes with a result is the agent's doing
    earlier: list[Message] = []
    for index, block in enumerate(blocks):
        here = f"{where}.content[{index}]"
        if not _is_result(block):
            reader.add(message, block, here, is_new)
            continue
        if role == "assistant":  # a tool that another server ran
            earlier.append(message)
            message = Message(role, number=number)
        result = Message("tool", extra={"tool_call_id": str(block.get("tool_use_id"))}, number=number)
        result.content = "Error:" if block.get("is_error") else ""
        earlier.append(reader.add(result, block.get("content"), f"{here}.content"))
        add_keep(result, block, here)
    messages = [each for each in (*earlier, message) if each.role == "tool" or each.content or each.calls]
    return messages or [message]


def _is_result(block: Any) -> bool:
    return isinstance(block, Mapping) and str(block.get("type")).endswith("tool_result")


def _read_tools(conversation: Conversation, body: Json) -> tuple[dict[str, Json], bool]:
    """Returns the deferred tools by name, and whether the model can search for them.

    Any of the client's own tools may be a search, unless the client relies on a hosted one, which never runs.
    """
    hosted, deferred = [], {}
    for tool, where in objects(body.get("tools"), "tools"):
        kind = tool.get("type") or "custom"
        if known := client_tool(str(kind)):
            tool = {**tool, "description": known[0], "input_schema": known[1]}
        elif str(kind).startswith(HOSTED_TOOLS):
            hosted.append(str(kind))
            continue
        elif kind != "custom":
            raise RequestError(f"{where}: tools of type {kind!r} are not supported", where)
        conversation.tools.append(conversation.define_tool(tool, where, "input_schema"))
        if tool.get("defer_loading") is True:
            deferred[tool["name"]] = conversation.tools[-1]
    if hosted and not conversation.tools:  # beside the client's own tools it is merely never called
        raise RequestError(f"tools of type {hosted[-1]!r} are not supported", "tools")
    has_own_tools = any(tool["function"]["name"] not in deferred for tool in conversation.tools)
    return deferred, has_own_tools and not any(kind.startswith("tool_search") for kind in hosted)


def _read_tool_choice(conversation: Conversation, body: Json) -> None:
    choice = optional(body, "tool_choice", dict, "request") or {}
    kind = choice.get("type")
    conversation.parallel_calls = not choice.get("disable_parallel_tool_use")
    set_tool_choice(conversation, choice if kind == "tool" else "required" if kind == "any" else kind)
