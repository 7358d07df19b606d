"""OpenAI's Chat Completions, and what Completions shares with it."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from warmstate.chat.calls import CallDelta
from warmstate.chat.literals import dump
from warmstate.chat.messages import Json, ToolCall
from warmstate.chat.openai_format import read_conversation
from warmstate.engine.generation import Generation
from warmstate.engine.results import Completion, Delta, TokenLogprob
from warmstate.errors import RequestError
from warmstate.server.adapter import Adapter, frame, split_calls
from warmstate.server.fields import CHAT_FIELDS, refuse, validate
from warmstate.server.guards import MAX_CHOICES


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream_options: Json | None = None


class ChatFields(Fields):
    messages: list[Any]
    logprobs: bool | None = None
    top_logprobs: int | None = None
    parallel_tool_calls: bool | None = None


class OpenAIAdapter(Adapter):
    objects: ClassVar[tuple[str, str]]  # whole, and streamed
    no_content: ClassVar[Json]

    @abstractmethod
    def choice(self, index: int, completion: Completion) -> Json: ...

    def read_choices(self, fields: Fields) -> None:
        self.choices = fields.n or 1
        self._streams_usage = bool((fields.stream_options or {}).get("include_usage"))

    def whole(self, completions: list[Completion]) -> Json:
        choices = [self.choice(index, completion) for index, completion in enumerate(completions)]
        return self._envelope(self.objects[0], choices) | self._totals(completions)

    def chunk(self, index: int, content: Json, delta: Delta | None = None, is_last: bool = False) -> str:
        """`delta` is the one that it comes from."""
        completion = delta.completion if delta and is_last else None
        fields = self.extension(completion) if completion else {}
        if delta and self.shared.timings_per_token:
            fields["timings"] = delta.timings.as_json()
        return self._frame(index, content, completion.finish_reason if completion else None, fields)

    def progress(self, index: int, fields: Json) -> str:
        return self._frame(index, self.no_content, None, fields)

    def closing(self, completions: list[Completion]) -> Iterator[str]:
        if self._streams_usage:
            yield frame(self._envelope(self.objects[1], []) | self._totals(completions))
        yield "data: [DONE]\n\n"

    def _frame(self, index: int, content: Json, finish_reason: str | None, fields: Json) -> str:
        choice = {"index": index, "logprobs": None, **content, "finish_reason": finish_reason}
        return frame(self._envelope(self.objects[1], [choice]) | fields, is_long=self.is_long)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.context.model_name,
            "choices": choices,
        }

    def _totals(self, completions: list[Completion]) -> Json:
        # A prompt counts once, as the choice that had to compute it saw it.
        groups = [
            completions[start : start + self.choices] for start in range(0, len(completions), self.choices)
        ]
        leaders = [min(group, key=lambda completion: completion.cached_tokens) for group in groups]
        prompt, generated = (
            sum(each.prompt_tokens for each in leaders),
            sum(len(each.tokens) for each in completions),
        )
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in leaders)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.reasoning_tokens for each in completions),
                "accepted_prediction_tokens": sum(each.accepted_drafts for each in completions),
                "rejected_prediction_tokens": sum(each.rejected_drafts for each in completions),
            },
        }
        return {"usage": usage} | self.extension(leaders[0])


class ChatCompletions(OpenAIAdapter):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")
    no_content: ClassVar[Json] = {"delta": {}}
    own_fields = (
        *ChatFields.model_fields,
        *CHAT_FIELDS,
        *("audio", "modalities", "functions", "function_call", "web_search_options", "best_of"),
        *("prediction", "prompt_cache_retention", "service_tier", "store"),
    )

    def read(self, body: Json) -> list[Generation]:
        fields = validate(ChatFields, body)
        refuse(
            body,
            audio=(),
            modalities=(["text"],),
            functions=([],),
            function_call=("none",),
            web_search_options=(),
            best_of=(1, fields.n),
        )
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        self.read_choices(fields)
        conversation = read_conversation(body, self.context.image_placeholders)
        return [
            self.generation(conversation, logprobs=(fields.top_logprobs or 0) if fields.logprobs else None)
        ]

    def choice(self, index: int, completion: Completion) -> Json:
        message: Json = {
            "role": "assistant",
            "content": completion.text or (None if completion.tool_calls else ""),
            "refusal": None,
        }
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if completion.tool_calls:
            message["tool_calls"] = [_call(call) for call in completion.tool_calls]
        logprobs = self._logprobs(completion.logprobs)
        return {
            "index": index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": completion.finish_reason,
        }

    def opening(self) -> Iterator[str]:
        for index in range(self.choices):
            yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def keep_alive(self) -> str:
        return self.chunk(0, self.no_content)

    def frames(self, index: int, delta: Delta) -> Iterator[str]:
        before, after = split_calls(delta)
        yield from self._call_chunks(index, before)
        content = {
            name: text
            for name, text in (("reasoning_content", delta.reasoning), ("content", delta.text))
            if text
        }
        if content or delta.logprob:
            yield self.chunk(
                index,
                {"delta": content, "logprobs": self._logprobs([delta.logprob] if delta.logprob else [])},
                delta,
            )
        yield from self._call_chunks(index, after)
        if delta.completion:
            yield self.chunk(index, self.no_content, delta, is_last=True)

    def _call_chunks(self, index: int, pieces: list[CallDelta]) -> Iterator[str]:
        for piece in pieces:
            call: Json = {"index": piece.index, "function": {"arguments": piece.arguments}}
            if piece.first:
                call |= {"id": piece.id, "type": "function"}
                call["function"]["name"] = piece.name
            yield self.chunk(index, {"delta": {"tool_calls": [call]}})

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json | None:
        return (
            {"content": [self.token_logprob(entry) for entry in entries], "refusal": None}
            if entries
            else None
        )


def _call(call: ToolCall) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": dump(call.arguments)},
    }
