"""Anthropic's Messages is read and written here."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from warmstate.api.results import CacheReport, Completion, Delta
from warmstate.errors import RequestError
from warmstate.frontend.generation import Generation
from warmstate.frontend.messages import Conversation, Json, Message, add_keep, check_role, objects, optional
from warmstate.frontend.output.calls import CallDelta
from warmstate.frontend.reasoning import read_thinking
from warmstate.protocols.adapter import ERROR_TYPES, Adapter, frame, split_calls
from warmstate.protocols.conversation import (
    ContentReader,
    read_continuation,
    read_verbosity,
    seal,
    set_tool_choice,
    unlist_deferred,
)
from warmstate.protocols.fields import CHAT_FIELDS, StrictFields, refuse, validate

BILLING_BLOCK = "x-anthropic-billing-header:"  # Claude Code changes it on every request.
HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
OWN_ERROR_TYPES = ERROR_TYPES | {404: "not_found_error", 413: "request_too_large"}

# Clients name some tools by type alone. Claude knows them, but other models need a schema, made from these.
TEXT: Json = {"type": "string"}
NUMBER: Json = {"type": "integer"}
PAIR: Json = {"type": "array", "items": NUMBER, "minItems": 2, "maxItems": 2}
FILE_FIELDS = dict.fromkeys(("path", "file_text", "old_str", "new_str"), TEXT)
FILE_FIELDS |= {"insert_line": NUMBER, "view_range": PAIR}
FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
FILE_USAGE = (
    "view shows the file or folder at path, or the lines in view_range. create writes file_text to it. "
    "str_replace replaces the one occurrence of old_str with new_str. insert adds {} after line insert_line."
)
ACTIONS = ["screenshot", "key", "type", "mouse_move", "cursor_position", "left_click", "left_click_drag"]
ACTIONS += ["right_click", "middle_click", "double_click"]
LATER_ACTIONS = ["triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait"]


class Fields(StrictFields):
    messages: list[Any]
    system: str | list[Any] | None = None
    thinking: Json | None = None
    tool_choice: Json | None = None
    output_config: Json | None = None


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
        text = system.partition("\n")[2].lstrip("\n") if system.startswith(BILLING_BLOCK) else system
        system = [{"text": text}]
    blocks = [b for b, _ in objects(system, "system") if not str(b.get("text")).startswith(BILLING_BLOCK)]
    message = reader.add(Message("system"), blocks, "system")
    return [message] if message.content else []


def _messages(
    item: Mapping[str, Any], where: str, number: int, reader: ContentReader, is_last: bool
) -> list[Message]:
    """Splits off tool results as messages: ahead of a user's text, and in place within a reply."""
    role = check_role(item.get("role"), ("user", "assistant", "system"), where)
    message, content = Message(role, number=number), item.get("content")
    is_new = is_last and role == "user"
    if is_new and content is None:
        raise RequestError(f"{where}.content is missing", f"{where}.content")
    blocks: list[Any] = content if isinstance(content, list) else [content]
    is_new &= not any(map(_is_result, blocks))  # The agent, not the user, sends what comes with a result.
    earlier: list[Message] = []
    for index, block in enumerate(blocks):
        here = f"{where}.content[{index}]"
        if not _is_result(block):
            reader.add(message, block, here, is_new)
            continue
        if role == "assistant":  # Another server ran this tool.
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
        if known := _client_tool(str(kind)):
            tool = {**tool, "description": known[0], "input_schema": known[1]}
        elif str(kind).startswith(HOSTED_TOOLS):
            hosted.append(str(kind))
            continue
        elif kind != "custom":
            raise RequestError(f"{where}: tools of type {kind!r} are not supported", where)
        conversation.tools.append(conversation.define_tool(tool, where, "input_schema"))
        if tool.get("defer_loading") is True:
            deferred[tool["name"]] = conversation.tools[-1]
    if hosted and not conversation.tools:  # Beside the client's own tools, it is just never called.
        raise RequestError(f"tools of type {hosted[-1]!r} are not supported", "tools")
    has_own_tools = any(tool["function"]["name"] not in deferred for tool in conversation.tools)
    return deferred, has_own_tools and not any(kind.startswith("tool_search") for kind in hosted)


def _client_tool(kind: str) -> tuple[str, Json] | None:
    """Returns the description and schema for a tool type such as `bash_20250124`."""
    versioned = re.fullmatch(r"([a-z_]+)_([0-9]{8})", kind)
    family, version = versioned.groups() if versioned else ("", "")
    if family == "bash":
        usage = "Runs a command in a bash shell that keeps its state. restart starts a new shell instead."
        return usage, _object({"command": TEXT, "restart": {"type": "boolean"}})
    if family == "text_editor":
        commands = [*FILE_COMMANDS, "undo_edit"] if version < "20250429" else FILE_COMMANDS
        inserted = "new_str" if version < "20250728" else "insert_text"
        fields = {"command": {"enum": commands}, **FILE_FIELDS, inserted: TEXT}
        return f"Views and edits files. {FILE_USAGE.format(inserted)}", _object(fields, "command", "path")
    if family == "memory":
        usage = f"Keeps notes in files under /memories. {FILE_USAGE.format('insert_text')}"
        fields = {"command": {"enum": [*FILE_COMMANDS, "delete", "rename"]}, **FILE_FIELDS}
        fields |= dict.fromkeys(("insert_text", "old_path", "new_path"), TEXT)
        return f"{usage} delete removes path. rename moves old_path to new_path.", _object(fields, "command")
    if family == "computer":
        fields = {"action": {"enum": ACTIONS}, "coordinate": PAIR, "text": TEXT}
        if version >= "20250124":
            fields["action"] = {"enum": ACTIONS + LATER_ACTIONS}
            fields["scroll_direction"] = {"enum": ["up", "down", "left", "right"]}
            fields |= {"start_coordinate": PAIR, "scroll_amount": NUMBER, "duration": {"type": "number"}}
        return "Works the mouse and keyboard. A coordinate is [x, y] in pixels.", _object(fields, "action")
    if family == "wait":
        return "Waits until a running tool call has its result.", _object({"timeout_seconds": NUMBER})
    return None


def _object(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _read_tool_choice(conversation: Conversation, body: Json) -> None:
    choice = optional(body, "tool_choice", dict, "request") or {}
    kind = choice.get("type")
    conversation.parallel_calls = not choice.get("disable_parallel_tool_use")
    set_tool_choice(conversation, choice if kind == "tool" else "required" if kind == "any" else kind)


class Messages(Adapter):
    id_prefix = "msg_"
    own_fields = (
        *Fields.model_fields,
        *CHAT_FIELDS,
        *("mcp_servers", "container", "compaction", "thread", "resumption", "n", "logprobs", "top_logprobs"),
        *("context_management", "service_tier", "speed", "inference_geo", "diagnostics", "billing_policy"),
        *("fallbacks", "fallback_credit_token", "server_timeout_minutes", "user_profile_id", "workspace_id"),
        *("betas", "anthropic_beta", "anthropic_version"),
    )
    # A stream's state starts from these values.
    _has_started = False
    _closed_blocks = 0
    _open_block_type: str | None = None
    _reasoning = ""

    def read(self, body: Json) -> list[Generation]:
        fields = validate(Fields, body)
        refuse(body, mcp_servers=([],), container=(), n=(1,), logprobs=(False,), top_logprobs=(0,))
        refuse(body, compaction=(), thread=(), resumption=({"type": "disabled"},))
        if not fields.messages:
            raise RequestError("messages must not be empty", "messages")
        self._shows_thinking = (fields.thinking or {}).get("display") != "omitted"
        return [self.generation(read_conversation(body, self.context.image_placeholders))]

    def whole(self, completions: list[Completion]) -> Json:
        (completion,) = completions
        content: list[Json] = []
        if completion.reasoning:
            shown = completion.reasoning if self._shows_thinking else ""
            signature = self._sign(completion.reasoning)
            content.append({"type": "thinking", "thinking": shown, "signature": signature})
        if completion.text:
            content.append({"type": "text", "text": completion.text})
        content += [_tool_use(call.id, call.name, call.arguments) for call in completion.tool_calls]
        message = self._message(content, _usage(completion.cache, len(completion.tokens)))
        return message | self._stop_fields(completion) | self.extension(completion)

    def progress(self, index: int, fields: Json) -> str:
        return _event("ping", **fields)

    def frames(self, index: int, delta: Delta) -> Iterator[str]:
        if not self._has_started:  # The start cannot be sent sooner, since it reports the cache's reads.
            self._has_started = True
            yield _event("message_start", message=self._message([], _usage(delta.cache, 0)))
        before, after = split_calls(delta)
        yield from self._calls(before)
        if delta.reasoning:
            yield from self._open_block({"type": "thinking", "thinking": "", "signature": ""})
            self._reasoning += delta.reasoning
            if self._shows_thinking:
                yield self._delta(type="thinking_delta", thinking=delta.reasoning)
        if delta.text:
            yield from self._open_block({"type": "text", "text": ""})
            yield self._delta(type="text_delta", text=delta.text)
        yield from self._calls(after)

    def closing(self, completions: list[Completion]) -> Iterator[str]:
        (completion,) = completions
        yield from self._close_block()
        usage = _usage(completion.cache, len(completion.tokens))
        stop = self._stop_fields(completion)
        yield _event("message_delta", delta=stop, usage=usage, **self.extension(completion))
        yield _event("message_stop")

    @staticmethod
    def error_body(status: int, error: Exception) -> Json:
        kind = "api_error" if status >= 500 else OWN_ERROR_TYPES.get(status, "invalid_request_error")
        details = {"type": kind, "message": str(error), "code": getattr(error, "code", None)}
        return {"type": "error", "error": details}

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.context.model_name}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _stop_fields(self, completion: Completion) -> Json:
        reason, made = STOP_REASONS[completion.finish_reason], len(completion.tokens)
        is_full = completion.prompt_tokens + made >= self.context.max_model_len
        if completion.stop_string:
            reason = "stop_sequence"
        elif reason == "max_tokens" and is_full and made != self.token_limit():
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": completion.stop_string}

    def _sign(self, reasoning: str) -> str:
        """Returns a signature, or clients drop the block. It is never checked, and holds hidden text."""
        return hashlib.sha256(reasoning.encode()).hexdigest() if self._shows_thinking else seal(reasoning)

    def _calls(self, pieces: list[CallDelta]) -> Iterator[str]:
        for piece in pieces:
            if piece.first:
                yield from self._close_block()
                yield from self._open_block(_tool_use(piece.id, piece.name, {}))
            if piece.arguments:
                yield self._delta(type="input_json_delta", partial_json=piece.arguments)
            if piece.last:
                yield from self._close_block()

    def _open_block(self, block: Json) -> Iterator[str]:
        if self._open_block_type != block["type"]:
            yield from self._close_block()
            self._open_block_type = block["type"]
            yield _event("content_block_start", index=self._closed_blocks, content_block=block)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=self._closed_blocks, delta=delta)

    def _close_block(self) -> Iterator[str]:
        if self._open_block_type == "thinking":
            yield self._delta(type="signature_delta", signature=self._sign(self._reasoning))
        if self._open_block_type:
            yield _event("content_block_stop", index=self._closed_blocks)
            self._open_block_type, self._closed_blocks = None, self._closed_blocks + 1


def _usage(cache: CacheReport, output_tokens: int) -> Json:
    return {
        "input_tokens": cache.prompt_tokens - cache.restored_tokens,
        "cache_read_input_tokens": cache.restored_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }


def _event(kind: str, **fields: Any) -> str:
    return frame({"type": kind, **fields})


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id.replace("call_", "toolu_"), "name": name, "input": arguments}
