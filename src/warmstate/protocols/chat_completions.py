"""OpenAI's Chat Completions is read and written here. The Python API takes conversations in this form too."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from warmstate.api.results import Completion, Delta, TokenLogprob
from warmstate.errors import RequestError
from warmstate.frontend.generation import Generation
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import (
    Conversation,
    Json,
    Message,
    ToolCall,
    add_keep,
    check_role,
    objects,
    optional,
    required,
)
from warmstate.frontend.output.calls import CallDelta
from warmstate.frontend.reasoning import read_thinking
from warmstate.protocols.adapter import Adapter, frame, split_calls
from warmstate.protocols.conversation import ContentReader, read_openai_options
from warmstate.protocols.fields import CHAT_FIELDS, StrictFields, refuse, validate

MAX_CHOICES = 16
ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class ChoiceFields(StrictFields):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream_options: Json | None = None


class ChatFields(ChoiceFields):
    messages: list[Any]
    logprobs: bool | None = None
    top_logprobs: int | None = None
    parallel_tool_calls: bool | None = None


def read_conversation(body: Mapping[str, Any], placeholders: bool = False) -> Conversation:
    reader = ContentReader(placeholders, "")
    items = list(objects(body.get("messages"), "messages"))
    conversation = Conversation(
        [_message(item, where, n, reader, n == len(items) - 1) for n, (item, where) in enumerate(items)]
    )
    for tool, where in objects(body.get("tools"), "tools"):
        if tool.get("type", "function") != "function":
            raise RequestError(f"{where}: tools of type {tool['type']!r} are not supported", where)
        conversation.define_tool(required(tool, "function", dict, where), f"{where}.function")
        # The tool is kept as it was sent, so that the prompt is the one that transformers would render.
        conversation.tools.append({name: value for name, value in tool.items() if name != "cache_control"})
    read_openai_options(conversation, body, reader)
    read_thinking(conversation, body)
    return conversation


def _message(
    item: Mapping[str, Any], where: str, number: int, reader: ContentReader, is_last: bool
) -> Message:
    role = check_role(item.get("role"), ROLES, where)
    message = Message("tool" if role == "function" else role, number=number)
    is_new = is_last and role in ("system", "user")
    if is_new and item.get("content") is None:
        raise RequestError(f"{where}.content is missing", f"{where}.content")
    for place, image in enumerate(optional(item, "images", list, where) or ()):  # This is Ollama's form.
        part = image if isinstance(image, Mapping) else {"type": "image", "data": image}
        reader.add(message, part, f"{where}.images[{place}]")
    reader.add(message, item.get("content"), f"{where}.content", is_new)
    message.content = message.content or reader.text_of(item.get("refusal"), where)
    add_keep(message, item, where)
    given = item.get("reasoning_content") or item.get("reasoning") or item.get("thinking")
    reasoning = reader.text_of(given, where)
    if reasoning or item.get("reasoning") == "":
        message.reasoning = reasoning
    message.extra = {name: item[name] for name in ("name", "tool_call_id") if isinstance(item.get(name), str)}
    calls = [call for call, _ in objects(item.get("tool_calls"), f"{where}.tool_calls")]
    if not calls and isinstance(item.get("function_call"), Mapping):
        calls = [item["function_call"]]
    for call in calls:
        nested = (call[key] for key in ("function", "custom") if isinstance(call.get(key), Mapping))
        function = next(nested, call)
        arguments = {"input": function["input"]} if "input" in function else function.get("arguments")
        message.calls.append(reader.call(call.get("id"), function.get("name"), arguments))
    return message


class OpenAIAdapter(Adapter):
    """Chat Completions and Completions both wrap their choices in this envelope."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    no_content: ClassVar[Json]

    def read_choices(self, fields: ChoiceFields) -> None:
        self.choices = fields.n or 1
        self._streams_usage = bool((fields.stream_options or {}).get("include_usage"))

    @abstractmethod
    def choice_content(self, index: int, completion: Completion) -> Json: ...

    def whole(self, completions: list[Completion]) -> Json:
        choices = [
            {"index": index, **self.choice_content(index, each), "finish_reason": each.finish_reason}
            for index, each in enumerate(completions)
        ]
        return self._envelope(self.whole_object, choices) | self._totals(completions)

    def chunk(self, index: int, content: Json, delta: Delta | None = None, may_finish: bool = False) -> str:
        """Returns one event. The delta gives its timings and, if `may_finish`, the end of the choice."""
        completion = delta.completion if delta and may_finish else None
        fields = self.extension(completion) if completion else {}
        if delta and self.shared.timings_per_token:
            fields["timings"] = delta.timings.as_json()
        return self._frame(index, content, completion.finish_reason if completion else None, fields)

    def progress(self, index: int, fields: Json) -> str:
        return self._frame(index, self.no_content, None, fields)

    def closing(self, completions: list[Completion]) -> Iterator[str]:
        if self._streams_usage:
            yield frame(self._envelope(self.chunk_object, []) | self._totals(completions))
        yield "data: [DONE]\n\n"

    def _frame(self, index: int, content: Json, finish_reason: str | None, fields: Json) -> str:
        choice = {"index": index, "logprobs": None, **content, "finish_reason": finish_reason}
        return frame(self._envelope(self.chunk_object, [choice]) | fields, self.is_long)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        model = self.context.model_name
        return {"id": self.id, "object": kind, "created": self.created, "model": model, "choices": choices}

    def _totals(self, completions: list[Completion]) -> Json:
        # Each prompt counts once, as it was seen by the choice that had to compute it.
        leaders = [
            min(completions[start : start + self.choices], key=lambda each: each.cached_tokens)
            for start in range(0, len(completions), self.choices)
        ]
        prompt = sum(each.prompt_tokens for each in leaders)
        generated = sum(len(each.tokens) for each in completions)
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
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    no_content: ClassVar[Json] = {"delta": {}}
    own_fields = (
        *ChatFields.model_fields,
        *CHAT_FIELDS,
        *("audio", "modalities", "functions", "function_call", "web_search_options", "best_of"),
        *("prediction", "service_tier", "store"),
    )

    def read(self, body: Json) -> list[Generation]:
        fields = validate(ChatFields, body)
        refuse(body, audio=(), modalities=(["text"],), web_search_options=())
        refuse(body, functions=([],), function_call=("none",), best_of=(1, fields.n))
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        self.read_choices(fields)
        conversation = read_conversation(body, self.context.image_placeholders)
        logprobs = (fields.top_logprobs or 0) if fields.logprobs else None
        return [self.generation(conversation, logprobs=logprobs)]

    def choice_content(self, index: int, completion: Completion) -> Json:
        text = completion.text or (None if completion.tool_calls else "")
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if completion.tool_calls:
            message["tool_calls"] = [_call(call) for call in completion.tool_calls]
        return {"message": message, "logprobs": self._logprobs(completion.logprobs)}

    def opening(self) -> Iterator[str]:
        for index in range(self.choices):
            yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def frames(self, index: int, delta: Delta) -> Iterator[str]:
        before, after = split_calls(delta)
        yield from self._call_chunks(index, before)
        texts = {"reasoning_content": delta.reasoning, "content": delta.text}
        content = {name: text for name, text in texts.items() if text}
        if content or delta.logprob:
            logprobs = self._logprobs([delta.logprob] if delta.logprob else [])
            yield self.chunk(index, {"delta": content, "logprobs": logprobs}, delta)
        yield from self._call_chunks(index, after)
        if delta.completion:
            yield self.chunk(index, self.no_content, delta, may_finish=True)

    def _call_chunks(self, index: int, pieces: list[CallDelta]) -> Iterator[str]:
        for piece in pieces:
            call: Json = {"index": piece.index, "function": {"arguments": piece.arguments}}
            if piece.first:
                call |= {"id": piece.id, "type": "function"}
                call["function"]["name"] = piece.name
            yield self.chunk(index, {"delta": {"tool_calls": [call]}})

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json | None:
        return {"content": list(map(self.token_logprob, entries)), "refusal": None} if entries else None


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": dump(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}
