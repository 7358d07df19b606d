"""Splits a streamed reply into reasoning, text and tool calls, however the stream happens to be cut."""

from functools import partial

from warmstate.chat.calls import Admits, CallOptions, CallScanner, Parsed, read_tools
from warmstate.chat.dialects.base import Ending
from warmstate.chat.messages import Json
from warmstate.chat.tags import THINK_CLOSE, THINK_OPEN
from warmstate.chat.text_stream import partial_suffix


class ReplyParser:
    def __init__(
        self,
        in_reasoning: bool,
        tools: list[Json],
        options: CallOptions | None = None,
        admits: Admits | None = None,
        id_seed: str | None = None,
    ) -> None:
        options = options or CallOptions()
        scanner = partial(
            CallScanner, read_tools(tools, options.strict), options, admits=admits, id_seed=id_seed
        )
        self.answer, self._thought = scanner(), scanner(in_thought=True)
        self._step = self._reasoning if in_reasoning else self._opening
        self._buffer = ""
        self._after_tag = in_reasoning
        self._thought_so_far: list[str] = []

    @property
    def in_thought(self) -> bool:
        return self._step == self._reasoning

    def push(self, text: str, final: bool = False, cut: bool = False) -> Parsed:
        """`cut` says that the token limit ended the reply, and not the model."""
        self._buffer += text
        return self._step(Ending.CUT if cut else Ending.STOPPED if final else Ending.NOT_YET)

    def _opening(self, ending: Ending) -> Parsed:
        start = self._buffer.lstrip()
        if start.startswith(THINK_OPEN):
            self._buffer, self._step, self._after_tag = start.removeprefix(THINK_OPEN), self._reasoning, True
        elif ending is not Ending.NOT_YET or not THINK_OPEN.startswith(start):
            self._step = self._text
        else:
            return Parsed()
        return self._step(ending)

    def _reasoning(self, ending: Ending) -> Parsed:
        self._drop_newlines_after_tag()
        thought, closed, rest = self._buffer.partition(THINK_CLOSE)
        if closed:
            reasoning = self._thought.push(thought.rstrip()).text + self._thought.abandon()
            self._buffer, self._step, self._after_tag = rest, self._text, True
            parsed = self._text(ending)
            parsed.reasoning = reasoning
            return parsed
        if ending is Ending.NOT_YET:
            thought = thought[: len(thought) - partial_suffix(thought, THINK_CLOSE)].rstrip()
        self._buffer = self._buffer[len(thought) :]
        parsed = self._thought.push(thought, ending)
        parsed.reasoning, parsed.text = parsed.text, ""
        self._thought_so_far.append(parsed.reasoning)
        if ending is Ending.STOPPED and not parsed.calls:
            # The model answered without closing its thought, and clients show only the text.
            parsed.text = "".join(self._thought_so_far)
        return parsed

    def _text(self, ending: Ending) -> Parsed:
        self._drop_newlines_after_tag()
        text, self._buffer = self._buffer, ""
        return self.answer.push(text, ending)

    def _drop_newlines_after_tag(self) -> None:
        if self._after_tag:
            self._buffer = self._buffer.lstrip("\n")
            self._after_tag = not self._buffer
