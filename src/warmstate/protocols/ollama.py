"""Ollama's /api/chat and /api/generate are read and written here. A stream is lines of JSON."""

import math
import re
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar

from warmstate.api.results import Completion, Delta, TokenLogprob
from warmstate.errors import RequestError
from warmstate.frontend.generation import Generation
from warmstate.frontend.messages import Conversation, Json, ToolCall, objects, optional
from warmstate.frontend.prompt.infill import Infill
from warmstate.protocols.adapter import Adapter, Context, to_json
from warmstate.protocols.chat_completions import read_conversation
from warmstate.protocols.fields import CHAT_FIELDS, UNSET, StrictFields, refuse, validate

FILL_CONTEXT = -2  # This `num_predict` lets a reply run to the end of the context, as -1 does here.
UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
DURATION_PART = r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})(ns|us|µs|ms|s|m|h)"


class Fields(StrictFields):
    logprobs: bool | None = None
    top_logprobs: int | None = None


class GenerateFields(Fields):
    prompt: str
    suffix: str | None = None
    raw: bool | None = None
    images: list[Any] | None = None


def read_duration(given: Any) -> float:
    """Reads seconds, or a duration in Go's notation such as `1h30m`. A negative one means for ever."""
    text = str(given).strip() if isinstance(given, int | float | str) else ""
    size = text.removeprefix("-")
    if re.fullmatch(r"\d{1,20}(\.\d{1,20})?(e[+-]\d\d)?", size):
        seconds = float(size)
    elif re.fullmatch(f"(?:{DURATION_PART}){{1,8}}", size):
        seconds = sum(float(count) * UNIT_SECONDS[unit] for count, unit in re.findall(DURATION_PART, size))
    else:
        raise RequestError(
            'keep_alive must be a number of seconds, or a duration such as "10m"', "keep_alive"
        )
    return math.inf if seconds and size != text else seconds


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def durations(context: Context) -> Json:
    total_seconds = time.time() - context.arrival_time
    return {"total_duration": int(1e9 * total_seconds), "load_duration": int(1e9 * context.load_seconds)}


class OllamaAdapter(Adapter):
    stream_type = "application/x-ndjson"
    input_field: ClassVar[str]  # A request that lacks this field only loads or unloads its model.
    own_fields: ClassVar[tuple[str, ...]] = (*Fields.model_fields, *CHAT_FIELDS, "keep_alive", "shift")

    def __init__(self, given: Json, context: Context) -> None:
        options = optional(given, "options", dict, "request") or {}
        if options.get("num_predict") == FILL_CONTEXT:
            given = given | {"options": options | {"num_predict": UNSET}}
        super().__init__(given | {"stream": True} if given.get("stream") is None else given, context)
        self._streamed_calls = 0

    @staticmethod
    @abstractmethod
    def content(text: str, reasoning: str = "", calls: Sequence[Json] = ()) -> Json: ...

    @classmethod
    def without_input(cls, model_name: str, is_unloaded: bool) -> Json:
        ending = {"done": True, "done_reason": "unload" if is_unloaded else "load"}
        return {"model": model_name, "created_at": timestamp(time.time()), **cls.content(""), **ending}

    def with_logprobs(self, given: Conversation | Infill | str, fields: Fields) -> list[Generation]:
        return [self.generation(given, logprobs=(fields.top_logprobs or 0) if fields.logprobs else None)]

    def whole(self, completions: list[Completion]) -> Json:
        (completion,) = completions
        body = self._piece(completion.text, completion.reasoning, completion.tool_calls, completion.logprobs)
        return body | self._ending(completion)

    def frames(self, index: int, delta: Delta) -> Iterator[str]:
        if delta.text or delta.reasoning or delta.tool_calls or delta.logprob:
            logprobs = [delta.logprob] if delta.logprob else []
            yield _line(self._piece(delta.text, delta.reasoning, delta.tool_calls, logprobs))
        if delta.completion:
            yield _line(self._piece() | self._ending(delta.completion))

    def progress(self, index: int, fields: Json) -> str:
        return _line(self._piece() | fields)

    def keep_alive(self) -> str:
        return self.progress(0, {})

    def failure(self, error: Exception) -> str:
        return _line({"error": str(error)})

    @staticmethod
    def error_body(status: int, error: Exception) -> Json:
        return {"error": str(error)}

    def _piece(
        self,
        text: str = "",
        reasoning: str = "",
        calls: Sequence[ToolCall] = (),
        logprobs: Sequence[TokenLogprob] = (),
    ) -> Json:
        written = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
            for index, call in enumerate(calls, self._streamed_calls)
        ]
        self._streamed_calls += len(calls)
        piece = {"model": self.context.model_name, "created_at": timestamp(time.time()), "done": False}
        scores = {"logprobs": list(map(self.token_logprob, logprobs))} if logprobs else {}
        return piece | self.content(text, reasoning, written) | scores

    def _ending(self, completion: Completion) -> Json:
        return {
            "done": True,
            "done_reason": "length" if completion.finish_reason == "length" else "stop",
            **durations(self.context),
            "prompt_eval_count": completion.prompt_tokens,
            "prompt_eval_duration": int(1e6 * completion.timings.prompt_ms),
            "eval_count": len(completion.tokens),
            "eval_duration": max(1, int(1e6 * completion.timings.predicted_ms)),  # Clients divide by it.
            **self.extension(completion),
        }


class OllamaChat(OllamaAdapter):
    id_prefix = "chat-"
    input_field = "messages"
    own_fields = (*OllamaAdapter.own_fields, "messages")

    def read(self, body: Json) -> list[Generation]:
        messages = []
        for message, _ in objects(body.get("messages"), "messages"):
            # Clients leave out empty content, and name the tool of a result in another field.
            role, name = str(message.get("role")).lower(), message.get("tool_name") or message.get("name")
            messages.append({**message, "role": role, "content": message.get("content") or "", "name": name})
        # As in Ollama, a last message from the assistant is continued.
        is_continued = (
            bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        )
        chat = {"continue_final_message": is_continued} | body | {"messages": messages}
        conversation = read_conversation(chat, self.context.image_placeholders)
        return self.with_logprobs(conversation, validate(Fields, body))

    @staticmethod
    def content(text: str, reasoning: str = "", calls: Sequence[Json] = ()) -> Json:
        extras = {name: value for name, value in (("thinking", reasoning), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text, **extras}}


class OllamaGenerate(OllamaAdapter):
    id_prefix = "generate-"
    input_field = "prompt"
    own_fields = (*OllamaAdapter.own_fields, *GenerateFields.model_fields)

    def read(self, body: Json) -> list[Generation]:
        fields = validate(GenerateFields, body)
        refuse(body, tools=([],))
        if fields.raw or fields.suffix:
            refuse(body, system=("",), images=([],))
            return self.with_logprobs(
                Infill(fields.prompt, fields.suffix) if fields.suffix else fields.prompt, fields
            )
        chat = body | {"messages": [{"role": "user", "content": fields.prompt, "images": fields.images}]}
        return self.with_logprobs(read_conversation(chat, self.context.image_placeholders), fields)

    @staticmethod
    def content(text: str, reasoning: str = "", calls: Sequence[Json] = ()) -> Json:
        return {"response": text} | ({"thinking": reasoning} if reasoning else {})


def _line(data: Json) -> str:
    return to_json(data) + "\n"
