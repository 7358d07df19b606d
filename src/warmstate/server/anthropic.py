"""Anthropic's Messages."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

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
    required,
)
from warmstate.chat.openai_format import read_format, set_tool_choice, template_options
from warmstate.engine.frontend import Ask
from warmstate.engine.results import CacheReport, Completion, Delta
from warmstate.errors import RequestError
from warmstate.server.adapter import Adapter, arguments_text, extension, frame, refuse, status_of, validate

BILLING_BLOCK = "x-anthropic-billing-header:"  # Claude Code changes it on every request
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")

    messages: list[Any]
    system: str | list[Any] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop_sequences: list[str] | None = None
    thinking: Json | None = None
    tool_choice: Json | None = None
    output_config: Json | None = None


class Messages(Adapter):
    id_prefix = "msg_"

    def read(self, body: Json) -> list[Ask]:
        fields = validate(Fields, body)
        refuse(body, mcp_servers=([],), container=())
        self._started, self._blocks, self._thought = False, 0, ""
        self._open: str | None = None
        conversation = Conversation(self._system(fields.system))
        for number, (item, where) in enumerate(objects(fields.messages, "messages")):
            conversation.messages += self._messages(item, where, number)
        if not fields.messages:
            raise RequestError("messages must not be empty", "messages")
        if conversation.messages[-1].role == "assistant" and not conversation.messages[-1].calls:
            conversation.reply_start = conversation.messages.pop().content
        _read_tools(conversation, body, fields.tool_choice or {})
        output_format = (fields.output_config or {}).get("format") or body.get("output_format")
        conversation.json_schema = read_format(output_format, "output_config.format")
        thinks = (fields.thinking or {}).get(
            "type", "disabled"
        ) != "disabled" and not conversation.reply_start
        conversation.template_options = {"enable_thinking": thinks} | template_options(body, None, "")
        return [self.ask(conversation, max_tokens=fields.max_tokens, stop=fields.stop_sequences)]

    def whole(self, completions: list[Completion]) -> Json:
        (completion,) = completions
        content: list[Json] = []
        if completion.reasoning:
            content.append(
                {
                    "type": "thinking",
                    "thinking": completion.reasoning,
                    "signature": _sign(completion.reasoning),
                }
            )
        if completion.text:
            content.append({"type": "text", "text": completion.text})
        content += [_tool_use(call) for call in completion.tool_calls]
        return (
            self._message(content, completion.cache, len(completion.tokens))
            | _ending(completion)
            | extension(completion)
        )

    def frames(self, index: int, delta: Delta) -> Iterator[str]:
        if not self._started:  # not sooner, since it must say how much was read from the cache
            self._started, self.keep_alive = True, _event("ping")
            yield _event("message_start", message=self._message([], delta.cache, 0))
        if delta.reasoning:
            yield from self._enter({"type": "thinking", "thinking": "", "signature": ""})
            self._thought += delta.reasoning
            yield self._delta(type="thinking_delta", thinking=delta.reasoning)
        if delta.text:
            yield from self._enter({"type": "text", "text": ""})
            yield self._delta(type="text_delta", text=delta.text)
        for call in delta.tool_calls:
            yield from self._enter(_tool_use(call) | {"input": {}})
            yield self._delta(type="input_json_delta", partial_json=arguments_text(call.arguments))
            yield from self._leave()

    def closing(self, completions: list[Completion]) -> Iterator[str]:
        (completion,) = completions
        yield from self._leave()
        usage = self._usage(completion.cache, len(completion.tokens))
        yield _event("message_delta", delta=_ending(completion), usage=usage, **extension(completion))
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

    def _system(self, system: str | list[Any] | None) -> list[Message]:
        if isinstance(system, str):
            system = [
                {
                    "text": system.partition("\n")[2].lstrip("\n")
                    if system.startswith(BILLING_BLOCK)
                    else system
                }
            ]
        blocks = [b for b, _ in objects(system, "system") if not str(b.get("text")).startswith(BILLING_BLOCK)]
        message = self._add(Message("system"), blocks, "system")
        return [message] if message.content else []

    def _messages(self, item: Mapping[str, Any], where: str, number: int) -> list[Message]:
        """Tool results become messages of their own, ahead of the text that came with them."""
        message = Message(check_role(item.get("role"), ("user", "assistant", "system"), where), number=number)
        if isinstance(item.get("content"), str):
            return [self._add(message, item["content"], where)]
        results = []
        for block, here in objects(required(item, "content", list, where), f"{where}.content"):
            kind = block.get("type")
            if kind == "tool_result":
                result = Message(
                    "tool", extra={"tool_call_id": required(block, "tool_use_id", str, here)}, number=number
                )
                result.content = "Error:" if block.get("is_error") else ""
                results.append(self._add(result, block.get("content"), f"{here}.content"))
                add_keep(result, block, here)
            elif kind == "tool_use":
                arguments = optional(block, "input", dict, here) or {}
                message.calls.append(
                    ToolCall(str(block.get("id")), required(block, "name", str, here), arguments)
                )
                add_keep(message, block, here)
            elif kind == "thinking":
                message.reasoning = (message.reasoning or "") + required(block, "thinking", str, here)
            elif kind != "redacted_thinking":
                self._add(message, [block], here)
        return results + [message] * bool(message.content or not results)

    def _add(self, message: Message, content: Any, where: str) -> Message:
        return add_content(message, content, where, self.context.image_placeholders, separator="\n")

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

    def _enter(self, block: Json) -> Iterator[str]:
        if self._open != block["type"]:
            yield from self._leave()
            self._open = block["type"]
            yield _event("content_block_start", index=self._blocks, content_block=block)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=self._blocks, delta=delta)

    def _leave(self) -> Iterator[str]:
        if self._open == "thinking":
            yield self._delta(type="signature_delta", signature=_sign(self._thought))
        if self._open:
            yield _event("content_block_stop", index=self._blocks)
            self._open, self._blocks = None, self._blocks + 1


def _read_tools(conversation: Conversation, body: Json, choice: Json) -> None:
    hosted = None
    for tool, where in objects(body.get("tools"), "tools"):
        if tool.get("type") in (None, "custom"):
            conversation.tools.append(function_tool(tool, where, "input_schema"))
            if conversation.messages and conversation.messages[0].role == "system":
                add_keep(conversation.messages[0], tool, where)
        else:
            hosted = tool["type"]
    if hosted and not conversation.tools:  # beside the client's own tools it is merely never called
        raise RequestError(f"tools of type {hosted!r} are not supported", "tools")
    kind = choice.get("type")
    set_tool_choice(conversation, choice if kind == "tool" else "required" if kind == "any" else kind)
    conversation.parallel_calls = not choice.get("disable_parallel_tool_use")


def _event(kind: str, **fields: Any) -> str:
    return frame({"type": kind, **fields}, named=True)


def _ending(completion: Completion) -> Json:
    reason = "stop_sequence" if completion.stop_string else STOP_REASONS[completion.finish_reason]
    return {"stop_reason": reason, "stop_sequence": completion.stop_string}


def _tool_use(call: ToolCall) -> Json:
    return {
        "type": "tool_use",
        "id": call.id.replace("call_", "toolu_"),
        "name": call.name,
        "input": call.arguments,
    }


def _sign(thought: str) -> str:
    """Clients drop thinking that has no signature. Ours is never checked."""
    return hashlib.sha256(thought.encode()).hexdigest()
