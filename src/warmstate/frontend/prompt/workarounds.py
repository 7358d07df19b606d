"""These workarounds mend what published templates drop, refuse or write otherwise than their models."""

import hashlib
import re
import secrets
from collections.abc import Callable
from typing import Any

from warmstate.frontend.literals import dump, map_strings
from warmstate.frontend.messages import Json
from warmstate.frontend.tokenizer import PLAIN_MARK
from warmstate.frontend.tool_formats.atem import Atem
from warmstate.frontend.tool_formats.base import ListToolFormat, ToolFormat
from warmstate.frontend.tool_formats.gemma4 import CALL, Gemma4
from warmstate.frontend.tool_formats.harmony import PREAMBLE, Harmony
from warmstate.frontend.tool_formats.inkling import Inkling
from warmstate.frontend.tool_formats.json_list import Granite3, JsonList
from warmstate.frontend.tool_formats.mistral import ID_CHARS, Mistral
from warmstate.frontend.tool_formats.pythonic import Pythonic, escaped

Render = Callable[[list[Json], list[Json]], str]  # This takes messages and tools in the template's form.
QUESTION = {"role": "user", "content": "QUESTION"}
SCHEMA_WORDS = ("description", "type", "properties", "required", "nullable")

# A real /think switch is a word of its own, but the template also finds one in src/thinker.py.
NOT_A_SWITCH = re.compile(r"(?<=\S)/(?=think)|/(?=(?:no_)?think(?:[\w/-]|\.\w))")

PATCHES = {
    # These loops scan all the messages for each message, which takes seconds in a long conversation.
    "{%- set prev_nt.found = true -%}": "{%- set prev_nt.found = true -%}{%- break -%}",
    "{%- set ns_tool_scan.stopped = true -%}": "{%- set ns_tool_scan.stopped = true -%}{%- break -%}",
    "{%- for future_message in loop_messages[loop.index:] %}": (
        "{%- for future_message in (message.next_answer if message.next_answer is defined "
        "else loop_messages[loop.index:]) %}"
    ),
    # The template of gpt-oss shows a list of objects as any[], and escapes a tool's result again.
    " or inner_type|length > 50": "",
    '<|message|>" + message.content|tojson + "<|end|>': '<|message|>" + message.content + "<|end|>',
    # Nemotron Nano 2's template stops thinking only for /no_think in a message.
    "ns.enable_thinking is defined and ns.enable_thinking is false": (
        "not (enable_thinking if enable_thinking is defined else ns.enable_thinking)"
    ),
    # Ministral's template refuses an empty reply.
    "raise_exception('Assistant message must have a string or a list of chunks in content or a list of "
    "tool calls.')": "''",
}


def patched(source: str) -> str:
    for published, ours in PATCHES.items():
        source = source.replace(published, ours)
    return source


class Workarounds:
    """The base class changes nothing, and serves the templates that need no workaround."""

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        return render(messages, tools)

    def variables(self, options: Json) -> Json:
        """Returns a request's options under the names that the template reads."""
        return options


def find_workarounds(tool_format: ToolFormat, probe: Render) -> Workarounds:
    """Chooses the workarounds for a tool format. `probe` returns an empty text if the template fails."""
    if isinstance(tool_format, Harmony):
        return _HarmonyWorkarounds()
    if isinstance(tool_format, Atem):
        return _AtemWorkarounds()
    if isinstance(tool_format, Inkling):
        return _InklingWorkarounds()
    if isinstance(tool_format, Gemma4):
        return _GemmaWorkarounds(probe)
    if isinstance(tool_format, Pythonic):
        return _PythonicWorkarounds(probe)
    if isinstance(tool_format, Mistral):
        return _MistralWorkarounds(probe)
    if isinstance(tool_format, Granite3):
        return _GraniteWorkarounds()
    if isinstance(tool_format, JsonList):
        return _SwitchWorkarounds()
    return Workarounds()


class _SwitchWorkarounds(Workarounds):
    """Nemotron Nano 2's template obeys and deletes /think and /no_think wherever they stand in a message."""

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        def hide(message: Json) -> Json:
            return message | {"content": NOT_A_SWITCH.sub(f"/{PLAIN_MARK}", message["content"])}

        return render([hide(m) if m["role"] in ("system", "user") else m for m in messages], tools)


class _GraniteWorkarounds(Workarounds):
    """Granite 3's template writes no calls."""

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        return render([_with_calls_as_text(message, Granite3()) for message in messages], tools)


class _HarmonyWorkarounds(Workarounds):
    """The template of gpt-oss refuses a call with both reasoning and text, and non-string defaults."""

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        messages = _with_next_answers([self._with_preamble(message) for message in messages])
        return render(messages, [tool | {"function": self._function(tool["function"])} for tool in tools])

    @staticmethod
    def _with_preamble(message: Json) -> Json:
        """Puts the text where the model wrote it: in a harmony message of its own, after the reasoning."""
        if not ("tool_calls" in message and message.get("reasoning_content") and message["content"]):
            return message
        reasoning = message["reasoning_content"] + Harmony.text_end + PREAMBLE + message["content"]
        return message | {"reasoning_content": reasoning, "content": ""}

    @staticmethod
    def _function(function: Json) -> Json:
        properties = (function.get("parameters") or {}).get("properties")
        if not isinstance(properties, dict):
            return function
        repaired = dict(properties)
        for name, schema in properties.items():
            is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
            if is_choice and not isinstance(schema.get("default", ""), str):
                repaired[name] = schema | {"default": dump(schema["default"])}
        return function | {"parameters": function["parameters"] | {"properties": repaired}}


class _AtemWorkarounds(Workarounds):
    """Muse Glimmer's template drops the text before a call, and has a name of its own for the effort."""

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        mended = []
        for message in _with_named_results(messages):
            if "tool_calls" in message and message["content"]:
                mended.append(message | {"tool_calls": [], "end_turn": False})
                message = message | {"content": "", "reasoning_content": ""}
            mended.append(message)
        return render(mended, tools)

    def variables(self, options: Json) -> Json:
        return {"reasoning_strength": options.get("reasoning_effort")} | options


class _InklingWorkarounds(Workarounds):
    """Inkling's template has an effort but no switch, and refuses a call in a reply that has a `name`."""

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        unnamed = [each | {"name": ""} if each["role"] == "assistant" else each for each in messages]
        # The model writes its first header itself, except with the first Inkling's template.
        return render(_with_named_results(unnamed), tools).removesuffix(Inkling.next_message)

    def variables(self, options: Json) -> Json:
        return {"reasoning_effort": "none"} | options if options.get("enable_thinking") is False else options


class _GemmaWorkarounds(Workarounds):
    """Gemma 4's template moves the text before a call to after the call's results, and ends the turn, so
    the model takes it for its answer. It also leaves out any parameter that is named like a schema keyword.
    """

    def __init__(self, probe: Render) -> None:
        self._mark = secrets.token_hex(16)  # No real message can hold this text.
        self._marked = re.compile(rf"({re.escape(Gemma4.opener + CALL)})?{self._mark}([0-9]+);")
        called = probe([QUESTION, _calling({}) | {"content": "PREAMBLE"}], [])
        self._moves_text = "PREAMBLE" in called.rpartition(Gemma4.opener)[2]
        responses = {"tool_responses": [{"name": "PROBE", "response": "RESULT"}]}
        self._takes_responses = "RESULT" in probe([QUESTION, _calling({}) | responses], [])
        schema = {"type": "object", "properties": {"type": {"type": "string", "description": "SHOWN"}}}
        tool = {"type": "function", "function": {"name": "PROBE", "description": "", "parameters": schema}}
        self._hides_parameters = "SHOWN" not in probe([QUESTION], [tool])

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        if self._hides_parameters:
            tools = [tool | {"function": _with_marked_names(tool["function"])} for tool in tools]
        if self._takes_responses:
            messages = _with_responses(messages)
        if not self._moves_text:
            return render(messages, tools)

        def put_back(mark: re.Match[str]) -> str:
            return messages[int(mark[2])]["content"].strip() + mark[1] if mark[1] else ""

        marked = [self._without_text(message, number) for number, message in enumerate(messages)]
        return self._marked.sub(put_back, render(marked, tools))

    def _without_text(self, message: Json, number: int) -> Json:
        """Removes the text before a call. A mark in the first call's name says where to put it back."""
        if not (message["role"] == "assistant" and "tool_calls" in message and message["content"]):
            return message
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": f"{self._mark}{number};{first['function']['name']}"}
        return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}


class _PythonicWorkarounds(Workarounds):
    """Older LFM2 templates write no calls. Newer ones leave strings unescaped, which a model would copy."""

    def __init__(self, probe: Render) -> None:
        self._mark = secrets.token_hex(16)
        called = probe([QUESTION, _calling({"text": "A'B"})], [])
        self._writes_calls = Pythonic.opener in called
        self._escapes = "'A'B'" not in called

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        return render([self._message(message) for message in messages], tools).replace(self._mark, PLAIN_MARK)

    def _message(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        if not self._writes_calls:
            return _with_calls_as_text(message, Pythonic())
        calls = []
        for call in message["tool_calls"]:
            arguments = {key: self._value(value) for key, value in call["function"]["arguments"].items()}
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"tool_calls": calls}

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):  # The template prints a list with repr(), which would escape PLAIN_MARK.
            return map_strings(value, lambda text: text.replace(PLAIN_MARK, self._mark))
        return escaped(value) if isinstance(value, str) and not self._escapes else value


class _MistralWorkarounds(Workarounds):
    """Mistral's templates may want ids of nine characters, take reasoning only as part of the content, and
    refuse a question that interrupts a tool loop.
    """

    def __init__(self, probe: Render) -> None:
        reply = {"role": "assistant", "content": self._parts("REASONING", "ANSWER")}
        self._takes_reasoning = "REASONING" in probe([QUESTION, reply], [])
        interrupted = [QUESTION, _calling({}), {"role": "tool", "content": "OUTCOME"}, QUESTION]
        self._needs_answers = not probe([self._message(message) for message in interrupted], [])

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        mended: list[Json] = []
        for message in messages:
            if self._needs_answers and mended and (mended[-1]["role"], message["role"]) == ("tool", "user"):
                mended.append({"role": "assistant", "content": ""})
            mended.append(self._message(message))
        return render(mended, tools)

    def _message(self, message: Json) -> Json:
        changes: Json = {}
        if message["role"] == "tool":
            changes["tool_call_id"] = self._short_id(message.get("tool_call_id"))
        if calls := message.get("tool_calls"):
            changes["tool_calls"] = [call | {"id": self._short_id(call["id"])} for call in calls]
        if self._takes_reasoning and message.get("reasoning_content"):
            changes["content"] = self._parts(message["reasoning_content"], message["content"])
        return message | changes

    @staticmethod
    def _parts(reasoning: str, text: str) -> list[Json]:
        return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]

    @staticmethod
    def _short_id(given: object) -> str:
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_CHARS]


def _calling(arguments: Json) -> Json:
    call = {"id": "call_0001", "type": "function", "function": {"name": "PROBE", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _with_calls_as_text(message: Json, tool_format: ListToolFormat) -> Json:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    listing = tool_format.listing([(each["name"], each["arguments"]) for each in functions])
    return message | {"content": message["content"] + tool_format.opener + listing + tool_format.closer}


def _with_next_answers(messages: list[Json]) -> list[Json]:
    """Tells gpt-oss's patched template whether an answer follows each call, so that it need not search."""
    noted: list[Json] = []
    next_answer: list[Json] = []
    for message in reversed(messages):
        noted.append(message | {"next_answer": next_answer} if "tool_calls" in message else message)
        if message["role"] == "assistant" and "tool_calls" not in message:
            next_answer = [{"role": "assistant", "content": ""}]
    return noted[::-1]


def _with_named_results(messages: list[Json]) -> list[Json]:
    """Names each result after the call with its id, or else the call in its place.

    A template would search the whole conversation for the id, which is slow and may find a later call.
    """
    named = []
    calls: list[Json] = []
    names: dict[str, str] = {}
    place = 0
    for message in messages:
        if message["role"] == "tool" and calls:
            in_its_place = calls[min(place, len(calls) - 1)]["function"]["name"]
            name = names.get(message.get("tool_call_id", "")) or message.get("name") or in_its_place
            message, place = message | {"name": name}, place + 1
        else:
            calls, place = message.get("tool_calls", []), 0
            names = {call["id"]: call["function"]["name"] for call in calls}
        named.append(message)
    return named


def _with_responses(messages: list[Json]) -> list[Json]:
    """Moves tool results into the message that made the calls. Gemma 4's first template knows no other form,
    and its second fails on a result whose id is missing.
    """
    folded: list[Json] = []
    for message in _with_named_results(messages):
        if message["role"] == "tool" and folded and "tool_responses" in folded[-1]:
            folded[-1]["tool_responses"].append({"name": message["name"], "response": message["content"]})
        else:
            folded.append(message | {"tool_responses": []} if "tool_calls" in message else message)
    return folded


def _with_marked_names(holder: Json) -> Json:
    """Hides parameter names from the template's keyword filter, with a mark that the tokenizer drops."""
    marked = dict(holder)
    for keyword in ("parameters", "items"):
        if isinstance(holder.get(keyword), dict):
            marked[keyword] = _with_marked_names(holder[keyword])
    if isinstance(holder.get("properties"), dict):
        marked["properties"] = {}
        for name, schema in holder["properties"].items():
            shown = name + PLAIN_MARK if name in SCHEMA_WORDS else name
            marked["properties"][shown] = _with_marked_names(schema) if isinstance(schema, dict) else schema
    return marked
