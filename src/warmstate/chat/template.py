"""Renders conversations with the model's own template, and learns the template's habits by probing it."""

import contextlib
import logging
import re
import secrets
from functools import cached_property
from os.path import commonprefix
from typing import Any

from warmstate.chat.arrangement import Habits, arrange
from warmstate.chat.calls import CallOptions
from warmstate.chat.dialects.base import Dialect
from warmstate.chat.dialects.json_tags import JsonTags
from warmstate.chat.dialects.llama3 import Llama3
from warmstate.chat.dialects.qwen_xml import QwenXml
from warmstate.chat.messages import Json, Message, ToolCall
from warmstate.chat.parser import ReplyParser
from warmstate.chat.tags import THINK_CLOSE, THINK_OPEN
from warmstate.chat.thinking import EFFORTS
from warmstate.chat.tokenizer import Tokenizer
from warmstate.errors import ModelError, RequestError

log = logging.getLogger("warmstate")

# Names that `apply_chat_template` would take for its own arguments, so that a client could swap the template.
RESERVED_OPTIONS = (
    *("self", "conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
)
DROPS_OLD_THINKING = re.compile(r"loop\.index0\s*>\s*\w+\.\w+")
PROBE_CALL = ToolCall("call_0001", "PROBE", {"yes": True, "no": False, "nothing": None, "text": "SOME TEXT"})
PROBE_TOOL = {"type": "function", "function": {"name": "PROBE", "description": "", "parameters": {}}}


class NoTemplateError(ModelError):
    """There is no template, or what stands in its place leaves the messages out."""


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, source: str | None = None, preserve_thinking: bool = False
    ) -> None:
        self._hf = tokenizer.hf
        if not source and not self._hf.chat_template:
            raise NoTemplateError("the model has no chat template")
        self._source = source or self._hf.get_chat_template()
        if "messages" not in self._source:  # a template's name, say, or one in Ollama's language
            raise NoTemplateError("the chat template never reads the messages")
        self._stand_in = secrets.token_hex(16)  # a question that no message can hold
        self._options: Json = {"preserve_thinking": True} if preserve_thinking else {}
        if preserve_thinking and "preserve_thinking" not in self._source:
            self._source = DROPS_OLD_THINKING.sub(r"(preserve_thinking or \g<0>)", self._source)

        question, answer = Message("user", "QUESTION"), Message("assistant", "ANSWER", reasoning="THOUGHT")
        try:
            alone, asking = (self._render([question], generation_prompt=flag) for flag in (False, True))
        except RequestError as error:
            raise ModelError(str(error)) from error
        if "QUESTION" not in asking:
            raise NoTemplateError("the chat template drops the user's message")
        twice = self._probe([question, answer, question])
        # A message ends with the terminator, and the next begins with the opener, whatever its role.
        terminator = alone.rpartition("QUESTION")[2]
        next_header = twice.rpartition("ANSWER")[2].removeprefix(terminator)
        self.seam = terminator + commonprefix([asking[len(alone) :], next_header])
        if preserve_thinking and "THOUGHT" in self._probe([question, answer]) and "THOUGHT" not in twice:
            raise ModelError(
                "--preserve-thinking cannot change this template; pass one that keeps it with --chat-template"
            )

        self._stand_in_turn = (
            self._probe([question, Message("user", self._stand_in)]).removeprefix(alone) or self._stand_in
        )
        noted = self._probe([question, answer, Message("system", "NOTE"), question])
        own_dialect = self._find_dialect(question, asking)
        self.dialect = own_dialect or JsonTags()
        unasked = self._probe([Message("assistant", calls=[PROBE_CALL])], [PROBE_TOOL])
        self._habits = Habits(
            late_system="NOTE" in noted.partition("ANSWER")[2],
            tools=own_dialect is not None,
            several_calls=bool(
                self._probe([question, Message("assistant", calls=[PROBE_CALL] * 2)], [PROBE_TOOL])
            ),
            repeated_roles=self._stand_in_turn != self._stand_in,
            reply_first=not unasked or PROBE_CALL.arguments["text"] in unasked,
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
        return arrange(messages, tools, self._habits)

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
        if prompt.rstrip().endswith(THINK_OPEN) == is_open:
            return prompt
        return prompt + (f"{THINK_OPEN}\n" if is_open else f"\n{THINK_CLOSE}\n\n")

    @property
    def thinking_is_optional(self) -> bool:
        thinking, skipping = self._reply_headers
        return thinking != skipping and THINK_OPEN in thinking + skipping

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
        question = [Message("user", "QUESTION")]
        return [
            level
            for level, effort in enumerate(EFFORTS)
            if self._probe(question, options={"enable_thinking": True, "reasoning_effort": effort})
        ]

    def _find_dialect(self, question: Message, asking: str) -> Dialect | None:
        """The one that reads back a call as the template wrote it. None if it has no such way with tools."""
        called = self._probe([question, Message("assistant", calls=[PROBE_CALL])], [PROBE_TOOL])
        header, reply = asking.rpartition("QUESTION")[2], called.rpartition("QUESTION")[2]
        if "PROBE" not in reply:
            return None
        reply = reply.rpartition(THINK_CLOSE)[2].removeprefix(header)
        for dialect in (QwenXml(python_literals="\nTrue\n" in reply), JsonTags(), Llama3()):
            opening = f"{dialect.opener}{dialect.body_start}" if dialect.needs_opener else dialect.body_start
            if opening in "".join(reply.split()):
                calls = ReplyParser(False, [PROBE_TOOL], CallOptions(dialect)).push(reply, final=True).calls
                if [call.arguments for call in calls] == [PROBE_CALL.arguments]:
                    return dialect
        log.warning(
            "the chat template writes tool calls in a form that cannot be read back, so tools are offered "
            "as JSON in <tool_call> tags instead; the model may call them poorly"
        )
        return None

    def _render(
        self,
        messages: list[Message],
        tools: list[Json] | None = None,
        options: Json | None = None,
        generation_prompt: bool = True,
    ) -> str:
        if reserved := [name for name in options or () if name in RESERVED_OPTIONS]:
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")
        try:
            text: str = self._hf.apply_chat_template(
                [_as_json(message) for message in messages],
                tools=tools or None,
                chat_template=self._source,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **self._options | (options or {}),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template failed: {error}", "messages") from error
        return text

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
