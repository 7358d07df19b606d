"""Splits a reply in gpt-oss's harmony format into reasoning, text and calls, however the stream is cut."""

import re
from enum import Enum

from warmstate.frontend.messages import Json
from warmstate.frontend.output.calls import Admits, CallOptions, CallScanner, Parsed, read_tools
from warmstate.frontend.output.markdown import Place
from warmstate.frontend.output.text_stream import partial_suffix
from warmstate.frontend.tags import CHANNEL, CONSTRAIN, END, MESSAGE, START
from warmstate.frontend.tool_formats.base import Ending

JOINT = "\n\n"  # between two messages of one kind
TAGS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
CHANNELS = ("analysis", "commentary", "final")
MAX_HEADER_CHARS = 256
# A text may talk about the tags, so one ends a message only where the next header really begins.
BOUNDARIES = (END, f"{START}assistant", *(CHANNEL + name for name in CHANNELS))
BOUNDARY = re.compile("|".join(map(re.escape, BOUNDARIES)))
AFTER_END = (START, CHANNEL, END)
CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*({'|'.join(CHANNELS)})")
RECIPIENT = re.compile(r"\bto=([^\s<]+)")
HEADER_WORDS = re.compile(
    rf"(?:\s*(?:<\|(?:start|channel|constrain)\|>(?:\s*(?:assistant|json|{'|'.join(CHANNELS)}))?|to=assistant))*"
)


class Part(Enum):
    OPENING = "opening"  # the prompt may or may not have written the first header
    HEADER = "header"
    THOUGHT = "thought"
    TEXT = "text"
    CALL = "call"


class ChannelParser:
    def __init__(
        self,
        in_reasoning: bool,
        tools: list[Json],
        options: CallOptions,
        admits: Admits | None = None,
        id_seed: str | None = None,
    ) -> None:
        self._tools = read_tools(tools, options.strict)
        self.answer = CallScanner(self._tools, options, admits=admits, id_seed=id_seed)
        self._opener = options.tool_format.opener
        self._has_format = options.first_only
        self._header_end = re.compile("|".join(map(re.escape, (MESSAGE, END, self._opener))))
        self._part = Part.THOUGHT if in_reasoning else Part.OPENING
        self._buffer = ""
        self._place = Place()  # in this message's text
        self._is_new = True  # this message has said nothing yet
        self._thought_so_far: list[str] = []
        self._has_text = False
        self._has_answer = False  # text or a call

    @property
    def in_thought(self) -> bool:
        return self._part is Part.THOUGHT and not self._buffer.startswith(TAGS)

    @property
    def awaits_channel(self) -> bool:
        """A header has named its role and no more."""
        return self._part is Part.HEADER and self._buffer == f"{START}assistant"

    def push(self, text: str, final: bool = False, cut: bool = False) -> Parsed:
        """`cut` says that the token limit ended the reply, and not the model."""
        self._buffer += text
        ending = Ending.CUT if cut else Ending.STOPPED if final else Ending.NOT_YET
        parsed = Parsed()
        steps = {Part.OPENING: self._opening, Part.HEADER: self._header}
        while not self.answer.done and steps.get(self._part, self._body)(parsed, ending):
            pass
        if ending is Ending.STOPPED and not self._has_answer:
            parsed.text = "".join(self._thought_so_far)  # clients show only the text
        return parsed

    def _opening(self, parsed: Parsed, ending: Ending) -> bool:
        start = self._buffer.lstrip()
        starts = (*TAGS, "to=")
        if start.startswith(starts):
            self._part = Part.HEADER
        elif ending is Ending.NOT_YET and any(each.startswith(start) for each in starts):
            return False
        else:
            self._part = Part.TEXT
        return True

    def _header(self, parsed: Parsed, ending: Ending) -> bool:
        found = self._header_end.search(self._buffer, 0, MAX_HEADER_CHARS)
        if found is None:
            if ending is Ending.NOT_YET and len(self._buffer) < MAX_HEADER_CHARS:
                return False
            self._without_header(ending)
            return True
        header, rest = self._buffer[: found.start()], self._buffer[found.end() :]
        recipient = next((name for name in RECIPIENT.findall(header) if name != "assistant"), None)
        if found[0] == END:  # a header that never came to its message
            self._buffer = rest
        elif found[0] == self._opener:
            self._begin(Part.CALL, self._opener + rest)
        elif recipient in self._tools:
            self._begin(Part.CALL, f"{self._opener}.{recipient}{MESSAGE}{rest}")
        elif recipient:  # one of the tools that the model was trained with, which nobody will run
            self._begin(Part.TEXT, f"to={recipient} {rest}")
        else:
            self._begin(_part_named(header), rest)
        return True

    def _without_header(self, ending: Ending) -> None:
        """The model went from the header's words straight on to its text, or the reply ended among them."""
        words = HEADER_WORDS.match(self._buffer, 0, MAX_HEADER_CHARS)
        assert words is not None
        rest = self._buffer[words.end() :].lstrip() if words[0] else self._buffer
        is_markup = "<|" in rest or len(rest.split()) < 2
        if ending is Ending.CUT and len(self._buffer) < MAX_HEADER_CHARS and is_markup:
            rest = ""
        self._begin(_part_named(words[0]), rest)

    def _begin(self, part: Part, text: str) -> None:
        self._part, self._buffer = part, text
        self._place, self._is_new = Place(), True

    def _body(self, parsed: Parsed, ending: Ending) -> bool:
        """Returns whether there is more to read."""
        is_formatted = self._part is Part.TEXT and self._has_format
        found = None if is_formatted else BOUNDARY.search(self._buffer)
        if found is None:
            may_go_on = ending is not Ending.STOPPED and not is_formatted
            unsure = max(partial_suffix(self._buffer, each) for each in BOUNDARIES) if may_go_on else 0
            if ending is Ending.CUT and unsure == 1:
                unsure = 0
            self._say(parsed, len(self._buffer) - unsure, ending)
            return False
        self._say(parsed, found.start())
        tag, rest = found[0], self._buffer[len(found[0]) :].lstrip()
        is_over = tag == END and not rest.startswith(AFTER_END) and any(t.startswith(rest) for t in AFTER_END)
        if is_over and ending is Ending.NOT_YET:
            return False
        is_quoted = self.answer.in_call or (self._part is Part.TEXT and self._place.in_code and not is_over)
        if is_quoted or (tag == END and not (is_over or rest.startswith(AFTER_END))):
            self._say(parsed, len(tag))
            return True
        if self._part is Part.CALL:
            self._say(parsed, 0, Ending.STOPPED)
        self._begin(Part.HEADER, rest if tag == END else self._buffer)
        return True

    def _say(self, parsed: Parsed, length: int, ending: Ending = Ending.NOT_YET) -> None:
        """So much of the buffer belongs to this message."""
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        if self._part is Part.CALL:
            scanned = self.answer.push(text, ending)
            parsed.calls += scanned.calls
            parsed.call_deltas += scanned.call_deltas
            self._has_answer |= bool(scanned.calls)
            text = scanned.text
        if not text:
            return
        self._place = self._place.after(text)
        if self._part is Part.THOUGHT:
            text = JOINT + text if self._is_new and self._thought_so_far else text
            self._thought_so_far.append(text)
            parsed.reasoning += text
        else:
            parsed.text += JOINT + text if self._is_new and self._has_text else text
            self._has_text = self._has_answer = True
        self._is_new = False


def _part_named(header: str) -> Part:
    """By its last channel: the model sometimes begins with a stray one."""
    return Part.THOUGHT if CHANNEL_NAME.findall(header)[-1:] == ["analysis"] else Part.TEXT
