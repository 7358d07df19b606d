"""Splits a streamed reply into reasoning, text and tool calls, however the stream happens to be cut."""

import secrets
from dataclasses import dataclass, field

from warmstate.chat.calls import parse_call
from warmstate.chat.messages import Json, ToolCall
from warmstate.chat.tokenizer import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, partial_suffix


@dataclass
class Parsed:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """A call is given out whole, once it has proved well-formed. Whitespace around tags is dropped."""

    def __init__(self, in_reasoning: bool, tools: list[Json]) -> None:
        self._tools = tools
        self._step = self._reasoning if in_reasoning else self._opening
        self._buffer = ""
        self._after_tag = in_reasoning
        self._after_call = False
        self._searched = 0  # of the buffer, for a call's end

    def push(self, text: str, final: bool = False) -> Parsed:
        self._buffer += text
        parsed = Parsed()
        while self._step(parsed, final):
            pass
        return parsed

    def _opening(self, parsed: Parsed, final: bool) -> bool:
        start = self._buffer.lstrip()
        if start.startswith(THINK_OPEN):
            self._buffer, self._step, self._after_tag = start.removeprefix(THINK_OPEN), self._reasoning, True
        elif final or not THINK_OPEN.startswith(start):
            self._step = self._text
        else:
            return False
        return True

    def _reasoning(self, parsed: Parsed, final: bool) -> bool:
        before, found = self._take_until(THINK_CLOSE, final)
        parsed.reasoning += before
        if found:
            self._buffer, self._step, self._after_tag = (
                self._buffer.lstrip().removeprefix(THINK_CLOSE),
                self._text,
                True,
            )
        return found

    def _text(self, parsed: Parsed, final: bool) -> bool:
        if self._after_call and not self._buffer.strip():
            return False
        before, found = self._take_until(CALL_OPEN if self._tools else None, final)
        parsed.text += before
        self._after_call &= not before
        if found:
            self._step, self._searched = self._call, 0
        return found

    def _call(self, parsed: Parsed, final: bool) -> bool:
        start = self._buffer.index(CALL_OPEN) + len(CALL_OPEN)
        # An argument may hold the closing tag, so each one is tried in turn.
        while (end := self._buffer.find(CALL_CLOSE, self._searched)) >= 0:
            self._searched = end + len(CALL_CLOSE)
            if call := parse_call(self._buffer[start:end], self._tools):
                parsed.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", *call))
                self._buffer, self._step, self._after_call = self._buffer[self._searched :], self._text, True
                return True
        if final:  # malformed: it is text, and a good call may yet follow
            parsed.text += self._buffer[:start]
            self._buffer, self._step = self._buffer[start:], self._text
            self._after_call = self._after_tag = False
        return final

    def _take_until(self, tag: str | None, final: bool) -> tuple[str, bool]:
        """The text that surely comes before the tag and the whitespace in front of it, and whether
        it is there.
        """
        if self._after_tag:
            self._buffer = self._buffer.lstrip("\n")
            self._after_tag = not self._buffer
        text = self._buffer
        found = tag is not None and tag in text
        if tag and (found or not final):
            text = text[: text.index(tag) if found else len(text) - partial_suffix(text, tag)].rstrip()
        self._buffer = self._buffer[len(text) :]
        return text, found
