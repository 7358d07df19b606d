"""Reads a conversation in Chat Completions form, which is also the Python API's."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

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
    full_name,
    objects,
    optional,
    required,
)
from warmstate.frontend.output.calls import CallDelta
from warmstate.frontend.reasoning import read_thinking
from warmstate.frontend.tags import THINK_CLOSE, THINK_OPEN
from warmstate.protocols.adapter import Adapter, frame, split_calls
from warmstate.protocols.content import ContentReader
from warmstate.protocols.fields import CHAT_FIELDS, refuse, validate

MAX_CHOICES = 16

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
        conversation.reply_start, conversation.reasoning_start = last.content, last.reasoning or ""
        if last.content.startswith(THINK_OPEN) and not last.reasoning:
            thought, closed, answer = last.content.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
            conversation.reply_start = answer.lstrip("\n")
            conversation.reasoning_start = thought.strip() if closed else thought.lstrip("\n")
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
