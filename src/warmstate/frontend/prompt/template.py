"""Renders conversations with the model's own template, and learns the template's habits by probing it."""

import contextlib
import logging
import re
import secrets
from dataclasses import replace
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

from warmstate.errors import ModelError, RequestError
from warmstate.frontend.messages import Json, Message, ToolCall
from warmstate.frontend.output.calls import CallOptions
from warmstate.frontend.output.parser import make_parser
from warmstate.frontend.prompt.boundaries import Seams
from warmstate.frontend.prompt.normalisation import Habits, arrange, with_thought_apart
from warmstate.frontend.prompt.simple_schemas import SimpleSchemas
from warmstate.frontend.prompt.template_file import one_source
from warmstate.frontend.prompt.workarounds import Repairs, find_repairs, patched
from warmstate.frontend.reasoning import EFFORTS
from warmstate.frontend.tags import CALL_CLOSE, THINK_CLOSE, THINK_OPEN
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.frontend.tool_formats.base import ToolFormat
from warmstate.frontend.tool_formats.gemma4 import Gemma4
from warmstate.frontend.tool_formats.harmony import Harmony
from warmstate.frontend.tool_formats.json_list import JsonList
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.frontend.tool_formats.llama3 import Llama3
from warmstate.frontend.tool_formats.pythonic import Pythonic
from warmstate.frontend.tool_formats.qwen_xml import QwenXml

log = logging.getLogger("warmstate")

# Names that `apply_chat_template` would take for its own arguments, so that a client could swap the template.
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
PROBE_RESULT = Message("tool", "RESULT", extra={"tool_call_id": PROBE_CALL.id})
NO_PARAMETERS = {"type": "object", "properties": {}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "PROBE", "description": "", "parameters": NO_PARAMETERS},
}
OUR_FORM = "so tools are described in the system message, and called as JSON in <tool_call> tags"


class NoTemplateError(ModelError):
    """There is no template, or what stands in its place leaves the messages out."""


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, source: str | None = None, preserve_thinking: bool = False
    ) -> None:
        self._hf = tokenizer.hf
        if not source and not self._hf.chat_template:
            raise NoTemplateError("the model has no chat template")
        self._source = patched(source or one_source(self._hf.chat_template))
        if "messages" not in self._source:  # a template's name, say, or one in Ollama's language
            raise NoTemplateError("the chat template never reads the messages")
        self._stand_in = secrets.token_hex(16)  # a question that no message can hold
        self._options: Json = dict(KEEP_THINKING) if preserve_thinking else {}
        self._repairs = Repairs()
        self._simple_schemas: SimpleSchemas | None = None
        self._tool_defaults: Json = {}  # for the fields without which the template fails
        if preserve_thinking and "preserve_thinking" not in self._source:
            self._source = DROPS_OLD_THINKING.sub(r"(preserve_thinking or \g<0>)", self._source)
        if (
            "current_date" not in self._source
        ):  # so that a client can keep its prompts from changing at midnight
            self._source = TODAY.sub(r"(current_date or \g<0>)", self._source)

        question, answer = Message("user", "QUESTION"), Message("assistant", "ANSWER", reasoning="THOUGHT")
        self._no_tools: list[Json] | None = None
        if not self._probe([question]):  # Hermes' templates for tools loop over them, even if there are none
            self._no_tools = []
        try:
            alone, asking = (self._render([question], generation_prompt=flag) for flag in (False, True))
        except RequestError as error:
            raise ModelError(str(error)) from error
        if "QUESTION" not in asking:
            raise NoTemplateError("the chat template drops the user's message")
        # QwQ's template closes the thought unless it is told to think. It has no default, and counts on ours.
        if asking.rstrip().endswith(THINK_CLOSE) and not THINKING_DEFAULT.search(self._source):
            self._options["enable_thinking"] = True
            asking = self._render([question])
        own_tool_format = self._find_tool_format(question, asking, tokenizer)
        self.tool_format = self._with_its_spacing(
            own_tool_format or JsonTags(), self._probe([question, answer])
        )
        if own_tool_format:
            self._learn_tool_lists(question)
        self._repairs = find_repairs(self.tool_format, self._probe_as_json)

        twice = self._probe([question, answer, question])
        in_text = Message("assistant", f"{THINK_OPEN}\nTHOUGHT\n{THINK_CLOSE}\n\nANSWER")
        self._splits_thoughts = twice == self._probe([question, in_text, question])
        # A message ends with the terminator, and the next begins with the opener, whatever its role.
        terminator = alone.rpartition("QUESTION")[2]
        next_header = twice.rpartition("ANSWER")[2].removeprefix(terminator)
        self.seams = self._find_seams(
            question, terminator + commonprefix([asking[len(alone) :], next_header])
        )
        if preserve_thinking and "THOUGHT" in self._probe([question, answer]) and "THOUGHT" not in twice:
            raise ModelError(
                "--preserve-thinking cannot change this template; pass one that keeps it with --chat-template"
            )

        self._stand_in_turn = (
            self._probe([question, Message("user", self._stand_in)]).removeprefix(alone) or self._stand_in
        )
        noted = self._probe([question, answer, Message("system", "NOTE"), question])
        both = self._probe([question, Message("assistant", calls=[PROBE_CALL] * 2)], [PROBE_TOOL])
        unasked = self._probe([Message("assistant", calls=[PROBE_CALL])], [PROBE_TOOL])
        self._habits = Habits(
            system="NOTE" in self._probe([Message("system", "NOTE"), question]),
            late_system="NOTE" in noted.partition("ANSWER")[2],
            tools=own_tool_format is not None,
            several_calls=bool(both),
            repeated_roles=self._stand_in_turn != self._stand_in,
            reply_first=not unasked or PROBE_CALL.arguments["text"] in unasked,
            lone_results="RESULT" in self._probe([question, answer, PROBE_RESULT]),
            # One that drops a message's second call counts on there being only one.
            names_results=both.count(PROBE_CALL.arguments["text"]) != 1,
        )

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
            # Templates refuse a conversation with no question. So they get one, whose turn is then cut out.
            first = int(bool(messages) and messages[0].role == "system")
            asked = [*messages[:first], Message("user", self._stand_in), *messages[first:]]
            with contextlib.suppress(RequestError):
                text = self._render(asked, tools, options, generation_prompt)
                return text.replace(self._stand_in_turn, "", 1).replace(self._stand_in, "", 1)
            raise

    def arrange(self, messages: list[Message], tools: list[Json]) -> tuple[list[Message], list[Json]]:
        if self._simple_schemas:
            tools = [self._simple_schemas.apply(tool) for tool in tools]
        tools = [tool | {"function": self._with_defaults(tool["function"])} for tool in tools]
        return arrange(messages, tools, self._habits)

    def with_thoughts_apart(self, messages: list[Message]) -> list[Message]:
        """Some clients send a thought back inside the reply's text, where only some templates look for it."""
        if self._splits_thoughts:
            return messages
        thoughts = self.tool_format.thoughts
        tags = [(THINK_OPEN, THINK_CLOSE), (thoughts.opener + thoughts.label, thoughts.closer)]
        return [with_thought_apart(message, tags) for message in messages]

    def _with_defaults(self, function: Json) -> Json:
        return function | {name: each for name, each in self._tool_defaults.items() if not function.get(name)}

    def _learn_tool_lists(self, question: Message) -> None:
        def describe(**fields: Any) -> str:
            return self._probe([question], [{"type": "function", "function": {"name": "PROBE", **fields}}])

        fields = {"description": "", "parameters": NO_PARAMETERS}
        for name, default in fields.items():
            if not describe(**{other: value for other, value in fields.items() if other != name}):
                self._tool_defaults[name] = default
        self._simple_schemas = SimpleSchemas(lambda schema: describe(description="", parameters=schema))

    def with_thought(self, prompt: str, is_open: bool) -> str:
        """The prompt with the reply's thought opened, or skipped.

        `enable_thinking` is not used for this, since some templates then change their first lines too.
        """
        thinking, skipping = self._reply_headers
        present = next(
            (each for each in sorted(self._reply_headers, key=len)[::-1] if prompt.endswith(each)), None
        )
        if present is not None:
            prompt = prompt.removesuffix(present) + (thinking if is_open else skipping)
        thoughts = self.tool_format.thoughts
        if thoughts.is_open(prompt) == is_open:
            return prompt
        return prompt + (thoughts.start if is_open else thoughts.end)

    @property
    def thinking_is_optional(self) -> bool:
        """Whether a prompt may open a thought, or skip it, where the template would not."""
        thinking, skipping = self._reply_headers
        thoughts = self.tool_format.thoughts
        return (
            thinking != skipping and thoughts.opener in thinking + skipping and not thoughts.opened_by_model
        )

    @cached_property
    def _reply_headers(self) -> tuple[str, str]:
        """What follows a message's text, with thinking and without."""
        return self._reply_header(thinks=True), self._reply_header(thinks=False)

    def _reply_header(self, thinks: bool) -> str:
        question = [Message("user", "QUESTION")]
        try:
            text = self._render(question, options={"enable_thinking": thinks})
        except RequestError:  # a template that always thinks may refuse to be told otherwise
            text = self._render(question)
        return text.rpartition("QUESTION")[2]

    def _nearest_effort(self, effort: str) -> str:
        """Of two that are as near, the higher."""
        wanted = EFFORTS.index(effort)
        known = self._known_efforts or [wanted]
        return EFFORTS[min(known, key=lambda level: (abs(level - wanted), -level))]

    @cached_property
    def _known_efforts(self) -> list[int]:
        if self.tool_format.thoughts.efforts:
            return [EFFORTS.index(effort) for effort in self.tool_format.thoughts.efforts]
        question = [Message("user", "QUESTION")]
        return [
            level
            for level, effort in enumerate(EFFORTS)
            if self._probe(question, options={"enable_thinking": True, "reasoning_effort": effort})
        ]

    def _find_tool_format(self, question: Message, asking: str, tokenizer: Tokenizer) -> ToolFormat | None:
        """The one that reads back a call as the template wrote it. None if it has no such way with tools."""
        called = self._probe([question, Message("assistant", calls=[PROBE_CALL])], [PROBE_TOOL])
        header, reply = asking.rpartition("QUESTION")[2], called.rpartition("QUESTION")[2]
        lists_tools = "PROBE" in self._probe([question], [PROBE_TOOL])
        # The older templates of LFM2 list the tools, and leave it to the client to write the calls.
        if lists_tools and "PROBE" not in reply and Pythonic.opener in tokenizer.tags.values():
            return Pythonic()
        reply = reply.rpartition(THINK_CLOSE)[2].removeprefix(header)
        xml = QwenXml(python_literals="\nTrue\n" in reply, ends_line=f"{CALL_CLOSE}\n" in reply)
        for tool_format in (xml, JsonTags(), JsonList(), Llama3(), Gemma4(), Pythonic(), Harmony()):
            opening = (
                f"{tool_format.opener}{tool_format.body_start}"
                if tool_format.needs_opener
                else tool_format.body_start
            )
            if lists_tools and opening in "".join(reply.split()):
                calls = (
                    make_parser(False, [PROBE_TOOL], CallOptions(tool_format)).push(reply, final=True).calls
                )
                if [call.arguments for call in calls] == [PROBE_CALL.arguments]:
                    return tool_format
        if "tool" in self._source:
            log.warning(
                "the chat template's tool calls cannot be read back, %s; the model may call them poorly",
                OUR_FORM,
            )
        else:
            log.info("the chat template has no form for tool calls, %s", OUR_FORM)
        return None

    @staticmethod
    def _with_its_spacing(tool_format: ToolFormat, answered: str) -> ToolFormat:
        """Nemotron's template has one newline after a thought, where Qwen's have two."""
        if f"{THINK_CLOSE}\nANSWER" in answered:
            return replace(tool_format, thoughts=replace(tool_format.thoughts, after="\n"))
        return tool_format

    def _find_seams(self, question: Message, usual: str) -> Seams:
        loop = [question, Message("assistant", reasoning="THOUGHT", calls=[PROBE_CALL]), PROBE_RESULT]
        before, result, after = self._probe([*loop, question], [PROBE_TOOL]).partition("RESULT")
        reply, call, gap = before.rpartition(PROBE_CALL.arguments["text"])
        if not (result and call):
            return Seams(usual)
        ending = self._probe(loop, [PROBE_TOOL]).partition("RESULT")[2]
        return Seams(
            usual,
            before_result=usual in gap,
            after_result=None if usual in after.partition("QUESTION")[0] else ending,
            inside_reply=usual in reply.partition("THOUGHT")[2],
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
        apply = partial(self._apply, options=options, generation_prompt=generation_prompt)
        return self._repairs.render(apply, [_as_json(message) for message in messages], tools or [])

    def _apply(
        self, messages: list[Json], tools: list[Json], options: Json | None, generation_prompt: bool
    ) -> str:
        try:
            text: str = self._hf.apply_chat_template(
                messages,
                tools=tools or self._no_tools,
                chat_template=self._source,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **self._options | (options or {}),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template failed: {error}", "messages") from error
        return text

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


def _as_json(message: Message) -> Json:
    item: dict[str, Any] = {"role": message.role, "content": message.content, **message.extra}
    if message.reasoning is not None:
        item["reasoning_content"] = message.reasoning
    if message.calls:
        item["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    return item
