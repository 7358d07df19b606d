"""Finds the tool calls in a reply's text. A call is right or absent."""

import hashlib
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from warmstate.frontend.grammar.schema import read_schema
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json, ToolCall
from warmstate.frontend.output.markdown import Place
from warmstate.frontend.output.text_stream import partial_suffix
from warmstate.frontend.tool_formats.base import TAG_NAME, CallReader, Ending, Reading, Tool, ToolFormat
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.frontend.tool_formats.qwen_xml import QwenXml

Admits = Callable[[str], bool]  # whether the grammar allows a call's body
UNFINISHED_CLOSING_TAG = re.compile(f"<(?:/(?:{TAG_NAME})?)?")


@dataclass(frozen=True)
class CallOptions:
    tool_format: ToolFormat = field(default_factory=QwenXml)
    strict: frozenset[str] = frozenset()  # names of tools
    single: bool = False  # the reply ends with its first call
    first_only: bool = False  # calls can only begin the answer, since otherwise it has a format of its own


@dataclass(frozen=True)
class CallDelta:
    """A piece of a call's arguments, as JSON text. Those of a call that is cut short never close."""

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
    calls: list[ToolCall] = field(default_factory=list)  # those that are now whole
    call_deltas: list[CallDelta] = field(default_factory=list)


def read_tools(tools: list[Json], strict: frozenset[str] = frozenset()) -> dict[str, Tool]:
    functions = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    return {name: Tool(name, read_schema(schema), name in strict) for name, schema in functions.items()}


@dataclass
class _Candidate:
    """What may be a call. Positions are in the scanner's buffer, which begins with the whitespace before."""

    start: int  # of the body, once any of that is known
    has_opener: bool
    quoted: bool  # it is in code or in a thought
    sure: bool  # otherwise it is a call only if nothing but calls follows
    may_be_sure: bool  # once its name is known
    tool_format: ToolFormat | None = None
    reader: CallReader | None = None
    sent: str | None = None
    index: int = -1
    follows_call: bool = False  # behind the same opener


class CallScanner:
    """Text in; text and calls out, the same however the text is cut. Whitespace around calls is dropped."""

    def __init__(
        self,
        tools: dict[str, Tool],
        options: CallOptions,
        in_thought: bool = False,
        admits: Admits | None = None,
        id_seed: str | None = None,
    ) -> None:
        self.opened = 0  # calls that were sure to be calls when they began
        self.done = False
        self.count = 0  # of the calls that have begun to go out
        self._tools, self._options, self._in_thought, self._admits = tools, options, in_thought, admits
        self._tool_format = tool_format = options.tool_format
        self._id_seed = id_seed or secrets.token_hex(8)
        self._starts = (tool_format.opener, *tool_format.bare_starts) if tools else ()
        leftovers = "|".join(map(re.escape, tool_format.leftovers))
        self._leftovers = re.compile(rf"(?:\s*(?:{leftovers}))*")
        # Any closing tag is a leftover after a call that is beyond doubt. After others it may end an example.
        self._leftovers_and_tags = re.compile(rf"(?:\s*(?:{leftovers}|</{TAG_NAME}>))*")
        self._openers = re.compile(rf"(?:\s*{re.escape(tool_format.opener)})*\s*")
        self._buffer = ""
        self._candidate: _Candidate | None = None
        self._drafts: list[tuple[_Candidate, Json]] = []
        self._drafts_text = ""
        self._place, self._has_text = Place(), False  # of the text that has gone out
        self._after_call = False
        self._after_broken_call = False  # what follows may be one of its values

    @property
    def in_call(self) -> bool:
        return self._candidate is not None

    @property
    def in_code(self) -> bool:
        return self._place.after(self._buffer).in_code

    @property
    def call_so_far(self) -> str | None:
        """What a sure call has written since its opener, as the grammar would have it."""
        if self._candidate is None or not self._candidate.sure:
            return None
        written = self._buffer[self._candidate.start :]
        lead = self._tool_format.list_start if self._candidate.follows_call else self._tool_format.gap
        return lead + written.lstrip() if written else ""

    def push(self, text: str, ending: Ending = Ending.NOT_YET) -> Parsed:
        self._buffer += text
        parsed = Parsed()
        while not self.done and (self._read_call if self._candidate else self._read_text)(parsed, ending):
            pass
        if ending is Ending.STOPPED:
            for candidate, arguments in self._drafts:
                self._give(parsed, candidate, arguments)
            self._drafts, self._drafts_text = [], ""
        elif ending is Ending.CUT and any(candidate.quoted for candidate, _ in self._drafts):
            parsed.text += self._drafts_text
        return parsed

    def abandon(self) -> str:
        """All that is held back, as text."""
        return self._drafts_text + self._buffer

    def _read_text(self, parsed: Parsed, ending: Ending) -> bool:
        if self._after_call and not self._skip_leftovers(ending):
            return False
        text = self._buffer
        starts = () if self._options.first_only and self._has_text else self._starts
        if found := [(text.index(start), start) for start in starts if start in text]:
            position, start = min(found)
            self._say(parsed, len(text[:position].rstrip()))
            self._open(parsed, start)
            return True
        unsure = max((partial_suffix(text, start) for start in starts), default=0)
        if ending is Ending.NOT_YET and starts:
            self._say(parsed, len(text[: len(text) - unsure].rstrip()))
        elif ending is Ending.CUT and unsure > (0 if self._after_call else 1) and not self._in_thought:
            self._say(parsed, len(text[:-unsure].rstrip()))
        else:
            self._say(parsed, len(text))
        return False

    def _skip_leftovers(self, ending: Ending) -> bool:
        """Returns whether anything else has come."""
        leftovers = (self._leftovers if self._drafts else self._leftovers_and_tags).match(self._buffer)
        assert leftovers is not None
        self._buffer = self._buffer[leftovers.end() :]
        if self._drafts:
            self._drafts_text += leftovers[0]
        rest = self._buffer.lstrip()
        may_be_more = UNFINISHED_CLOSING_TAG.fullmatch(rest) or any(
            each.startswith(rest) for each in self._tool_format.leftovers
        )
        return bool(rest) and (ending is Ending.STOPPED or not may_be_more)

    def _open(self, parsed: Parsed, start: str) -> None:
        position = self._buffer.index(start)
        place = self._place.after(self._buffer[:position])
        has_opener = start == self._tool_format.opener
        begins_line = not place.line or self._after_call or not self._has_text
        if (not has_opener and not begins_line) or (self._options.first_only and self._has_text):
            self._say(parsed, position + len(start))
            return
        quoted = self._in_thought or place.in_code
        trusted = not (quoted or self._drafts or self._after_broken_call)
        sure = (
            trusted
            and has_opener
            and (begins_line or place.line[-1] not in self._tool_format.mentioned_after)
        )
        may_be_sure = trusted and (has_opener or not (self._tool_format.needs_opener or self._has_text))
        body = position + len(start) if has_opener else position
        self._candidate = _Candidate(body, has_opener, quoted, sure, may_be_sure)
        self.opened += sure

    def _read_call(self, parsed: Parsed, ending: Ending) -> bool:
        candidate = self._candidate
        assert candidate is not None
        reading = self._choose_reader(candidate) if candidate.reader is None else None
        if reader := candidate.reader:
            reading = reader.read(self._buffer, ending)
            if reader.name is not None and reader.name not in self._tools:
                reading = Reading(candidate.start + 1, None)
            elif reader.name is not None and candidate.may_be_sure and not candidate.sure:
                candidate.sure = True
                self.opened += 1
        if reading is None and ending is Ending.NOT_YET:
            if candidate.sure and reader and reader.json:  # clients take no arguments at all for {}
                self._send(parsed, candidate, reader.json, last=False)
            return False
        self._candidate = None
        if reading is None and ending is Ending.CUT and not candidate.quoted:
            self._buffer = ""
        elif reading is None or reading.arguments is None:
            self._after_broken_call |= candidate.sure or isinstance(candidate.tool_format, QwenXml)
            end = reading.end if reading else len(self._buffer)
            # A bare start that stayed in the buffer would be found again and again.
            self._say(parsed, end if candidate.has_opener else max(end, candidate.start + 1))
        else:
            is_taken = self._accept(parsed, candidate, reading.end, reading.arguments)
            if is_taken and reading.goes_on:
                self._candidate = replace(candidate, start=0, reader=None, sent=None, follows_call=True)
                self.opened += candidate.sure
        return True

    def _choose_reader(self, candidate: _Candidate) -> Reading | None:
        """Models mix up the two forms that go in tags, so the body says which it is."""
        lead = self._openers.match(self._buffer, candidate.start)
        assert lead is not None
        body = self._buffer[lead.end() :]
        if any(
            each.startswith(body) and each != body for each in (self._tool_format.opener, QwenXml.body_start)
        ):
            return None
        tool_formats = (self._tool_format, QwenXml(), JsonTags())
        candidate.tool_format = next(
            (each for each in tool_formats if body.startswith(each.body_start)), None
        )
        if candidate.tool_format is None:
            return Reading(candidate.start, None)
        if candidate.has_opener and "\n" not in lead[0]:
            candidate.may_be_sure = False
        candidate.start = lead.end()
        is_doubtful = not (candidate.sure or candidate.may_be_sure)
        candidate.reader = candidate.tool_format.reader(self._tools, lead.end(), is_doubtful)
        return None

    def _accept(self, parsed: Parsed, candidate: _Candidate, end: int, arguments: Json) -> bool:
        if not self._is_valid(candidate, end, arguments):
            self._say(parsed, end)
            return False
        if candidate.sure:
            self._give(parsed, candidate, arguments)
        else:
            self._drafts.append((candidate, arguments))
            self._drafts_text += self._buffer[:end]
        self._buffer, self._after_call = self._buffer[end:], True
        self._place = self._place._replace(line="")
        return True

    def _is_valid(self, candidate: _Candidate, end: int, arguments: Json) -> bool:
        reader, tool_format = candidate.reader, self._tool_format
        assert reader is not None and reader.name is not None
        if not dump(arguments).startswith(reader.json):  # a key came twice
            return False
        body = self._buffer[candidate.start : end]
        if not candidate.has_opener and body.startswith("{") and body.count("{") == 1:
            return False  # a name alone is ordinary JSON
        if not (self._tools[reader.name].strict and self._admits):
            return True
        # Not every call was written under the grammar: one in a thought, say.
        if not reader.repaired and self._admits(tool_format.alone(body)):
            return True
        return self._admits(tool_format.write(reader.name, arguments).removeprefix(tool_format.opener))

    def _give(self, parsed: Parsed, candidate: _Candidate, arguments: Json) -> None:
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

    def _say(self, parsed: Parsed, length: int) -> None:
        """So much of the buffer is text. Then so are the doubtful calls before it."""
        if length:
            text = self._drafts_text + self._buffer[:length]
            self._buffer, self._drafts, self._drafts_text = self._buffer[length:], [], ""
            self._place = self._place.after(text)
            self._has_text, self._after_call = True, False
            parsed.text += text
