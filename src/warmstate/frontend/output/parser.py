"""This module splits a reply into reasoning, text and tool calls, alike however the stream is chunked."""

from functools import partial

from warmstate.frontend.messages import Json
from warmstate.frontend.output.calls import Admits, CallOptions, CallScanner, NewScanner, Parsed, read_tools
from warmstate.frontend.output.channels import SEPARATOR, ChannelParser
from warmstate.frontend.output.text_stream import partial_suffix
from warmstate.frontend.tool_formats.base import Finish
from warmstate.frontend.tool_formats.channel_format import ChannelFormat


class ReplyParser:
    """This parser serves the tool formats whose reasoning stands between two tags."""

    def __init__(self, in_reasoning: bool, options: CallOptions, new_scanner: NewScanner) -> None:
        self._new_scanner = new_scanner
        self.answer = new_scanner(in_reasoning=False)
        self._planned = new_scanner(in_reasoning=True)  # This finds the calls inside the reasoning.
        tags = self._tags = options.tool_format.reasoning_tags
        # In an answer that has a format, later reasoning tags could only be part of a value.
        may_recur = tags.recurs and not options.first_only
        self._later_tags = (tags.opener + tags.label, tags.closer) if may_recur else ()
        self._bare_label = tags.label + tags.padding if may_recur else ""
        self._step = self._reasoning if in_reasoning else self._opening
        self._buffer = ""
        self._after_tag = in_reasoning
        self._reasoning_so_far: list[str] = []
        self._separator = ""  # This goes before the next piece of reasoning.
        self._has_answer = False

    @property
    def in_reasoning(self) -> bool:
        return self._step == self._reasoning

    def push(self, text: str, final: bool = False, cut: bool = False) -> Parsed:
        """`cut` says that the token limit ended the reply, and not the model."""
        self._buffer += text
        finish = Finish.CUT if cut else Finish.STOPPED if final else Finish.NOT_YET
        parsed = Parsed()
        while self._step(parsed, finish):
            pass
        return parsed

    def _opening(self, parsed: Parsed, finish: Finish) -> bool:
        """Reads the start of the reply. Like every step, it returns whether there is more to read."""
        start, opener = self._buffer.lstrip(), self._tags.opener
        if start.startswith(opener):
            self._buffer = start.removeprefix(opener)
            self._step = self._label
        elif self._bare_label and start.startswith(self._bare_label):
            # The model forgot the opener, or its answer begins with that word. Only a later tag can tell.
            if any(tag in start for tag in (self._tags.closer, *self._tags.never_holds)):
                self._buffer, self._step = start, self._label
            elif finish is Finish.NOT_YET:
                return False
            else:
                self._step = self._text
        elif finish is Finish.NOT_YET and (opener.startswith(start) or self._bare_label.startswith(start)):
            return False
        else:
            self._step = self._text
        return True

    def _label(self, parsed: Parsed, finish: Finish) -> bool:
        opener, label = self._tags.opener, self._tags.label
        if label and self._buffer.startswith(opener):  # The model wrote the opener twice.
            self._buffer = self._buffer.removeprefix(opener)
            return True
        if label and any(each.startswith(self._buffer) and each != self._buffer for each in (opener, label)):
            if finish is Finish.NOT_YET:
                return False
            self._buffer = ""
        self._buffer = self._buffer.removeprefix(label)
        self._step, self._after_tag = self._reasoning, True
        return True

    def _reasoning(self, parsed: Parsed, finish: Finish) -> bool:
        self._drop_newlines_after_tag()
        inside, closed, rest = self._buffer.partition(self._tags.closer)
        if closed:
            self._emit_reasoning(parsed, self._planned.push(inside.rstrip()).text)
            self._buffer, self._step, self._after_tag = rest, self._after_reasoning, not self._has_answer
            return True
        if finish is Finish.NOT_YET:
            inside = inside[: len(inside) - partial_suffix(inside, self._tags.closer)].rstrip()
        self._buffer = self._buffer[len(inside) :]
        scanned = self._planned.push(inside, finish)
        self._emit_reasoning(parsed, scanned.text)
        self._add_calls(parsed, scanned)
        if finish is Finish.STOPPED and not self._has_answer:
            # The model answered without closing its reasoning, and clients show only the text.
            parsed.text += "".join(self._reasoning_so_far)
        return False

    def _after_reasoning(self, parsed: Parsed, finish: Finish) -> bool:
        """Treats calls at the end of the reasoning as a mere plan, unless the reply has nothing else."""
        is_alone = not (self._has_answer or self._buffer.strip())
        if is_alone and self._planned.abandon() and finish is Finish.NOT_YET:
            return False
        if is_alone and finish is Finish.STOPPED:
            scanned = self._planned.push("", finish)
            self._emit_reasoning(parsed, scanned.text)
            self._add_calls(parsed, scanned)
        else:
            self._emit_reasoning(parsed, self._planned.abandon())
        self._step = self._text
        return True

    def _emit_reasoning(self, parsed: Parsed, reasoning: str) -> None:
        if reasoning:
            self._reasoning_so_far.append(self._separator + reasoning)
            parsed.reasoning += self._separator + reasoning
            self._separator = ""

    def _text(self, parsed: Parsed, finish: Finish) -> bool:
        self._drop_newlines_after_tag()
        text, tags = self._buffer, self._later_tags
        found = [(text.index(tag), tag) for tag in tags if tag in text]
        if not found:
            unsure = max((partial_suffix(text, tag) for tag in tags), default=0)
            is_held = finish is Finish.NOT_YET or (finish is Finish.CUT and unsure > 1)
            self._answer(parsed, len(text) - unsure if is_held else len(text), finish)
            return False
        position, tag = min(found)
        self._answer(parsed, position, Finish.NOT_YET)
        if self.answer.in_call or self.answer.in_code or self.answer.done:
            self._answer(parsed, len(tag), Finish.NOT_YET)
            return True
        self._buffer = self._buffer.removeprefix(tag)
        if tag != self._tags.closer:  # A closer by itself is a slip, and is dropped.
            self._answer(parsed, 0, Finish.STOPPED)
            self._planned = self._new_scanner(in_reasoning=True)
            self._planned.count = self.answer.count
            self._separator = SEPARATOR if self._reasoning_so_far else ""
            self._step, self._after_tag = self._reasoning, True
        return True

    def _answer(self, parsed: Parsed, length: int, finish: Finish) -> None:
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        scanned = self.answer.push(text, finish)
        parsed.text += scanned.text
        self._has_answer |= bool(scanned.text)
        self._add_calls(parsed, scanned)

    def _add_calls(self, parsed: Parsed, scanned: Parsed) -> None:
        parsed.add_calls(scanned)
        self._has_answer |= bool(scanned.calls)

    def _drop_newlines_after_tag(self) -> None:
        if self._after_tag:
            self._buffer = self._buffer.lstrip("\n")
            self._after_tag = not self._buffer


def make_parser(
    in_reasoning: bool, tools: list[Json], options: CallOptions, admits: Admits | None = None, seed: str = ""
) -> ReplyParser | ChannelParser:
    """Returns the parser for a tool format. The ids of the reply's calls are derived from `seed`."""
    kind = ChannelParser if isinstance(options.tool_format, ChannelFormat) else ReplyParser
    new_scanner = partial(CallScanner, read_tools(tools, options.strict), options, admits, seed)
    return kind(in_reasoning, options, new_scanner)
