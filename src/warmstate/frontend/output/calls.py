"""This module finds the tool calls in a reply's text. A call that is in doubt is left as text."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from warmstate.frontend.grammar.schema import read_schema
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json, ToolCall
from warmstate.frontend.output.text_stream import MarkdownState, partial_suffix
from warmstate.frontend.tool_formats.base import TAG_NAME, CallReader, Finish, Reading, Tool, ToolFormat
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.frontend.tool_formats.qwen_xml import QwenXml, XmlReader

NewScanner = Callable[..., "CallScanner"]  # This takes only `in_reasoning`.
Admits = Callable[[str], bool]  # This says whether the grammar allows a call's body.
UNFINISHED_CLOSING_TAG = re.compile(f"<(?:/(?:{TAG_NAME})?)?")


@dataclass(frozen=True)
class CallOptions:
    tool_format: ToolFormat = field(default_factory=QwenXml)
    strict: frozenset[str] = frozenset()  # These are the names of the strict tools.
    single: bool = False  # The reply ends with its first call.
    first_only: bool = False  # A call may only begin the answer, whose text has a format of its own.


@dataclass(frozen=True)
class CallDelta:
    """A delta is a piece of a call's arguments in JSON. The JSON of a truncated call never closes."""

    index: int
    id: str
    name: str
    arguments: str
    first: bool
    last: bool


@dataclass
class Parsed:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)  # These calls have just become complete.
    call_deltas: list[CallDelta] = field(default_factory=list)

    def add_calls(self, other: "Parsed") -> None:
        self.calls += other.calls
        self.call_deltas += other.call_deltas


def read_tools(tools: list[Json], strict: frozenset[str] = frozenset()) -> dict[str, Tool]:
    functions = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    return {name: Tool(name, read_schema(schema), name in strict) for name, schema in functions.items()}


@dataclass
class _Candidate:
    """A candidate is text that may be a call. Its positions count from the start of the scanner's buffer."""

    start: int  # The body starts here, once any of it is known.
    has_opener: bool
    quoted: bool  # The text is inside Markdown code or reasoning.
    sure: bool  # An unsure candidate is a call only if nothing but calls follows it.
    may_be_sure: bool  # The candidate becomes sure once it names a known tool.
    reader: CallReader | None = None
    sent: str | None = None
    index: int = -1
    follows_call: bool = False  # Another call came before this one, behind the same opener.


class CallScanner:
    """This splits text from calls, alike however the text is chunked. It drops whitespace around calls."""

    def __init__(
        self,
        tools: dict[str, Tool],
        options: CallOptions,
        admits: Admits | None,
        id_seed: str,
        in_reasoning: bool,
    ) -> None:
        self.opened = 0  # This counts the calls that were certain from their start.
        self.done = False
        self.count = 0  # This counts the calls that have begun to stream.
        self.tools, self._options, self._in_reasoning, self._admits = tools, options, in_reasoning, admits
        self._tool_format = tool_format = options.tool_format
        self._id_seed = id_seed
        self._starts = (tool_format.opener, *tool_format.bare_starts) if tools else ()
        leftovers = "|".join(map(re.escape, tool_format.leftovers))
        self._leftovers = re.compile(rf"(?:\s*(?:{leftovers}))*")
        # Any closing tag is a leftover after a call that is beyond doubt. After others it may end an example.
        self._leftovers_and_tags = re.compile(rf"(?:\s*(?:{leftovers}|</{TAG_NAME}>))*")
        self._openers = re.compile(rf"(?:\s*{re.escape(tool_format.opener)})*\s*")
        self._buffer = ""
        self._candidate: _Candidate | None = None
        self._tentative: list[tuple[_Candidate, Json]] = []  # These calls are complete, but still unsure.
        self._tentative_text = ""
        self._markdown = MarkdownState()  # This follows the text that has been emitted.
        self._has_text = False
        self._after_call = False
        self._after_broken_call = False  # What follows a broken call may be one of its values.

    @property
    def in_call(self) -> bool:
        return self._candidate is not None

    @property
    def in_code(self) -> bool:
        return self._markdown.after(self._buffer).in_code

    @property
    def call_so_far(self) -> str | None:
        """Returns what a sure call has written since its opener, spaced as the grammar expects."""
        if self._candidate is None or not self._candidate.sure:
            return None
        written = self._buffer[self._candidate.start :]
        lead = self._tool_format.list_start if self._candidate.follows_call else self._tool_format.gap
        return lead + written.lstrip() if written else ""

    def push(self, text: str, finish: Finish = Finish.NOT_YET) -> Parsed:
        self._buffer += text
        parsed = Parsed()
        while not self.done and (self._read_call if self._candidate else self._read_text)(parsed, finish):
            pass
        if finish is Finish.STOPPED:
            for candidate, arguments in self._tentative:
                self._emit_call(parsed, candidate, arguments)
            self._tentative, self._tentative_text = [], ""
        elif finish is Finish.CUT and any(candidate.quoted for candidate, _ in self._tentative):
            parsed.text += self._tentative_text
        return parsed

    def abandon(self) -> str:
        """Returns all that has been held back, as text."""
        return self._tentative_text + self._buffer

    def _read_text(self, parsed: Parsed, finish: Finish) -> bool:
        if self._after_call and not self._skip_leftovers(finish):
            return False
        text = self._buffer
        starts = () if self._options.first_only and self._has_text else self._starts
        if found := [(text.index(start), start) for start in starts if start in text]:
            position, start = min(found)
            self._emit(parsed, len(text[:position].rstrip()))
            self._open(parsed, start)
            return True
        unsure = max((partial_suffix(text, start) for start in starts), default=0)
        if finish is Finish.NOT_YET and starts:
            self._emit(parsed, len(text[: len(text) - unsure].rstrip()))
        elif finish is Finish.CUT and unsure > (0 if self._after_call else 1) and not self._in_reasoning:
            self._emit(parsed, len(text[:-unsure].rstrip()))
        else:
            self._emit(parsed, len(text))
        return False

    def _skip_leftovers(self, finish: Finish) -> bool:
        """Skips stray closing tags after a call, and returns whether anything else has come."""
        leftovers = (self._leftovers if self._tentative else self._leftovers_and_tags).match(self._buffer)
        assert leftovers is not None
        self._buffer = self._buffer[leftovers.end() :]
        if self._tentative:
            self._tentative_text += leftovers[0]
        rest = self._buffer.lstrip()
        is_unfinished = any(each.startswith(rest) for each in self._tool_format.leftovers)
        may_be_more = is_unfinished or UNFINISHED_CLOSING_TAG.fullmatch(rest)
        return bool(rest) and (finish is Finish.STOPPED or not may_be_more)

    def _open(self, parsed: Parsed, start: str) -> None:
        position = self._buffer.index(start)
        markdown = self._markdown.after(self._buffer[:position])
        has_opener = start == self._tool_format.opener
        begins_line = not markdown.line or self._after_call or not self._has_text
        if (not has_opener and not begins_line) or (self._options.first_only and self._has_text):
            self._emit(parsed, position + len(start))
            return
        quoted = self._in_reasoning or markdown.in_code
        trusted = not (quoted or self._tentative or self._after_broken_call)
        is_meant = begins_line or markdown.line[-1] not in self._tool_format.mentioned_after
        sure = trusted and has_opener and is_meant
        may_be_sure = trusted and (has_opener or not (self._tool_format.needs_opener or self._has_text))
        body = position + len(start) if has_opener else position
        self._candidate = _Candidate(body, has_opener, quoted, sure, may_be_sure)
        self.opened += sure

    def _read_call(self, parsed: Parsed, finish: Finish) -> bool:
        candidate = self._candidate
        assert candidate is not None
        reading = self._choose_reader(candidate) if candidate.reader is None else None
        if reader := candidate.reader:
            reading = reader.read(self._buffer, finish)
            if reader.name is not None and reader.name not in self.tools:
                reading = Reading(candidate.start + 1, None)
            elif reader.name is not None and candidate.may_be_sure and not candidate.sure:
                candidate.sure = True
                self.opened += 1
        if reading is None and finish is Finish.NOT_YET:
            if candidate.sure and reader and reader.json:  # Clients would take empty arguments for {}.
                self._send(parsed, candidate, reader.json, last=False)
            return False
        self._candidate = None
        if reading is None and finish is Finish.CUT and not candidate.quoted:
            self._buffer = ""
        elif reading is None or reading.arguments is None:
            self._after_broken_call |= candidate.sure or isinstance(reader, XmlReader)
            end = reading.end if reading else len(self._buffer)
            # A bare start that stayed in the buffer would be found again and again.
            self._emit(parsed, end if candidate.has_opener else max(end, candidate.start + 1))
        else:
            is_taken = self._accept(parsed, candidate, reading.end, reading.arguments)
            if is_taken and reading.goes_on:
                self._candidate = replace(candidate, start=0, reader=None, sent=None, follows_call=True)
                self.opened += candidate.sure
        return True

    def _choose_reader(self, candidate: _Candidate) -> Reading | None:
        """Chooses a reader by the call's body, because models mix up the XML and JSON forms."""
        lead = self._openers.match(self._buffer, candidate.start)
        assert lead is not None
        body = self._buffer[lead.end() :]
        starts = (self._tool_format.opener, self._tool_format.body_start, QwenXml.body_start)
        if any(each.startswith(body) and each != body for each in starts):
            return None
        known = (self._tool_format, QwenXml(), JsonTags())
        found = next((each for each in known if body.startswith(each.body_start)), None)
        if found is None:
            return Reading(candidate.start, None)
        if candidate.has_opener and "\n" not in lead[0]:
            candidate.may_be_sure = False
        candidate.start = lead.end()
        is_doubtful = not (candidate.sure or candidate.may_be_sure)
        candidate.reader = found.reader(self.tools, lead.end(), found.closer, closes_at_once=is_doubtful)
        return None

    def _accept(self, parsed: Parsed, candidate: _Candidate, end: int, arguments: Json) -> bool:
        if not self._is_valid(candidate, end, arguments):
            self._emit(parsed, end)
            return False
        if candidate.sure:
            self._emit_call(parsed, candidate, arguments)
        else:
            self._tentative.append((candidate, arguments))
            self._tentative_text += self._buffer[:end]
        self._buffer, self._after_call = self._buffer[end:], True
        self._markdown = self._markdown._replace(line="")
        return True

    def _is_valid(self, candidate: _Candidate, end: int, arguments: Json) -> bool:
        reader, tool_format = candidate.reader, self._tool_format
        assert reader is not None and reader.name is not None
        if not dump(arguments).startswith(reader.json):  # A key came twice.
            return False
        body = self._buffer[candidate.start : end]
        if not candidate.has_opener and body.startswith("{") and body.count("{") == 1:
            return False  # An object with a name alone is ordinary JSON.
        if not (self.tools[reader.name].strict and self._admits):
            return True
        # Not every call was written under the grammar. One inside reasoning was not.
        if not reader.repaired and self._admits(tool_format.alone(body)):
            return True
        return self._admits(tool_format.write(reader.name, arguments).removeprefix(tool_format.opener))

    def _emit_call(self, parsed: Parsed, candidate: _Candidate, arguments: Json) -> None:
        if not self.done:
            delta = self._send(parsed, candidate, dump(arguments), last=True)
            parsed.calls.append(ToolCall(delta.id, delta.name, arguments))
            self.done = self._options.single

    def _send(self, parsed: Parsed, candidate: _Candidate, so_far: str, last: bool) -> CallDelta:
        assert candidate.reader is not None and candidate.reader.name is not None
        first = candidate.sent is None
        if first:
            candidate.index = self.count
            self.count += 1
        digest = hashlib.sha256(f"{self._id_seed} {candidate.index}".encode()).hexdigest()
        new, candidate.sent = so_far[len(candidate.sent or "") :], so_far
        delta = CallDelta(candidate.index, f"call_{digest[:24]}", candidate.reader.name, new, first, last)
        if new:
            parsed.call_deltas.append(delta)
        return delta

    def _emit(self, parsed: Parsed, length: int) -> None:
        """Emits the start of the buffer as text, which makes the tentative calls before it text too."""
        if length:
            text = self._tentative_text + self._buffer[:length]
            self._buffer, self._tentative, self._tentative_text = self._buffer[length:], [], ""
            self._markdown = self._markdown.after(text)
            self._has_text, self._after_call = True, False
            parsed.text += text
