"""This module splits a reply in gpt-oss's harmony format into reasoning, text and calls, as it streams."""

import re
from enum import Enum

from warmstate.frontend.output.calls import CallOptions, NewScanner, Parsed
from warmstate.frontend.output.text_stream import MarkdownState, partial_suffix
from warmstate.frontend.tags import CHANNEL, END, HARMONY_TAGS, MESSAGE, START
from warmstate.frontend.tool_formats.base import Finish

SEPARATOR = "\n\n"  # This joins two messages of one kind.
CHANNELS = ("analysis", "commentary", "final")
MAX_HEADER_CHARS = 256
# A text may talk about the tags, so one ends a message only where the next header really begins.
BOUNDARIES = (END, f"{START}assistant", *(CHANNEL + name for name in CHANNELS))
BOUNDARY = re.compile("|".join(map(re.escape, BOUNDARIES)))
AFTER_END = (START, CHANNEL, END)
CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*({'|'.join(CHANNELS)})")
RECIPIENT = re.compile(r"\bto=([^\s<]+)")
HEADER_TAG = rf"<\|(?:start|channel|constrain)\|>(?:\s*(?:assistant|json|{'|'.join(CHANNELS)}))?"
HEADER_WORDS = re.compile(rf"(?:\s*(?:{HEADER_TAG}|to=assistant))*")


class Part(Enum):
    OPENING = "opening"  # The prompt may or may not have written the first header.
    HEADER = "header"
    REASONING = "reasoning"
    TEXT = "text"
    CALL = "call"


class ChannelParser:
    def __init__(self, in_reasoning: bool, options: CallOptions, new_scanner: NewScanner) -> None:
        self.answer = new_scanner(in_reasoning=False)
        self._opener = options.tool_format.opener
        self._has_format = options.first_only
        self._header_end = re.compile("|".join(map(re.escape, (MESSAGE, END, self._opener))))
        self._part = Part.REASONING if in_reasoning else Part.OPENING
        self._buffer = ""
        self._markdown = MarkdownState()  # This follows the current message's text.
        self._is_new = True  # The current message has emitted nothing yet.
        self._reasoning_so_far: list[str] = []
        self._has_text = False
        self._has_answer = False  # The reply has had text or a call.

    @property
    def in_reasoning(self) -> bool:
        return self._part is Part.REASONING and not self._buffer.startswith(HARMONY_TAGS)

    @property
    def awaits_channel(self) -> bool:
        """Says whether a header has named its role and nothing more."""
        return self._part is Part.HEADER and self._buffer == f"{START}assistant"

    def push(self, text: str, final: bool = False, cut: bool = False) -> Parsed:
        """`cut` says that the token limit ended the reply, and not the model."""
        self._buffer += text
        finish = Finish.CUT if cut else Finish.STOPPED if final else Finish.NOT_YET
        parsed = Parsed()
        steps = {Part.OPENING: self._opening, Part.HEADER: self._header}
        while not self.answer.done and steps.get(self._part, self._body)(parsed, finish):
            pass
        if finish is Finish.STOPPED and not self._has_answer:
            parsed.text = "".join(self._reasoning_so_far)  # Clients show only the text.
        return parsed

    def _opening(self, parsed: Parsed, finish: Finish) -> bool:
        start = self._buffer.lstrip()
        starts = (*HARMONY_TAGS, "to=")
        if start.startswith(starts):
            self._part = Part.HEADER
        elif finish is Finish.NOT_YET and any(each.startswith(start) for each in starts):
            return False
        else:
            self._part = Part.TEXT
        return True

    def _header(self, parsed: Parsed, finish: Finish) -> bool:
        found = self._header_end.search(self._buffer, 0, MAX_HEADER_CHARS)
        if found is None:
            if finish is Finish.NOT_YET and len(self._buffer) < MAX_HEADER_CHARS:
                return False
            self._without_header(finish)
            return True
        header, rest = self._buffer[: found.start()], self._buffer[found.end() :]
        recipient = next((name for name in RECIPIENT.findall(header) if name != "assistant"), None)
        if found[0] == END:  # This header has no message.
            self._buffer = rest
        elif found[0] == self._opener:
            self._begin(Part.CALL, self._opener + rest)
        elif recipient in self.answer.tools:
            self._begin(Part.CALL, f"{self._opener}.{recipient}{MESSAGE}{rest}")
        elif recipient:  # Nobody will run a built-in tool that the model was trained with.
            self._begin(Part.TEXT, f"to={recipient} {rest}")
        else:
            self._begin(_part_named(header), rest)
        return True

    def _without_header(self, finish: Finish) -> None:
        """Handles a header that runs straight into its text, or in which the reply ends."""
        words = HEADER_WORDS.match(self._buffer, 0, MAX_HEADER_CHARS)
        assert words is not None
        rest = self._buffer[words.end() :].lstrip() if words[0] else self._buffer
        is_markup = "<|" in rest or len(rest.split()) < 2
        if finish is Finish.CUT and len(self._buffer) < MAX_HEADER_CHARS and is_markup:
            rest = ""
        self._begin(_part_named(words[0]), rest)

    def _begin(self, part: Part, text: str) -> None:
        self._part, self._buffer = part, text
        self._markdown, self._is_new = MarkdownState(), True

    def _body(self, parsed: Parsed, finish: Finish) -> bool:
        """Reads a message's body, and returns whether there is more to read."""
        is_formatted = self._part is Part.TEXT and self._has_format
        found = None if is_formatted else BOUNDARY.search(self._buffer)
        if found is None:
            may_go_on = finish is not Finish.STOPPED and not is_formatted
            unsure = max(partial_suffix(self._buffer, each) for each in BOUNDARIES) if may_go_on else 0
            if finish is Finish.CUT and unsure == 1:
                unsure = 0
            self._emit(parsed, len(self._buffer) - unsure, finish)
            return False
        self._emit(parsed, found.start())
        tag, rest = found[0], self._buffer[len(found[0]) :].lstrip()
        is_over = tag == END and not rest.startswith(AFTER_END) and any(t.startswith(rest) for t in AFTER_END)
        if is_over and finish is Finish.NOT_YET:
            return False
        is_in_code = self._part is Part.TEXT and self._markdown.in_code and not is_over
        if self.answer.in_call or is_in_code or (tag == END and not (is_over or rest.startswith(AFTER_END))):
            self._emit(parsed, len(tag))
            return True
        if self._part is Part.CALL:
            self._emit(parsed, 0, Finish.STOPPED)
        self._begin(Part.HEADER, rest if tag == END else self._buffer)
        return True

    def _emit(self, parsed: Parsed, length: int, finish: Finish = Finish.NOT_YET) -> None:
        """Emits the start of the buffer as part of the current message."""
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        if self._part is Part.CALL:
            scanned = self.answer.push(text, finish)
            parsed.add_calls(scanned)
            self._has_answer |= bool(scanned.calls)
            text = scanned.text
        if not text:
            return
        self._markdown = self._markdown.after(text)
        if self._part is Part.REASONING:
            text = SEPARATOR + text if self._is_new and self._reasoning_so_far else text
            self._reasoning_so_far.append(text)
            parsed.reasoning += text
        else:
            parsed.text += SEPARATOR + text if self._is_new and self._has_text else text
            self._has_text = self._has_answer = True
        self._is_new = False


def _part_named(header: str) -> Part:
    """Classifies a message by its header's last channel, since the model sometimes adds a stray one first."""
    return Part.REASONING if CHANNEL_NAME.findall(header)[-1:] == ["analysis"] else Part.TEXT
