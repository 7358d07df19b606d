"""This module renders conversations with the model's chat template, and probes what the template can do."""

import contextlib
import json
import logging
import re
import secrets
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

from warmstate.errors import ModelError, RequestError
from warmstate.frontend.messages import Json, Message, ToolCall
from warmstate.frontend.output.calls import CallOptions
from warmstate.frontend.output.parser import make_parser
from warmstate.frontend.prompt.normalisation import TemplateCapabilities, normalise, with_reasoning_apart
from warmstate.frontend.prompt.sandbox import compile_template
from warmstate.frontend.prompt.simple_schemas import SimpleSchemas
from warmstate.frontend.prompt.template_file import one_source
from warmstate.frontend.prompt.workarounds import Workarounds, find_workarounds, patched
from warmstate.frontend.reasoning import EFFORTS
from warmstate.frontend.tags import CALL_CLOSE, CALL_OPEN, KEY_CLOSE, THINK_CLOSE, THINK_OPEN, VALUE_CLOSE
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.frontend.tool_formats.atem import Atem
from warmstate.frontend.tool_formats.base import ToolFormat
from warmstate.frontend.tool_formats.gemma4 import Gemma4
from warmstate.frontend.tool_formats.glm import Glm
from warmstate.frontend.tool_formats.harmony import Harmony
from warmstate.frontend.tool_formats.inkling import Inkling
from warmstate.frontend.tool_formats.json_list import Granite3, JsonList
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.frontend.tool_formats.llama3 import Llama3
from warmstate.frontend.tool_formats.mistral import Mistral
from warmstate.frontend.tool_formats.pythonic import Pythonic
from warmstate.frontend.tool_formats.qwen_xml import QwenXml

log = logging.getLogger("warmstate")

# These are arguments of transformers' `apply_chat_template`, and not variables that a client may set.
RESERVED_OPTIONS = (
    *("self", "conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
)
KEEP_THINKING = {"preserve_thinking": True, "truncate_history_thinking": False}
DROPS_OLD_THINKING = re.compile(r"loop\.index0\s*>\s*\w+\.\w+")
THINKING_DEFAULT = re.compile(r"enable_thinking\s*(?:is\s|\|)")
TODAY = re.compile(r"strftime_now\([^()]*\)")
PROBE_CALL = ToolCall("call_0001", "PROBE", {"yes": True, "no": False, "nothing": None, "text": "SOME TEXT"})
QUESTION = Message("user", "QUESTION")
ANSWER = Message("assistant", "ANSWER", reasoning="REASONING")
CALLING_TWICE = Message("assistant", calls=[PROBE_CALL] * 2)
# No template has this word of its own, as Mistral's have RESULT.
PROBE_RESULT = Message("tool", "OUTCOME", extra={"tool_call_id": PROBE_CALL.id})
NO_PARAMETERS = {"type": "object", "properties": {}}
PROBE_FUNCTION = {"name": "PROBE", "description": "", "parameters": NO_PARAMETERS}
PROBE_TOOL = {"type": "function", "function": PROBE_FUNCTION}
PLAIN_JSON = json.JSONEncoder(ensure_ascii=False, default=str)
FALLBACK = "so tools are described in the system message, and called as JSON in <tool_call> tags"


class NoTemplateError(ModelError):
    """There is no template, or what stands in its place leaves the messages out."""


@dataclass(frozen=True)
class MessageDelimiters:
    """A template writes these between two messages, whatever the role of the second."""

    usual: str
    before_result: bool = True  # The usual delimiter stands between a call and its result.
    after_result: str | None = None  # This one follows a result, if the usual one does not.
    inside_reply: bool = False  # The usual delimiter also stands between a reply's reasoning and its call.
    long_result_header: bool = False  # The tool's name stands between the usual delimiter and a result.


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, source: str | None = None, preserve_thinking: bool = False
    ) -> None:
        if not source and not tokenizer.hf.chat_template:
            raise NoTemplateError("the model has no chat template")
        self._source = patched(source or one_source(tokenizer.hf.chat_template))
        if "messages" not in self._source:  # The source may be a mere name, or in Ollama's language.
            raise NoTemplateError("the chat template never reads the messages")
        if preserve_thinking and "preserve_thinking" not in self._source:
            self._source = DROPS_OLD_THINKING.sub(r"(preserve_thinking or \g<0>)", self._source)
        if "current_date" not in self._source:  # A client can then keep its prompt from changing at midnight.
            self._source = TODAY.sub(r"(current_date or \g<0>)", self._source)
        self._variables: Json = {"documents": None, **tokenizer.hf.special_tokens_map}
        if preserve_thinking:
            self._variables |= KEEP_THINKING
        self._workarounds = Workarounds()
        self._simple_schemas: SimpleSchemas | None = None
        self._tool_defaults: Json = {}  # The template fails on a tool that lacks one of these fields.
        self._no_tools: list[Json] | None = None
        if not self._probe([QUESTION]):  # Hermes' templates loop over the tools even if there are none.
            self._no_tools = []
        try:
            alone, asking = (self._render([QUESTION], generation_prompt=flag) for flag in (False, True))
        except RequestError as error:
            raise ModelError(str(error)) from error
        if "QUESTION" not in asking:
            raise NoTemplateError("the chat template drops the user's message")
        # QwQ's template closes the reasoning unless it is told to think, and has no default of its own.
        if asking.rstrip().endswith(THINK_CLOSE) and not THINKING_DEFAULT.search(self._source):
            self._variables["enable_thinking"] = True
            asking = self._render([QUESTION])
        own_format = self._find_tool_format(asking, tokenizer)
        self.tool_format = own_format or JsonTags()
        answered = self._probe([QUESTION, ANSWER])
        tags = self.tool_format.reasoning_tags
        # Qwen's templates have two newlines after the reasoning, Nemotron's has one, and LFM3's has none.
        if f"{THINK_CLOSE}\nANSWER" in answered:
            tags = replace(tags, after="\n")
        elif own_format and f"{THINK_OPEN}REASONING{THINK_CLOSE}ANSWER" in answered:
            tags = replace(tags, padding="", after="")
        self.tool_format = replace(self.tool_format, reasoning_tags=tags)
        if own_format:
            self._probe_tool_lists()
        self._workarounds = find_workarounds(self.tool_format, self._probe_as_json)

        twice = self._probe([QUESTION, ANSWER, QUESTION])
        in_text = Message("assistant", f"{THINK_OPEN}\nREASONING\n{THINK_CLOSE}\n\nANSWER")
        self._splits_reasoning = twice == self._probe([QUESTION, in_text, QUESTION])
        # A message ends with the terminator, and the next begins with the opener, whatever its role.
        terminator = alone.rpartition("QUESTION")[2]
        next_header = twice.rpartition("ANSWER")[2].removeprefix(terminator)
        opener = commonprefix([asking[len(alone) :], next_header])
        self.delimiters = self._find_delimiters(terminator + opener)
        if preserve_thinking and "REASONING" in answered and "REASONING" not in twice:
            raise ModelError(
                "--preserve-thinking cannot change this template; pass one that keeps it with --chat-template"
            )
        self._placeholder = secrets.token_hex(16)  # No real message can hold this question.
        asked_again = self._probe([QUESTION, Message("user", self._placeholder)])
        self._placeholder_turn = asked_again.removeprefix(alone) or self._placeholder
        self._capabilities = self._find_capabilities(has_tools=own_format is not None)

    def render(
        self,
        messages: list[Message],
        tools: list[Json] | None = None,
        options: Json | None = None,
        generation_prompt: bool = True,
    ) -> str:
        options = dict(options or {})
        if (effort := options.get("reasoning_effort")) in EFFORTS:
            options["reasoning_effort"] = self._nearest_effort(effort)
        try:
            return self._render(messages, tools, options, generation_prompt)
        except RequestError:
            # Some templates need a question, so they get a placeholder whose turn is then cut out.
            first = int(bool(messages) and messages[0].role == "system")
            asked = [*messages[:first], Message("user", self._placeholder), *messages[first:]]
            with contextlib.suppress(RequestError):
                text = self._render(asked, tools, options, generation_prompt)
                return text.replace(self._placeholder_turn, "", 1).replace(self._placeholder, "", 1)
            raise

    def normalise(self, messages: list[Message], tools: list[Json]) -> tuple[list[Message], list[Json]]:
        if self._simple_schemas:
            tools = [self._simple_schemas.apply(tool) for tool in tools]
        tools = [tool | {"function": self._with_defaults(tool["function"])} for tool in tools]
        return normalise(messages, tools, self._capabilities)

    def with_reasoning_apart(self, messages: list[Message]) -> list[Message]:
        """Extracts reasoning that a client sent back inside a reply's text, unless the template does that."""
        if self._splits_reasoning:
            return messages
        own = self.tool_format.reasoning_tags
        tags = [(THINK_OPEN, THINK_CLOSE), (own.opener + own.label, own.closer)]
        return [with_reasoning_apart(message, tags) for message in messages]

    def _with_defaults(self, function: Json) -> Json:
        return function | {name: each for name, each in self._tool_defaults.items() if not function.get(name)}

    def _probe_tool_lists(self) -> None:
        def describe(**fields: Any) -> str:
            return self._probe([QUESTION], [{"type": "function", "function": {"name": "PROBE", **fields}}])

        fields = {"description": "", "parameters": NO_PARAMETERS}
        for name, default in fields.items():
            if not describe(**{other: value for other, value in fields.items() if other != name}):
                self._tool_defaults[name] = default
        self._simple_schemas = SimpleSchemas(lambda schema: describe(description="", parameters=schema))

    def with_reasoning(self, prompt: str, is_open: bool) -> str:
        """Returns the prompt with the reply's reasoning opened, or skipped.

        `enable_thinking` is not used for this, since some templates then change their first lines too.
        """
        thinking, skipping = self._reply_headers
        longest_first = sorted(self._reply_headers, key=len, reverse=True)
        present = next((each for each in longest_first if prompt.endswith(each)), None)
        if present is not None:
            prompt = prompt.removesuffix(present) + (thinking if is_open else skipping)
        tags = self.tool_format.reasoning_tags
        if tags.is_open(prompt) == is_open:
            return prompt
        return prompt + (tags.start if is_open else tags.end)

    @property
    def thinking_is_optional(self) -> bool:
        """Says whether a prompt may open or skip reasoning where the template would not."""
        thinking, skipping = self._reply_headers
        tags = self.tool_format.reasoning_tags
        return thinking != skipping and tags.opener in thinking + skipping and not tags.opened_by_model

    @cached_property
    def _reply_headers(self) -> list[str]:
        """Returns what follows the last message's text, first with reasoning and then without."""
        headers = []
        for thinks in (True, False):
            try:
                text = self._render([QUESTION], options={"enable_thinking": thinks})
            except RequestError:  # A template that always reasons may refuse to be told otherwise.
                text = self._render([QUESTION])
            headers.append(text.rpartition("QUESTION")[2])
        return headers

    def _nearest_effort(self, effort: str) -> str:
        """Returns the nearest effort that the template accepts, and the higher of two that are as near."""
        wanted = EFFORTS.index(effort)
        known = self._known_efforts or [wanted]
        return EFFORTS[min(known, key=lambda level: (abs(level - wanted), -level))]

    @cached_property
    def _known_efforts(self) -> list[int]:
        efforts = self.tool_format.reasoning_tags.efforts or [
            effort
            for effort in EFFORTS
            if self._probe([QUESTION], options={"enable_thinking": True, "reasoning_effort": effort})
        ]
        return [EFFORTS.index(effort) for effort in efforts]

    def _find_tool_format(self, asking: str, tokenizer: Tokenizer) -> ToolFormat | None:
        """Returns the format whose parser reads back a call that the template wrote, if there is one."""
        called = self._probe([QUESTION, Message("assistant", calls=[PROBE_CALL])], [PROBE_TOOL])
        header, reply = asking.rpartition("QUESTION")[2], called.rpartition("QUESTION")[2]
        lists_tools = "PROBE" in self._probe([QUESTION], [PROBE_TOOL])
        # The templates of Granite 3 and older LFM2 list the tools, and leave it to the client to write calls.
        if lists_tools and "PROBE" not in reply:
            if Pythonic.opener in tokenizer.tags.values():
                return Pythonic()
            if Granite3.opener in self._source and "OUTCOME" in self._probe([QUESTION, ANSWER, PROBE_RESULT]):
                return Granite3()
        reply = reply.rpartition(THINK_CLOSE)[2].removeprefix(header)
        xml = QwenXml(
            python_literals="\nTrue\n" in reply,
            ends_line=f"{CALL_CLOSE}\n" in reply,
            skips_line=f"{CALL_CLOSE}\n\n{CALL_OPEN}" in self._probe([QUESTION, CALLING_TWICE], [PROBE_TOOL]),
        )
        glm = Glm(
            line_end="\n" * (f"{KEY_CLOSE}\n" in reply), after_value="\n" * (f"{VALUE_CLOSE}\n" in reply)
        )
        for candidate in (
            xml,
            JsonTags(),
            JsonList(),
            Llama3(),
            Gemma4(),
            Pythonic(),
            Harmony(),
            glm,
            Mistral(),
            Inkling(),
            Atem(),
        ):
            opener = candidate.opener if candidate.needs_opener else ""
            if lists_tools and opener + candidate.body_start in "".join(reply.split()):
                parsed = make_parser(False, [PROBE_TOOL], CallOptions(candidate)).push(reply, final=True)
                if [call.arguments for call in parsed.calls] == [PROBE_CALL.arguments]:
                    return candidate
        if "tool" in self._source:
            problem = "the chat template's tool calls cannot be read back"
            log.warning("%s, %s; the model may call them poorly", problem, FALLBACK)
        else:
            log.info("the chat template does not show how to write tool calls, %s", FALLBACK)
        return None

    def _find_delimiters(self, usual: str) -> MessageDelimiters:
        loop = [QUESTION, Message("assistant", reasoning="REASONING", calls=[PROBE_CALL]), PROBE_RESULT]
        before, result, after = self._probe([*loop, QUESTION], [PROBE_TOOL]).partition("OUTCOME")
        reply, call, gap = before.rpartition(PROBE_CALL.arguments["text"])
        if not (result and call):
            return MessageDelimiters(usual)
        ending = self._probe(loop, [PROBE_TOOL]).partition("OUTCOME")[2]
        return MessageDelimiters(
            usual,
            before_result=usual in gap,
            after_result=None if usual in after.partition("QUESTION")[0] else ending,
            inside_reply=usual in reply.partition("REASONING")[2],
            long_result_header=usual in gap and "PROBE" in gap.rpartition(usual)[2],
        )

    def _find_capabilities(self, has_tools: bool) -> TemplateCapabilities:
        noted = [QUESTION, ANSWER, Message("system", "NOTE"), QUESTION]
        # Muse Glimmer's template moves the tools to a late system message, or lists them again there.
        after_note = self._probe(noted, [PROBE_TOOL]).partition("NOTE")[2].partition("QUESTION")[0]
        moves_tools = has_tools and "PROBE" in after_note
        both = self._probe([QUESTION, CALLING_TWICE], [PROBE_TOOL])
        unasked = self._probe([Message("assistant", calls=[PROBE_CALL])], [PROBE_TOOL])
        return TemplateCapabilities(
            system="NOTE" in self._probe([Message("system", "NOTE"), QUESTION]),
            late_system="NOTE" in self._probe(noted).partition("ANSWER")[2] and not moves_tools,
            tools=has_tools,
            several_calls=bool(both),
            repeated_roles=self._placeholder_turn != self._placeholder,
            reply_first=not unasked or PROBE_CALL.arguments["text"] in unasked,
            lone_results="OUTCOME" in self._probe([QUESTION, ANSWER, PROBE_RESULT]),
            # A template that drops a message's second call names every result after the first.
            names_results=both.count(PROBE_CALL.arguments["text"]) != 1,
        )

    def _render(
        self,
        messages: list[Message],
        tools: list[Json] | None = None,
        options: Json | None = None,
        generation_prompt: bool = True,
    ) -> str:
        if reserved := [name for name in options or () if name in RESERVED_OPTIONS]:
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")
        options = self._workarounds.variables(options or {})
        apply = partial(self._apply, options=options, generation_prompt=generation_prompt)
        return self._workarounds.render(apply, [_as_json(message) for message in messages], tools or [])

    def _apply(
        self, messages: list[Json], tools: list[Json], options: Json | None, generation_prompt: bool
    ) -> str:
        # The templates of gpt-oss read a message's reasoning from `thinking`.
        messages = [
            {"thinking": each["reasoning_content"], **each} if "reasoning_content" in each else each
            for each in messages
        ]
        try:
            given = _plain_data({**(options or {}), "tools": tools or self._no_tools})
            variables = self._variables | given | {"add_generation_prompt": generation_prompt}
            return compile_template(self._source).render(variables, messages=messages)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"the chat template failed: {error}", "messages") from error

    def _probe_as_json(self, messages: list[Json], tools: list[Json]) -> str:
        try:
            return self._apply(messages, tools, None, generation_prompt=False)
        except RequestError:
            return ""

    def _probe(
        self, messages: list[Message], tools: list[Json] | None = None, options: Json | None = None
    ) -> str:
        try:
            return self._render(messages, tools, options, generation_prompt=False)
        except RequestError:
            return ""


def _plain_data(value: Any) -> Any:
    """Returns a copy in JSON's types. An untrusted template must not reach a Python caller's objects."""
    return json.loads(PLAIN_JSON.encode(value))


def _as_json(message: Message) -> Json:
    item: Json = {"role": message.role, "content": message.content, **message.extra}
    item["reasoning_content"] = message.reasoning
    for call in message.calls:
        function = {"name": call.name, "arguments": _plain_data(call.arguments)}
        item.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return {name: value for name, value in item.items() if value is not None}
