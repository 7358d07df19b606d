"""Works around what the templates of Gemma 4, gpt-oss, LFM2 and Nemotron Nano 2 refuse, drop or garble."""

import re
import secrets
from collections.abc import Callable
from typing import Any

from warmstate.frontend.literals import dump, map_strings
from warmstate.frontend.messages import Json
from warmstate.frontend.tokenizer import PLAIN_MARK
from warmstate.frontend.tool_formats.base import ToolFormat
from warmstate.frontend.tool_formats.gemma4 import CALL, Gemma4
from warmstate.frontend.tool_formats.harmony import PREAMBLE, Harmony
from warmstate.frontend.tool_formats.json_list import JsonList
from warmstate.frontend.tool_formats.pythonic import Pythonic, escaped

Render = Callable[[list[Json], list[Json]], str]  # of messages and tools, as the template takes them
QUESTION = {"role": "user", "content": "QUESTION"}
SCHEMA_WORDS = ("description", "type", "properties", "required", "nullable")

# A switch is a word of its own. The template also finds one in a path such as src/thinker.py.
NOT_A_SWITCH = re.compile(r"(?<=\S)/(?=think)|/(?=(?:no_)?think(?:[\w/-]|\.\w))")

PATCHES = {
    # For each message these scan all the others, which takes seconds in a long conversation.
    "{%- set prev_nt.found = true -%}": "{%- set prev_nt.found = true -%}{%- break -%}",
    "{%- set ns_tool_scan.stopped = true -%}": "{%- set ns_tool_scan.stopped = true -%}{%- break -%}",
    "{%- for future_message in loop_messages[loop.index:] %}": (
        "{%- for future_message in (message.next_answer if message.next_answer is defined "
        "else loop_messages[loop.index:]) %}"
    ),
    # gpt-oss's template shows a list of objects as any[], and escapes a tool's result again.
    " or inner_type|length > 50": "",
    '<|message|>" + message.content|tojson + "<|end|>': '<|message|>" + message.content + "<|end|>',
    # Nemotron Nano 2's template stops thinking only for /no_think in a message.
    "ns.enable_thinking is defined and ns.enable_thinking is false": (
        "not (enable_thinking if enable_thinking is defined else ns.enable_thinking)"
    ),
}


def patched(source: str) -> str:
    for published, ours in PATCHES.items():
        source = source.replace(published, ours)
    return source


class Repairs:
    """For the templates that need none."""

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        return render(messages, tools)


def find_repairs(tool_format: ToolFormat, probe: Render) -> Repairs:
    """`probe` returns an empty text where the template fails."""
    if isinstance(tool_format, Harmony):
        return _HarmonyRepairs(tool_format)
    if isinstance(tool_format, Gemma4):
        return _GemmaRepairs(tool_format, probe)
    if isinstance(tool_format, Pythonic):
        return _PythonicRepairs(tool_format, probe)
    if isinstance(tool_format, JsonList):
        return _SwitchRepairs()
    return Repairs()


class _SwitchRepairs(Repairs):
    """The template obeys and deletes /think and /no_think wherever they stand in a message."""

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        return render([self._message(message) for message in messages], tools)

    @staticmethod
    def _message(message: Json) -> Json:
        if message["role"] not in ("system", "user"):
            return message
        return message | {"content": NOT_A_SWITCH.sub(f"/{PLAIN_MARK}", message["content"])}


class _HarmonyRepairs(Repairs):
    """The template refuses a call with both a thought and text, and some defaults."""

    def __init__(self, tool_format: Harmony) -> None:
        self._before_preamble = tool_format.thoughts.end + PREAMBLE

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        messages = _with_next_answers([self._with_preamble(message) for message in messages])
        return render(messages, [tool | {"function": self._function(tool["function"])} for tool in tools])

    def _with_preamble(self, message: Json) -> Json:
        """The text goes where the model wrote it: into a message of its own, after the thought."""
        if not ("tool_calls" in message and message.get("reasoning_content") and message["content"]):
            return message
        thought = message["reasoning_content"] + self._before_preamble + message["content"]
        return message | {"reasoning_content": thought, "content": ""}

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


class _GemmaRepairs(Repairs):
    """It puts the text that came before a call after the call's results, and ends the turn there, so the
    model takes it for its answer. And it leaves out each parameter that is named like a word of a schema.
    """

    def __init__(self, tool_format: Gemma4, probe: Render) -> None:
        self._mark = secrets.token_hex(16)  # that no message can hold
        self._marked = re.compile(rf"({re.escape(tool_format.opener + CALL)})?{self._mark}([0-9]+);")
        called = probe([QUESTION, _calling({}) | {"content": "PREAMBLE"}], [])
        self._moves_text = "PREAMBLE" in called.rpartition(tool_format.opener)[2]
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
        """A mark in the first call's name says where the text belongs."""
        if not (message["role"] == "assistant" and "tool_calls" in message and message["content"]):
            return message
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": f"{self._mark}{number};{first['function']['name']}"}
        return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}


class _PythonicRepairs(Repairs):
    """Older ones write no calls at all. Newer ones escape nothing in a string, which a model would copy."""

    def __init__(self, tool_format: Pythonic, probe: Render) -> None:
        self._tool_format = tool_format
        self._mark = secrets.token_hex(16)
        called = probe([QUESTION, _calling({"text": "A'B"})], [])
        self._writes_calls = tool_format.opener in called
        self._escapes = "'A'B'" not in called

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        return render([self._message(message) for message in messages], tools).replace(self._mark, PLAIN_MARK)

    def _message(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        if not self._writes_calls:
            functions = [call["function"] for call in message["tool_calls"]]
            listing = self._tool_format.listing([(each["name"], each["arguments"]) for each in functions])
            return message | {
                "content": message["content"] + self._tool_format.opener + listing + self._tool_format.closer
            }
        calls = []
        for call in message["tool_calls"]:
            arguments = {key: self._value(value) for key, value in call["function"]["arguments"].items()}
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"tool_calls": calls}

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):  # Python prints it, and would spell a plain-text mark out as escapes
            return map_strings(value, lambda text: text.replace(PLAIN_MARK, self._mark))
        return escaped(value) if isinstance(value, str) and not self._escapes else value


def _calling(arguments: Json) -> Json:
    call = {"id": "call_0001", "type": "function", "function": {"name": "PROBE", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _with_next_answers(messages: list[Json]) -> list[Json]:
    """For the shortcut through gpt-oss's template, which drops the thoughts that an answer has followed."""
    noted: list[Json] = []
    next_answer: list[Json] = []
    for message in reversed(messages):
        noted.append(message | {"next_answer": next_answer} if "tool_calls" in message else message)
        if message["role"] == "assistant" and "tool_calls" not in message:
            next_answer = [{"role": "assistant", "content": ""}]
    return noted[::-1]


def _with_responses(messages: list[Json]) -> list[Json]:
    """Results inside the message that called. Gemma 4's first template knows no other form, and the next one
    fails on a result whose id is missing.
    """
    folded: list[Json] = []
    names: dict[str, str] = {}
    for message in messages:
        if message["role"] == "tool" and names:
            calls, responses = folded[-1]["tool_calls"], folded[-1]["tool_responses"]
            in_its_place = calls[min(len(responses), len(calls) - 1)]["function"]["name"]
            name = names.get(message.get("tool_call_id", "")) or message.get("name") or in_its_place
            responses.append({"name": name, "response": message["content"]})
        else:
            names = {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
            folded.append(message | {"tool_responses": []} if names else message)
    return folded


def _with_marked_names(holder: Json) -> Json:
    """The mark hides a name from the template's filter, and the tokenizer drops it."""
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
