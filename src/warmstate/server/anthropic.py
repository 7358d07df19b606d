"""Anthropic's Messages."""

import hashlib
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict

from warmstate.chat.anthropic_format import read_conversation
from warmstate.chat.calls import CallDelta
from warmstate.chat.messages import Json
from warmstate.chat.sealed import seal
from warmstate.engine.generation import Generation
from warmstate.engine.results import CacheReport, Completion, Delta
from warmstate.errors import RequestError
from warmstate.server.adapter import Adapter, frame, split_calls, status_of
from warmstate.server.fields import CHAT_FIELDS, refuse, validate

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
