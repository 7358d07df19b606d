"""OpenAI's Responses is read and written here."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from warmstate.api.results import Completion, Delta, TokenLogprob
from warmstate.core.sampling import Sampling
from warmstate.errors import RequestError
from warmstate.frontend.generation import Generation, Settings
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import (
    Conversation,
    Json,
    Message,
    check_role,
    full_name,
    objects,
    optional,
    required,
)
from warmstate.frontend.output.calls import CallDelta
from warmstate.frontend.reasoning import read_thinking
from warmstate.protocols.adapter import Adapter, Context, frame, split_calls
from warmstate.protocols.conversation import (
    ContentReader,
    describe_tools,
    read_openai_options,
    seal,
    unlist_deferred,
    unseal,
)
from warmstate.protocols.fields import CHAT_FIELDS, StrictFields, refuse, validate
from warmstate.protocols.stored_responses import item_type

CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", "tool_search": "tool_search_call"}
ARGUMENT_FIELDS = ("action", "actions", "operation", "queries", "code")  # OpenAI's own tools use these.
RESULT_FIELDS = ("output", "outputs", "results", "error")  # A call that another server ran has these.
REASONING_PREFIX = "rs_"  # A reasoning item's id begins with this.
LOGPROBS = "message.output_text.logprobs"
ECHOED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
ECHOED_OR_NULL = ("instructions", "max_tool_calls", "safety_identifier", "prompt_cache_key")


class Fields(StrictFields):
    include: list[str] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    store: bool | None = None
    previous_response_id: str | None = None


class InputReader:
    """Reads a request's input items and tools into `conversation`."""

    def __init__(self, body: Json, placeholders: bool, earlier: Sequence[Any] = ()) -> None:
        """`earlier` has the items of the stored responses that the request continues."""
        self.conversation = conversation = Conversation([])
        self.tool_fields: dict[str, Json] = {}  # Each name that the model sees maps to its call's fields.
        self.notices: dict[str, list[str]] = {}
        self._content = ContentReader(placeholders, "\n")
        self._deferred: set[str] = set()
        self._hosted_type: str | None = None  # A tool of this type was given, which only OpenAI can run.
        self._settings = dict(body)
        self._system_messages = 0  # The conversation is known to begin with this many.
        conversation.tools = self._read_tools(body.get("tools"), "tools")
        if instructions := optional(body, "instructions", str, "request"):
            conversation.messages.append(Message("system", instructions))
        items = [*objects(earlier, "previous_response"), *objects(_input_items(body), "input")]
        if not items and not instructions:
            raise RequestError("input must not be empty", "input")
        for number, (item, where) in enumerate(items):
            self._read_item(item, where, number, number == len(items) - 1)
        if self._hosted_type and not self.tool_fields:  # Beside the client's tools, it is just never called.
            raise RequestError(f"tools of type {self._hosted_type!r} are not supported", "tools")
        read_openai_options(conversation, body, self._content)
        can_search = any(each["type"] == CALL_TYPES["tool_search"] for each in self.tool_fields.values())
        unlist_deferred(conversation, self._deferred, can_search)
        read_thinking(conversation, self._settings)

    def _read_item(self, item: Mapping[str, Any], where: str, number: int, is_last: bool) -> None:
        kind, messages = item_type(item), self.conversation.messages
        if kind == "message":
            role = check_role(item.get("role"), ("system", "developer", "user", "assistant"), where)
            if role != "assistant":
                messages.append(Message(role, number=number))
            message = self._assistant(number) if role == "assistant" else messages[-1]
            self._content.add(message, item.get("content"), f"{where}.content", is_last and role == "user")
        elif kind == "reasoning":
            written = self._content.text_of(item.get("content") or item.get("summary"), where)
            self._assistant(number).reasoning = unseal(item.get("encrypted_content")) or written
        elif kind.endswith("_call"):
            self._read_call(item, kind, where, number)
        elif kind == "tool_search_output":
            self._add_result(item, self._add_tools(item, where), where, number)
        elif kind.endswith("_output"):
            self._add_result(item, item.get("output", item.get("result")), where, number)
        elif kind == "additional_tools" and not self._has_begun():
            self.conversation.tools += self._read_tools(item.get("tools"), f"{where}.tools")
        elif kind == "additional_tools":
            messages.append(Message("system", self._add_tools(item, where), number=number))
        elif kind == "configuration_update":
            if item.get("tools") or item.get("text"):
                raise RequestError(f"{where}: a configuration_update can change only reasoning", where)
            self._settings["reasoning"] = item.get("reasoning") or self._settings.get("reasoning")
        elif kind == "item_reference" and str(item.get("id")).startswith(REASONING_PREFIX):
            self.notices.setdefault("missing_reasoning", []).append(item["id"])  # A chat can do without it.
        elif kind == "item_reference":
            problem = f"the item {item.get('id')!r} is not stored here, or no longer"
            raise RequestError(f"{where}: {problem}, so send the item itself (store: false)", where)
        elif text := self._content.text_of(item, where):
            messages.append(Message("system", text, number=number))

    def _has_begun(self) -> bool:
        """Returns whether there is any message other than system messages."""
        messages = self.conversation.messages
        while self._system_messages < len(messages) and messages[self._system_messages].role == "system":
            self._system_messages += 1
        return self._system_messages < len(messages)

    def _assistant(self, number: int) -> Message:
        """Returns the assistant's latest message, since one reply comes back as several items in a row."""
        messages = self.conversation.messages
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant", number=number))
        return messages[-1]

    def _read_call(self, item: Mapping[str, Any], kind: str, where: str, number: int) -> None:
        arguments = item.get("arguments") or {name: item[name] for name in ARGUMENT_FIELDS if item.get(name)}
        if kind == "custom_tool_call":
            arguments = {"input": item.get("input") or ""}
        name = full_name(item.get("namespace"), str(item.get("name") or kind.removesuffix("_call")))
        call = self._content.call(item.get("call_id") or item.get("id"), name, arguments)
        self._assistant(number).calls.append(call)
        if "call_id" not in item and kind not in CALL_TYPES.values():  # No output item will follow.
            found = self._content.text_of([item.get(name) for name in RESULT_FIELDS], where)
            self._add_result(item, found or item.get("status"), where, number)

    def _add_result(self, item: Mapping[str, Any], output: Any, where: str, number: int) -> None:
        call_id = str(item.get("call_id") or item.get("id"))
        result = Message("tool", extra={"tool_call_id": call_id}, number=number)
        self.conversation.messages.append(self._content.add(result, output, f"{where}.output"))

    def _add_tools(self, item: Mapping[str, Any], where: str) -> str:
        """Returns a description of tools that arrive later. In the tool list they would change the prefix."""
        tools = self._read_tools(item.get("tools"), f"{where}.tools")
        self.conversation.later_tools += tools
        return describe_tools(tools)

    def _read_tools(self, given: Any, path: str, namespace: str | None = None) -> list[Json]:
        tools = []
        for tool, where in objects(given, path):
            kind = str(tool.get("type"))
            if kind == "namespace":
                name = required(tool, "name", str, where)
                tools += self._read_tools(tool.get("tools"), f"{where}.tools", name)
            elif kind in CALL_TYPES and (kind != "tool_search" or tool.get("execution") == "client"):
                own_name = kind if kind == "tool_search" else required(tool, "name", str, where)
                name = full_name(namespace, own_name)
                function = self._as_function(tool, name, where) if kind == "custom" else tool
                tools.append(self.conversation.define_tool({**function, "name": name}, where))
                if tool.get("defer_loading") is True and not self._has_begun():
                    self._deferred.add(name)
                self.tool_fields[name] = {"name": own_name, "type": CALL_TYPES[kind]}
                self.tool_fields[name] |= {"namespace": namespace} if namespace else {}
            else:
                self._hosted_type = kind
        return tools

    def _as_function(self, tool: Mapping[str, Any], name: str, where: str) -> Json:
        """Presents a custom tool, which takes free text, as a function with one string argument."""
        text: Json = {"type": "string"}
        if definition := (optional(tool, "format", dict, where) or {}).get("definition"):
            if tool.get("strict") is True:
                raise RequestError(f"the grammar of the strict tool {name!r} cannot be enforced", "tools")
            text["description"] = f"Must follow this grammar:\n{definition}"
            self.notices.setdefault("unenforced_grammars", []).append(name)
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {**tool, "parameters": parameters}


class Responses(Adapter):
    id_prefix = "resp_"
    own_fields = (
        *Fields.model_fields,
        *CHAT_FIELDS,
        *("input", "instructions", "parallel_tool_calls"),
        *("conversation", "prompt", "background", "n"),
        *("truncation", "context_management", "max_tool_calls", "stream_options"),
        *("service_tier", "access_programs", "background_options", "storage_routing", "client_metadata"),
    )

    def __init__(self, given: Json, context: Context) -> None:
        super().__init__(given, context)
        self._sequence = count()
        self._items: list[Json] = []
        self._open: Json | None = None  # This output item is still growing.
        self._text = ""  # This is the open item's text or arguments.
        self._logprobs: list[Json] = []

    def read(self, body: Json) -> list[Generation]:
        fields = validate(Fields, body)
        refuse(body, conversation=(), prompt=(), background=(False,), n=(1,))
        self._stores, self._salt = fields.store is not False, self.shared.cache_salt or ""
        stored, previous_id, items = self.context.stored, fields.previous_response_id, _input_items(body)
        items = stored.resolve(self._salt, items) if isinstance(items, list) else items
        earlier = stored.conversation(self._salt, previous_id) if previous_id else []
        reader = InputReader(body | {"input": items}, self.context.image_placeholders, earlier)
        self._input_json = json.dumps(items or []) if self._stores else ""
        self.notices |= reader.notices
        self._tool_fields = reader.tool_fields
        wants_logprobs = fields.logprobs or fields.top_logprobs or LOGPROBS in (fields.include or ())
        logprobs = (fields.top_logprobs or 0) if wants_logprobs else None
        generation = self.generation(reader.conversation, logprobs=logprobs)
        self._echo = _echo(body, generation.settings, Sampling(**self.context.defaults.sampling))
        return [generation]

    def whole(self, completions: list[Completion]) -> Json:
        (completion,) = completions
        calls = tuple(
            CallDelta(index, call.id, call.name, dump(call.arguments), first=True, last=True)
            for index, call in enumerate(completion.tool_calls)
        )
        delta = Delta(completion.text, completion.reasoning, (), None, completion.cache, completion, calls)
        list(self._frames(delta, completion.logprobs))  # This builds the items as a stream would.
        return self._response(completion)

    def opening(self) -> Iterator[str]:
        yield self._event("created", response=self._response(None))
        yield self.keep_alive()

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
            if kind == "reasoning":
                item = self._begin(REASONING_PREFIX, type=kind, content=[], summary=[])
            else:
                item = self._begin("msg_", type=kind, content=[], role="assistant")
            yield self._item_event("output_item.added", item=item)
            yield self._part_event("content_part.added", part=self._part())
        self._text += text
        self._logprobs += logprobs
        assert self._open is not None
        self._store(self._open | {"content": self._text})  # A client that stops early may refer to it.
        yield self._part_event(f"{self._part()['type']}.delta", delta=text, logprobs=logprobs)

    def _begin(self, id_prefix: str, **item: Any) -> Json:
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
            status = "incomplete" if cut else "completed"
            yield self._done(item | {"status": status, "content": [part], **sealed})
        elif item and item["type"] == "function_call":  # Its last piece never came.
            self._store(item | {"arguments": self._text})
            yield self._done(item | {"status": "incomplete", "arguments": self._text})
        self._open = None

    def _calls(self, pieces: list[CallDelta]) -> Iterator[str]:
        """Streams only function calls, since half of a custom tool's free text could pass for all of it."""
        for piece in pieces:
            if piece.first:
                yield from self._finish_open()
                self._begin("fc_", call_id=piece.id, **self._tool_fields[piece.name])
            item = self._open
            assert item is not None
            self._text += piece.arguments
            if item["type"] == "function_call":
                if piece.first:
                    yield self._item_event("output_item.added", item=item | {"arguments": ""})
                if piece.arguments:
                    yield self._open_event("function_call_arguments.delta", delta=piece.arguments)
            if piece.last:
                yield from self._finish_call(item, json.loads(self._text))

    def _finish_call(self, item: Json, arguments: Json) -> Iterator[str]:
        if item["type"] == "function_call":
            given: Json = {"arguments": self._text}
            yield self._open_event("function_call_arguments.done", name=item["name"], **given)
        elif item["type"] == "custom_tool_call":
            given = {"input": arguments["input"] if isinstance(arguments.get("input"), str) else self._text}
            yield self._item_event("output_item.added", item=item | {"input": ""})
            yield self._open_event("custom_tool_call_input.delta", delta=given["input"])
            yield self._open_event("custom_tool_call_input.done", name=item["name"], **given)
        else:
            given = {"arguments": arguments, "execution": "client"}
            yield self._item_event("output_item.added", item=item | given)
        self._store(item | given)
        yield self._done(item | given | {"status": "completed"})
        self._open = None

    def _store(self, item: Json) -> None:
        if self._stores:
            self.context.stored.keep_item(self._salt, item, len(self._text))

    def _done(self, item: Json) -> str:
        event = self._item_event("output_item.done", item=item)
        self._items.append(item)
        return event

    def _part(self) -> Json:
        if self._open and self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": self._text}
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": self._logprobs}

    def _part_event(self, kind: str, **fields: Any) -> str:
        return self._open_event(kind, content_index=0, **fields)

    def _open_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(kind, item_id=self._open and self._open["id"], **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, output_index=len(self._items), **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return frame({"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields})

    def _response(self, completion: Completion | None) -> Json:
        model = self.context.model_name
        response = {"id": self.id, "object": "response", "created_at": self.created, "model": model}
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
        response |= self.extension(completion)
        if self._stores:
            self.context.stored.keep_response(self._salt, self._input_json, response)
        return response


def _input_items(body: Json) -> Any:
    given = body.get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _echo(body: Json, settings: Settings, defaults: Sampling) -> Json:
    """Returns the fields in which a response must repeat its request. The body has passed its checks."""
    given = {name: value for name, value in body.items() if value is not None}
    choice = given.get("tool_choice", "auto")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        choice = {"mode": "auto", **choice}
    text = given.get("text", {})
    text_format = text.get("format") or {"type": "text"}
    if text_format.get("type") == "json_schema":
        named = {name: value for name, value in text_format.items() if value is not None}
        text_format = {"name": "response", "description": "", "strict": False} | named
    reasoning = given.get("reasoning")
    return {
        **{name: given.get(name) for name in ECHOED_OR_NULL},
        **{name: given.get(name, getattr(defaults, name)) for name in ECHOED_SAMPLING},
        "max_output_tokens": settings.max_tokens or None,
        "top_logprobs": settings.sampling.get("logprobs", 0),
        "tools": [_echo_tool(tool) for tool in given.get("tools", [])],
        "tool_choice": choice,
        "parallel_tool_calls": given.get("parallel_tool_calls") is not False,
        "reasoning": {"effort": None, "summary": None, **(reasoning if isinstance(reasoning, dict) else {})},
        "text": text | {"format": text_format},
        "metadata": given.get("metadata", {}),
        "previous_response_id": given.get("previous_response_id") or None,
        "truncation": "disabled",
        "service_tier": "default",
        "store": given.get("store", True),
        "background": False,
    }


def _echo_tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool
    return {"description": None, "parameters": None, **tool, "strict": tool.get("strict") is True}
