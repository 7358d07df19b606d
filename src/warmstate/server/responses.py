"""OpenAI's Responses. The server stores no conversations, only items that a request may refer to."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from pydantic import BaseModel, ConfigDict

from warmstate.chat.calls import CallDelta
from warmstate.chat.literals import dump
from warmstate.chat.messages import Json
from warmstate.chat.responses_format import REASONING_PREFIX, InputReader
from warmstate.chat.sealed import seal
from warmstate.engine.generation import Generation
from warmstate.engine.results import Completion, Delta, TokenLogprob
from warmstate.server.adapter import Adapter, frame, split_calls
from warmstate.server.fields import CHAT_FIELDS, refuse, validate
from warmstate.server.responses_echo import echo

LOGPROBS = "message.output_text.logprobs"


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")

    include: list[str] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    store: bool | None = None


class Responses(Adapter):
    id_prefix = "resp_"
    own_fields = (
        *Fields.model_fields,
        *CHAT_FIELDS,
        *("input", "instructions", "parallel_tool_calls"),
        *("previous_response_id", "conversation", "prompt", "background", "n"),
        *("truncation", "context_management", "max_tool_calls", "stream_options", "prompt_cache_retention"),
        *("service_tier", "access_programs", "background_options", "storage_routing", "client_metadata"),
    )

    def read(self, body: Json) -> list[Generation]:
        fields = validate(Fields, body)
        refuse(body, previous_response_id=(), conversation=(), prompt=(), background=(False,), n=(1,))
        self._stores, self._salt = fields.store is not False, self.shared.cache_salt or ""
        if isinstance(body.get("input"), list):
            body = body | {"input": self.context.stored_items.resolve(self._salt, body["input"])}
        reader = InputReader(body, self.context.image_placeholders)
        if reader.missing_reasoning:
            self.notices["missing_reasoning"] = reader.missing_reasoning
        if reader.unenforced_grammars:
            self.notices["unenforced_grammars"] = reader.unenforced_grammars
        wants_logprobs = fields.logprobs or fields.top_logprobs or LOGPROBS in (fields.include or ())
        generation = self.generation(
            reader.conversation, logprobs=(fields.top_logprobs or 0) if wants_logprobs else None
        )
        self._tool_fields = reader.tool_fields
        self._echo = echo(body, generation.settings, self.context.defaults.sampling)
        self._sequence = count()
        self._items: list[Json] = []
        self._open: Json | None = None  # the item that is growing
        self._text = ""  # its text or arguments
        self._logprobs: list[Json] = []
        return [generation]

    def whole(self, completions: list[Completion]) -> Json:
        (completion,) = completions
        calls = [
            CallDelta(index, call.id, call.name, dump(call.arguments), first=True, last=True)
            for index, call in enumerate(completion.tool_calls)
        ]
        delta = Delta(
            completion.text, completion.reasoning, (), None, completion.cache, completion, tuple(calls)
        )
        for _ in self._frames(delta, completion.logprobs):  # the items are built as they would be streamed
            pass
        return self._response(completion)

    def opening(self) -> Iterator[str]:
        yield self._event("created", response=self._response(None))
        yield self.keep_alive()

    def keep_alive(self) -> str:
        return self.progress(0, {})

    def progress(self, index: int, fields: Json) -> str:
        return self._event("in_progress", response=self._response(None), **fields)

    def frames(self, index: int, delta: Delta) -> Iterator[str]:
        return self._frames(delta, [delta.logprob] if delta.logprob else [])

    def closing(self, completions: list[Completion]) -> Iterator[str]:
        response = self._response(completions[0])
        yield self._event(response["status"], response=response, timings=response["timings"])

    def failure(self, error: Exception) -> str:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._response(None) | failed)

    def _frames(self, delta: Delta, entries: Sequence[TokenLogprob]) -> Iterator[str]:
        before, after = split_calls(delta)
        logprobs = [self.token_logprob(entry) for entry in entries if entry.in_text]
        yield from self._calls(before)
        if delta.reasoning:
            yield from self._grow("reasoning", delta.reasoning, [])
        if delta.text or (logprobs and self._open and self._open["type"] == "message"):
            yield from self._grow("message", delta.text, logprobs)
        yield from self._calls(after)
        if delta.completion:
            yield from self._finish_open(cut=delta.completion.finish_reason == "length")

    def _grow(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[str]:
        if self._open is None or self._open["type"] != kind:
            yield from self._finish_open()
            details: Json = {"summary": []} if kind == "reasoning" else {"role": "assistant"}
            item = self._begin(
                REASONING_PREFIX if kind == "reasoning" else "msg_", {"type": kind, "content": [], **details}
            )
            yield self._item_event("output_item.added", item=item)
            yield self._part_event("content_part.added", part=self._part())
        self._text += text
        self._logprobs += logprobs
        assert self._open is not None
        self._store(self._open | {"content": self._text})  # a client that stops the stream refers to it too
        yield self._part_event(f"{self._part()['type']}.delta", delta=text, logprobs=logprobs)

    def _begin(self, id_prefix: str, item: Json) -> Json:
        self._open = {"id": id_prefix + secrets.token_hex(12), "status": "in_progress", **item}
        self._text, self._logprobs = "", []
        return self._open

    def _finish_open(self, cut: bool = False) -> Iterator[str]:
        item = self._open
        if item and item["type"] in ("reasoning", "message"):
            part = self._part()
            yield self._part_event(f"{part['type']}.done", text=self._text, logprobs=self._logprobs)
            yield self._part_event("content_part.done", part=part)
            sealed = {"encrypted_content": seal(self._text)} if item["type"] == "reasoning" else {}
            yield self._done(
                item | {"status": "incomplete" if cut else "completed", "content": [part], **sealed}
            )
        elif item and item["type"] == "function_call":  # its last piece never came
            self._store(item | {"arguments": self._text})
            yield self._done(item | {"status": "incomplete", "arguments": self._text})
        self._open = None

    def _calls(self, pieces: list[CallDelta]) -> Iterator[str]:
        """Only functions stream. Half of a custom tool's free text could pass for all of it."""
        for piece in pieces:
            if piece.first:
                yield from self._finish_open()
                self._begin("fc_", {"call_id": piece.id, **self._tool_fields[piece.name]})
            item = self._open
            assert item is not None
            self._text += piece.arguments
            if item["type"] == "function_call":
                if piece.first:
                    yield self._item_event("output_item.added", item=item | {"arguments": ""})
                if piece.arguments:
                    yield self._item_event(
                        "function_call_arguments.delta", item_id=item["id"], delta=piece.arguments
                    )
            if piece.last:
                yield from self._finish_call(item, json.loads(self._text))

    def _finish_call(self, item: Json, arguments: Json) -> Iterator[str]:
        if item["type"] == "function_call":
            given: Json = {"arguments": self._text}
            yield self._item_event(
                "function_call_arguments.done", item_id=item["id"], name=item["name"], **given
            )
        elif item["type"] == "custom_tool_call":
            given = {"input": arguments["input"] if isinstance(arguments.get("input"), str) else self._text}
            yield self._item_event("output_item.added", item=item | {"input": ""})
            yield self._item_event("custom_tool_call_input.delta", item_id=item["id"], delta=given["input"])
            yield self._item_event(
                "custom_tool_call_input.done", item_id=item["id"], name=item["name"], **given
            )
        else:
            given = {"arguments": arguments, "execution": "client"}
            yield self._item_event("output_item.added", item=item | given)
        self._store(item | given)
        yield self._done(item | given | {"status": "completed"})
        self._open = None

    def _store(self, item: Json) -> None:
        if self._stores:
            self.context.stored_items.keep(self._salt, item, len(self._text))

    def _done(self, item: Json) -> str:
        event = self._item_event("output_item.done", item=item)
        self._items.append(item)
        return event

    def _part(self) -> Json:
        if self._open and self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": self._text}
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": self._logprobs}

    def _part_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(kind, item_id=self._open and self._open["id"], content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, output_index=len(self._items), **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return frame(
            {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}, named=True
        )

    def _response(self, completion: Completion | None) -> Json:
        response = {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.context.model_name,
        }
        response |= self._echo | {"status": "in_progress", "output": self._items}
        response |= dict.fromkeys(("error", "incomplete_details", "usage", "completed_at"))
        if completion is None:
            return response
        response["usage"] = {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(completion.tokens),
            "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
            "total_tokens": completion.prompt_tokens + len(completion.tokens),
        }
        if completion.finish_reason == "length" and self.shared.token_limit() != 0:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        return response | self.extension(completion)
