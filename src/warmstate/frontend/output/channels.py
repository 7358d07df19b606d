"""This module splits a reply that is a few messages with headers into reasoning, text and calls."""

import re

from warmstate.frontend.output.calls import CallOptions, NewScanner, Parsed
from warmstate.frontend.output.text_stream import MarkdownState, partial_suffix
from warmstate.frontend.tool_formats.base import Finish
from warmstate.frontend.tool_formats.channel_format import ChannelFormat, Part

SEPARATOR = "\n\n"  # This joins two messages of one kind.
MAX_HEADER_CHARS = 256


class ChannelParser:
    def __init__(self, in_reasoning: bool, options: CallOptions, new_scanner: NewScanner) -> None:
        assert isinstance(options.tool_format, ChannelFormat)
        self.answer = new_scanner(in_reasoning=False)
        tool_format = self.tool_format = options.tool_format
        self._has_format = options.first_only
        self._header_end = _any_of(*tool_format.header_ends, tool_format.message_end, tool_format.opener)
        self._part = Part.REASONING if in_reasoning else Part.OPENING
        self._buffer = ""
        self._markdown = MarkdownState()  # This follows the current message's text.
        self._is_first = True  # No message has ended yet.
        self._is_new = True  # The current message has emitted nothing yet.
        self._reasoning_so_far: list[str] = []
        self._has_text = False
        self._has_answer = False  # The reply has had text or a call.

    @property
    def in_reasoning(self) -> bool:
        return self._part is Part.REASONING and not self._buffer.startswith(self.tool_format.reasoning_tokens)

    @property
    def awaits_channel(self) -> bool:
        """Says whether a header after the first has named its role and nothing more."""
        is_later_header = self._part is Part.HEADER and not self._is_first
        return is_later_header and self._buffer == self.tool_format.next_message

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
        starts = self.tool_format.reply_starts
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
        if found[0] == self.tool_format.opener:
            part, lead = Part.CALL, found[0]
        else:
            part, lead = self.tool_format.read_header(header, found[0], self.answer.tools)
        self._begin(part, lead + rest)
        return True

    def _without_header(self, finish: Finish) -> None:
        """Handles a header that runs straight into its text, or in which the reply ends."""
        words = self.tool_format.header_words.match(self._buffer, 0, MAX_HEADER_CHARS)
        assert words is not None
        rest = self._buffer[words.end() :].lstrip() if words[0] else self._buffer
        is_markup = "<|" in rest or len(rest.split()) < 2
        if finish is Finish.CUT and len(self._buffer) < MAX_HEADER_CHARS and is_markup:
            rest = ""
        part, lead = self.tool_format.read_header(words[0], "", self.answer.tools)
        self._begin(part, lead + rest)

    def _begin(self, part: Part, text: str) -> None:
        self._part, self._buffer = part, text
        self._markdown, self._is_new = MarkdownState(), True

    def _body(self, parsed: Parsed, finish: Finish) -> bool:
        """Reads a message's body, and returns whether there is more to read."""
        if self._part is Part.TEXT and self._has_format:
            self._formatted(parsed, finish)
            return False
        end, after_end = self.tool_format.message_end, self.tool_format.header_starts
        # A call that lacked a closing tag has taken the message's end for one.
        after_call = (self.tool_format.next_message,) if self._part is Part.CALL else ()
        boundaries = (end, *after_call, *self.tool_format.next_headers)
        found = _any_of(*boundaries).search(self._buffer)
        if found is None:
            may_go_on = finish is not Finish.STOPPED
            unsure = max(partial_suffix(self._buffer, each) for each in boundaries) if may_go_on else 0
            if finish is Finish.CUT and unsure == 1 and self._part is not Part.CALL:
                unsure = 0
            self._emit(parsed, len(self._buffer) - unsure, finish)
            return False
        self._emit(parsed, found.start())
        tag, rest = found[0], self._buffer[len(found[0]) :].lstrip()
        is_over = tag == end and not rest.startswith(after_end) and any(t.startswith(rest) for t in after_end)
        if is_over and finish is Finish.NOT_YET:
            return False
        is_in_code = self._part is Part.TEXT and self._markdown.in_code and not is_over
        if self.answer.in_call or is_in_code or (tag == end and not (is_over or rest.startswith(after_end))):
            self._emit(parsed, len(tag))
            return True
        if self._part is Part.CALL:
            self._emit(parsed, 0, Finish.STOPPED)
        self._begin(Part.HEADER, rest if tag == end else self._buffer)
        self._is_first = False
        return True

    def _formatted(self, parsed: Parsed, finish: Finish) -> None:
        """Emits an answer that has a format. It may hold any tags, so only one at its very end is markup."""
        end = self.tool_format.answer_end
        unsure = 0 if finish is Finish.STOPPED else partial_suffix(self._buffer, end)
        self._emit(parsed, len(self._buffer) - (len(end) if self._buffer.endswith(end) else unsure), finish)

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


def _any_of(*texts: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))
