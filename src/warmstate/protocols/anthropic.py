"""Reads a conversation in the form of Anthropic's Messages."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from warmstate.api.results import CacheReport, Completion, Delta
from warmstate.errors import RequestError
from warmstate.frontend.generation import Generation
from warmstate.frontend.messages import Conversation, Json, Message, add_keep, check_role, objects, optional
from warmstate.frontend.output.calls import CallDelta
from warmstate.frontend.reasoning import read_thinking
from warmstate.protocols.adapter import Adapter, frame, split_calls, status_of
from warmstate.protocols.anthropic_tools import client_tool
from warmstate.protocols.chat_completions import read_continuation, read_verbosity, set_tool_choice
from warmstate.protocols.content import ContentReader
from warmstate.protocols.deferred_tools import unlist_deferred
from warmstate.protocols.fields import CHAT_FIELDS, refuse, validate
from warmstate.protocols.sealed import seal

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


ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")

    messages: list[Any]
    system: str | list[Any] | None = None
    thinking: Json | None = None
    tool_choice: Json | None = None
    output_config: Json | None = None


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

    def read(self, body: Json) -> list[Generation]:
        fields = validate(Fields, body)
        refuse(body, mcp_servers=([],), container=(), n=(1,), logprobs=(False,), top_logprobs=(0,))
        refuse(body, compaction=(), thread=(), resumption=({"type": "disabled"},))
        self._started, self._blocks, self._thought = False, 0, ""
        self._open: str | None = None
        if not fields.messages:
            raise RequestError("messages must not be empty", "messages")
        self._shows_thinking = (fields.thinking or {}).get("display") != "omitted"
        return [self.generation(read_conversation(body, self.context.image_placeholders))]

    def whole(self, completions: list[Completion]) -> Json:
        (completion,) = completions
        content: list[Json] = []
        if completion.reasoning:
            shown = completion.reasoning if self._shows_thinking else ""
            content.append(
                {"type": "thinking", "thinking": shown, "signature": self._sign(completion.reasoning)}
            )
        if completion.text:
            content.append({"type": "text", "text": completion.text})
        content += [_tool_use(call.id, call.name, call.arguments) for call in completion.tool_calls]
        return (
            self._message(content, completion.cache, len(completion.tokens))
            | self._ending(completion)
            | self.extension(completion)
        )

    def keep_alive(self) -> str:
        return _event("ping")

    def progress(self, index: int, fields: Json) -> str:
        return _event("ping", **fields)

    def frames(self, index: int, delta: Delta) -> Iterator[str]:
        if not self._started:  # not sooner, since it must say how much was read from the cache
            self._started = True
            yield _event("message_start", message=self._message([], delta.cache, 0))
        before, after = split_calls(delta)
        yield from self._calls(before)
        if delta.reasoning:
            yield from self._enter({"type": "thinking", "thinking": "", "signature": ""})
            self._thought += delta.reasoning
            if self._shows_thinking:
                yield self._delta(type="thinking_delta", thinking=delta.reasoning)
        if delta.text:
            yield from self._enter({"type": "text", "text": ""})
            yield self._delta(type="text_delta", text=delta.text)
        yield from self._calls(after)

    def closing(self, completions: list[Completion]) -> Iterator[str]:
        (completion,) = completions
        yield from self._leave()
        usage = self._usage(completion.cache, len(completion.tokens))
        yield _event(
            "message_delta", delta=self._ending(completion), usage=usage, **self.extension(completion)
        )
        yield _event("message_stop")

    def failure(self, error: Exception) -> str:
        return frame(self.error_body(status_of(error), error), named=True)

    @staticmethod
    def error_body(status: int, error: Exception) -> Json:
        kind = "api_error" if status >= 500 else ERROR_TYPES.get(status, "invalid_request_error")
        return {
            "type": "error",
            "error": {"type": kind, "message": str(error), "code": getattr(error, "code", None)},
        }

    def _message(self, content: list[Json], cache: CacheReport, output_tokens: int) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.context.model_name}
        return head | {
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(cache, output_tokens),
        }

    @staticmethod
    def _usage(cache: CacheReport, output_tokens: int) -> Json:
        return {
            "input_tokens": cache.prompt_tokens - cache.restored_tokens,
            "cache_read_input_tokens": cache.restored_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }

    def _ending(self, completion: Completion) -> Json:
        reason, made = STOP_REASONS[completion.finish_reason], len(completion.tokens)
        is_full = completion.prompt_tokens + made >= self.context.max_model_len
        if completion.stop_string:
            reason = "stop_sequence"
        elif reason == "max_tokens" and is_full and made != self.token_limit():
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": completion.stop_string}

    def _sign(self, thought: str) -> str:
        """Clients drop thinking that has no signature. Ours is never checked, and holds what is hidden."""
        return hashlib.sha256(thought.encode()).hexdigest() if self._shows_thinking else seal(thought)

    def _calls(self, pieces: list[CallDelta]) -> Iterator[str]:
        for piece in pieces:
            if piece.first:
                yield from self._leave()
                yield from self._enter(_tool_use(piece.id, piece.name, {}))
            if piece.arguments:
                yield self._delta(type="input_json_delta", partial_json=piece.arguments)
            if piece.last:
                yield from self._leave()

    def _enter(self, block: Json) -> Iterator[str]:
        if self._open != block["type"]:
            yield from self._leave()
            self._open = block["type"]
            yield _event("content_block_start", index=self._blocks, content_block=block)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=self._blocks, delta=delta)

    def _leave(self) -> Iterator[str]:
        if self._open == "thinking":
            yield self._delta(type="signature_delta", signature=self._sign(self._thought))
        if self._open:
            yield _event("content_block_stop", index=self._blocks)
            self._open, self._blocks = None, self._blocks + 1


def _event(kind: str, **fields: Any) -> str:
    return frame({"type": kind, **fields}, named=True)


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id.replace("call_", "toolu_"), "name": name, "input": arguments}
