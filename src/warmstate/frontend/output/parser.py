"""Splits a streamed reply into reasoning, text and tool calls, however the stream happens to be cut."""

from functools import partial

from warmstate.frontend.messages import Json
from warmstate.frontend.output.calls import Admits, CallOptions, CallScanner, Parsed, read_tools
from warmstate.frontend.output.channels import JOINT, ChannelParser
from warmstate.frontend.output.text_stream import partial_suffix
from warmstate.frontend.tool_formats.base import Ending
from warmstate.frontend.tool_formats.harmony import Harmony


class ReplyParser:
    """For the tool formats whose thoughts stand between two tags."""

    def __init__(
        self,
        in_reasoning: bool,
        tools: list[Json],
        options: CallOptions | None = None,
        admits: Admits | None = None,
        id_seed: str | None = None,
    ) -> None:
        options = options or CallOptions()
        self._scanner = partial(
            CallScanner, read_tools(tools, options.strict), options, admits=admits, id_seed=id_seed
        )
        self.answer, self._thought = self._scanner(), self._scanner(in_thought=True)
        thoughts = self._thoughts = options.tool_format.thoughts
        # In an answer that has a format, they could only be part of a value.
        may_recur = thoughts.recurs and not options.first_only
        self._later_tags = (thoughts.opener + thoughts.label, thoughts.closer) if may_recur else ()
        self._bare_label = thoughts.label + thoughts.padding if may_recur else ""
        self._step = self._reasoning if in_reasoning else self._opening
        self._buffer = ""
        self._after_tag = in_reasoning
        self._thought_so_far: list[str] = []
        self._joint = ""  # before the next of the reasoning
        self._has_answer = False

    @property
    def in_thought(self) -> bool:
        return self._step == self._reasoning

    def push(self, text: str, final: bool = False, cut: bool = False) -> Parsed:
        """`cut` says that the token limit ended the reply, and not the model."""
        self._buffer += text
        ending = Ending.CUT if cut else Ending.STOPPED if final else Ending.NOT_YET
        parsed = Parsed()
        while self._step(parsed, ending):
            pass
        return parsed

    def _opening(self, parsed: Parsed, ending: Ending) -> bool:
        """Like each step, it returns whether there is more to read."""
        start, opener = self._buffer.lstrip(), self._thoughts.opener
        if start.startswith(opener):
            self._buffer = start.removeprefix(opener)
            self._step = self._label
        elif self._bare_label and start.startswith(self._bare_label):
            # The model forgot the opener, or its answer begins with that word. Only a later tag can tell.
            if any(tag in start for tag in (self._thoughts.closer, *self._thoughts.never_holds)):
                self._buffer, self._step = start, self._label
            elif ending is Ending.NOT_YET:
                return False
            else:
                self._step = self._text
        elif ending is Ending.NOT_YET and (opener.startswith(start) or self._bare_label.startswith(start)):
            return False
        else:
            self._step = self._text
        return True

    def _label(self, parsed: Parsed, ending: Ending) -> bool:
        opener, label = self._thoughts.opener, self._thoughts.label
        if label and self._buffer.startswith(opener):  # it came twice
            self._buffer = self._buffer.removeprefix(opener)
            return True
        if label and any(each.startswith(self._buffer) and each != self._buffer for each in (opener, label)):
            if ending is Ending.NOT_YET:
                return False
            self._buffer = ""
        self._buffer = self._buffer.removeprefix(label)
        self._step, self._after_tag = self._reasoning, True
        return True

    def _reasoning(self, parsed: Parsed, ending: Ending) -> bool:
        self._drop_newlines_after_tag()
        thought, closed, rest = self._buffer.partition(self._thoughts.closer)
        if closed:
            self._think(parsed, self._thought.push(thought.rstrip()).text)
            self._buffer, self._step, self._after_tag = rest, self._after_thought, not self._has_answer
            return True
        if ending is Ending.NOT_YET:
            thought = thought[: len(thought) - partial_suffix(thought, self._thoughts.closer)].rstrip()
        self._buffer = self._buffer[len(thought) :]
        scanned = self._thought.push(thought, ending)
        self._think(parsed, scanned.text)
        self._add_calls(parsed, scanned)
        if ending is Ending.STOPPED and not self._has_answer:
            # The model answered without closing its thought, and clients show only the text.
            parsed.text += "".join(self._thought_so_far)
        return False

    def _after_thought(self, parsed: Parsed, ending: Ending) -> bool:
        """Calls at the end of a thought are only a plan, unless the reply has nothing else."""
        is_alone = not (self._has_answer or self._buffer.strip())
        if is_alone and self._thought.abandon() and ending is Ending.NOT_YET:
            return False
        if is_alone and ending is Ending.STOPPED:
            scanned = self._thought.push("", ending)
            self._think(parsed, scanned.text)
            self._add_calls(parsed, scanned)
        else:
            self._think(parsed, self._thought.abandon())
        self._step = self._text
        return True

    def _think(self, parsed: Parsed, reasoning: str) -> None:
        if reasoning:
            self._thought_so_far.append(self._joint + reasoning)
            parsed.reasoning += self._joint + reasoning
            self._joint = ""

    def _text(self, parsed: Parsed, ending: Ending) -> bool:
        self._drop_newlines_after_tag()
        text, tags = self._buffer, self._later_tags
        found = [(text.index(tag), tag) for tag in tags if tag in text]
        if not found:
            unsure = max((partial_suffix(text, tag) for tag in tags), default=0)
            is_held = ending is Ending.NOT_YET or (ending is Ending.CUT and unsure > 1)
            self._answer(parsed, len(text) - unsure if is_held else len(text), ending)
            return False
        position, tag = min(found)
        self._answer(parsed, position, Ending.NOT_YET)
        if self.answer.in_call or self.answer.in_code or self.answer.done:
            self._answer(parsed, len(tag), Ending.NOT_YET)
            return True
        self._buffer = self._buffer.removeprefix(tag)
        if tag != self._thoughts.closer:  # which alone is a slip
            self._answer(parsed, 0, Ending.STOPPED)
            self._thought = self._scanner(in_thought=True)
            self._thought.count = self.answer.count
            self._joint = JOINT if self._thought_so_far else ""
            self._step, self._after_tag = self._reasoning, True
        return True

    def _answer(self, parsed: Parsed, length: int, ending: Ending) -> None:
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        scanned = self.answer.push(text, ending)
        parsed.text += scanned.text
        self._has_answer |= bool(scanned.text)
        self._add_calls(parsed, scanned)

    def _add_calls(self, parsed: Parsed, scanned: Parsed) -> None:
        parsed.calls += scanned.calls
        parsed.call_deltas += scanned.call_deltas
        self._has_answer |= bool(scanned.calls)

    def _drop_newlines_after_tag(self) -> None:
        if self._after_tag:
            self._buffer = self._buffer.lstrip("\n")
            self._after_tag = not self._buffer


def make_parser(
    in_reasoning: bool,
    tools: list[Json],
    options: CallOptions,
    admits: Admits | None = None,
    id_seed: str | None = None,
) -> ReplyParser | ChannelParser:
    kind = ChannelParser if isinstance(options.tool_format, Harmony) else ReplyParser
    return kind(in_reasoning, tools, options, admits, id_seed)
