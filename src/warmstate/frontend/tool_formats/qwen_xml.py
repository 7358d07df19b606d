"""Qwen3.5 and later, Qwen3-Coder and Nemotron write a call in this XML.

<tool_call>
<function=save>
<parameter=path>
notes.txt
</parameter>
</function>
</tool_call>

Nothing is quoted or escaped, so a value may hold any of these tags. Text in exactly this form is read as it
comes. From the first tag that is out of place, the rest waits for the reply's end, where `_repair` reads it.
"""

import re
from dataclasses import dataclass

from warmstate.frontend.grammar.patterns import ANY_TEXT
from warmstate.frontend.grammar.schema_rules import SchemaRules
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tags import CALL_CLOSE, CALL_OPEN
from warmstate.frontend.tool_formats.arguments import Unquoted
from warmstate.frontend.tool_formats.base import TAG_NAME, CallReader, Finish, Reading, Tool, ToolFormat
from warmstate.frontend.tool_formats.tagged_values import TaggedValues

VALUE_CLOSE = "\n</parameter>"
LONGEST_CLOSING_TAG = len("</>") + 64
# A string runs to the first closing tag that is not part of a quoted call.
_QUOTE_START = r"/<function=[^<>\n]*>\n<parameter=/"
_UNQUOTED = f"(/{ANY_TEXT}/ & ~(/{ANY_TEXT}/ {_QUOTE_START} /{ANY_TEXT}/))"
FREE_STRING = f'{_UNQUOTED} ({_QUOTE_START} /{ANY_TEXT}/ "</function>" {_UNQUOTED})?'

# These patterns read text in the exact form.
NAME_PADDING = " \"'"
_NAME = r"([^<>\n]{1,256})(?:>|(?=\n))"  # The model sometimes drops the bracket.
HEADER = re.compile(f"<function={_NAME}")
# Models mix in the closing tags of other formats, such as </invoke>.
_STRAY = rf"(?:\s*</(?!(?:parameter|function|tool_call)>){TAG_NAME}>)"
FIRST_TAG = re.compile(rf"{_STRAY}{{0,4}}\s*(?:<parameter={_NAME}(?=[\s\S])|</function>|(?=</tool_call>))")
UNFINISHED_TAG = re.compile(rf"{_STRAY}{{0,4}}\s*(?:<[^<>\n]{{0,270}}>?)?\Z")
LAST_LINE_TAG = re.compile(rf"\n[ \t]*</({TAG_NAME})>\Z")
TRAILING_TAG = re.compile(rf"<(?:/(?:{TAG_NAME}>?)?)?\Z")
MARKUP = re.compile(r"<(?:parameter|function)=|</?tool_call>|</(?:parameter|function)>")
EXACT_NEXT = re.compile(r"(?<=\n)</parameter>\n<parameter=([^<>\n]+)>\n")
EXACT_END = re.compile(r"(?<=\n)</parameter>\n</function>\n</tool_call>")
NEXT_OPENER = re.compile(r"\s*<tool_call>")

# These patterns read all other text, in which tags may be missing, doubled, indented or quoted.
_CLOSED = r"(?P<closed>(?:\n</parameter>){1,4}|(?:\n[ \t]+)?</parameter>)"
ANY_NEXT = re.compile(
    rf"(?:{_CLOSED}{_STRAY}{{0,4}}(?P<gap>\s*)|\n)<parameter=(?P<key>[^<>\n]{{1,256}})(?=(?P<tail>>\n?|\n))"
)
ANY_END = re.compile(
    rf"(?=(?:\n[ \t]*)?</)(?:{_CLOSED}{_STRAY}{{0,4}}+(?!\n</parameter>))?"
    rf"(?P<function>(?:\s*</function>){{1,4}}{_STRAY}{{0,4}})?(?P<wrapper>(?:\s*</tool_call>){{1,4}})?"
)
_QUOTED = r"<function=[^<>\n]*>\n[ \t]*(?=<parameter=|</function>))|(?<=\s)</function>(?:\s*</tool_call>)?"
ANY_QUOTE = re.compile(rf"(?P<start>(?:<tool_call>\s*)?{_QUOTED}")
WHOLE_QUOTE = re.compile(rf"(?P<start><tool_call>\n{_QUOTED}")
NEXT_CALL = re.compile(rf"\s*(?:\Z|(?:<tool_call>\s*)*<function={_NAME})")


class XmlReader(CallReader):
    def __init__(self, tools: dict[str, Tool], start: int, closer: str, closes_at_once: bool) -> None:
        super().__init__(tools, start, closer, closes_at_once)
        self._arguments: Json = {}
        self._key: str | None = None  # This is the key of the value that begins at the cursor.
        self._searched = 0  # That value has been searched for markup up to here.
        self._streamed: int | None = None  # A string value has been streamed up to here.

    @property
    def _tool(self) -> Tool:
        return self._tools[self.name or ""]

    def read(self, text: str, finish: Finish) -> Reading | None:
        if self.name is None:
            header = HEADER.match(text, self._cursor)
            if header is None:
                return self._unless_unfinished(text)
            self.name, self._cursor = header[1].strip(NAME_PADDING), header.end()
        if self.name not in self._tools:
            return Reading(self._cursor, None)
        if self._key is None:
            tag = FIRST_TAG.match(text, self._cursor)
            if tag is None:
                return self._unless_unfinished(text)
            if tag[1] is None:
                return self._closed(text, tag.end(), {}, finish)
            self._begin_value(tag[1].strip(NAME_PADDING), tag.end() + text.startswith("\n", tag.end()))
        if reading := self._read_exact(text):
            return reading
        return None if finish is Finish.NOT_YET else self._repair(text, finish)

    def _unless_unfinished(self, text: str) -> Reading | None:
        return None if UNFINISHED_TAG.match(text, self._cursor) else Reading(self._cursor, None)

    def _read_exact(self, text: str) -> Reading | None:
        while markup := self._next_markup(text):
            value = text[self._cursor : markup.start()].removesuffix("\n")
            following = EXACT_NEXT.match(text, markup.start()) if markup.start() > self._cursor else None
            if following and following[1] not in (*self._arguments, self._key):
                self._end_value(value)
                self._begin_value(following[1], following.end())
                continue
            end = EXACT_END.match(text, markup.start())
            if end and (self._closes_at_once or self._tool.strict or NEXT_OPENER.match(text, end.end())):
                self._end_value(value)
                return Reading(end.end(), self._arguments)
            break
        return None

    def _next_markup(self, text: str) -> re.Match[str] | None:
        """Finds the next tag, and streams the text before it, since the value cannot end any sooner."""
        markup = MARKUP.search(text, self._searched)
        unsure = text.rfind("<", max(self._searched, len(text) - len("</parameter")))
        self._searched = markup.start() if markup else unsure if unsure >= 0 else len(text)
        # A closing tag at the value's end may stand in place of </parameter>.
        value = text[self._cursor : self._searched].rstrip()
        if tag := TRAILING_TAG.search(value, len(value) - LONGEST_CLOSING_TAG):
            value = value[: tag.start()].rstrip()
        end = self._cursor + len(value)
        if self._streamed is None and self._is_string(text[self._cursor : end]):
            self.json += '"'
            self._streamed = self._cursor
        if self._streamed is not None and end > self._streamed:
            self.json += dump(text[self._streamed : end])[1:-1]
            self._streamed = end
        return markup

    def _is_string(self, start: str) -> bool:
        types = {choice.type for choice in self._tool.parameter(self._key or "")}
        return types == {"string"} or (types == {"string", "null"} and len(start.strip()) > len("null"))

    def _begin_value(self, key: str, start: int) -> None:
        self._key, self._cursor, self._searched, self._streamed = key, start, start, None
        self._begin_member(key)

    def _end_value(self, text: str) -> None:
        key = self._key or ""
        self._arguments[key] = self._tool.typed(key, Unquoted(text))
        self.json = dump(self._arguments).removesuffix("}")

    def _repair(self, text: str, finish: Finish) -> Reading | None:
        self.repaired, sent = True, self.json
        rest = text[self._cursor :]
        end = self._find_end(rest, finish)
        if end is None:
            return None
        in_block = text[self._cursor - 1] == "\n"
        values = self._split(rest, end, in_block)
        reading_end = self._cursor + end.end()
        if values is None:
            return Reading(reading_end, None)
        for key, value in values:
            earlier, self._key = dict(self._arguments), key
            self._end_value(value)
            if earlier.get(key, self._arguments[key]) != self._arguments[key]:
                self.json = sent
                return Reading(reading_end, None)  # One key has two values, and neither can be trusted.
        return Reading(reading_end, self._arguments)

    def _find_end(self, text: str, finish: Finish) -> re.Match[str] | None:
        """Returns the likeliest of the places where closing tags stand, as a match in the masked text."""

        def is_last(end: re.Match[str]) -> bool:
            following = NEXT_CALL.match(text, end.end())
            return following is not None and (following[1] is None or following[1] in self._tools)

        def having(count: int, quote: re.Pattern[str] = ANY_QUOTE) -> list[re.Match[str]]:
            ends = ANY_END.finditer(_mask_quoted_calls(text, quote))
            return [end for end in ends if sum(map(bool, end.groups())) >= count]

        if finish is Finish.CUT:  # Only the exact form shows that the call was complete.
            exact = [end for end in having(3) if EXACT_END.search(end[0])]
            ranked = [*filter(is_last, exact), *reversed(exact)]
        else:
            ranked = [
                *filter(is_last, having(3)),
                *filter(is_last, having(2)),
                *filter(is_last, having(3, WHOLE_QUOTE)),  # What looked like a quoted call was only tags.
                *reversed(having(3)),
                *filter(is_last, having(1)),
                *reversed(having(2)),
            ]
        return next(iter(ranked), None)

    def _split(self, text: str, end: re.Match[str], in_block: bool) -> list[tuple[str, str]] | None:
        """Returns keys and values, or None if a value's closing tag is followed by stray text."""
        known = {key for shape in self._tool.shapes for key in shape.properties}
        masked = end.string
        breaks = [gap for gap in ANY_NEXT.finditer(masked) if gap.end() < end.start()]
        values: list[tuple[str, str]] = []
        key, start = self._key or "", 0
        for number, gap in enumerate(breaks):
            name, later = gap["key"].strip(NAME_PADDING), breaks[number + 1 :]
            is_new = name not in (*self._arguments, *(each for each, _ in values), key)
            is_needed = is_new and name in known and not any(s["closed"] and s["key"] == name for s in later)
            if not gap["closed"]:
                # A parameter in a value is closed within it. One whose neighbour lost its tag is not.
                closing = later[0] if later else end
                inside = masked[gap.end() : closing.start()] + (closing["closed"] or "")
                splits = is_needed and "\n" in gap["tail"] and inside.count("</parameter>") <= 1
            elif in_block and "\n" not in gap["gap"]:
                splits = False
            elif _unclosed(masked[start : gap.start()]) > 0:
                splits = is_needed
            else:
                is_exact = gap[0] + gap["tail"] == f"{VALUE_CLOSE}\n<parameter={name}>\n"
                splits = is_exact or not in_block or (is_new and name in known)
            if splits and not gap["closed"] and _unclosed(masked[start : gap.start()]) < 0:
                return None
            if splits:
                values.append((key, _value_before(gap, text, start, key)))
                key, start = name, gap.end("tail")
        if not end["closed"] and _unclosed(masked[start : end.start()]) < 0:
            return None
        return [*values, (key, _value_before(end, text, start, key))]


def _mask_quoted_calls(text: str, quote: re.Pattern[str]) -> str:
    """Blanks out each call that the text quotes. A quoted call that is left open runs to the end."""
    pieces, depth, position = [], 0, 0
    for tag in quote.finditer(text):
        if tag["start"] and depth == 0:
            pieces.append(text[position : tag.start()])
            position = tag.start()
        if not tag["start"] and depth == 1:
            pieces.append("\0" * (tag.end() - position))
            position = tag.end()
        depth = depth + 1 if tag["start"] else max(0, depth - 1)
    return "".join(pieces) + ("\0" * (len(text) - position) if depth else text[position:])


def _unclosed(value: str) -> int:
    return value.count("<parameter=") - value.count("</parameter>")


def _value_before(closing: re.Match[str], text: str, start: int, key: str) -> str:
    """Returns the value up to a closing tag. A doubled tag is dropped, unless the value opened one."""
    spare = (closing["closed"] or "").count("</parameter>") - 1
    if spare > 0 and closing.start() < start:  # The newline before the first tag belongs to the opening tag.
        return "</parameter>"
    value = text[start : closing.start()]
    if not closing["closed"] and (tag := LAST_LINE_TAG.search(value)):
        is_misnamed = (tag[1] == key or tag[1].startswith(("param", "arg"))) and f"<{tag[1]}" not in value
        return value[: tag.start()] if is_misnamed else value
    return value + VALUE_CLOSE * min(spare, _unclosed(value))


@dataclass(frozen=True)
class QwenXml(ToolFormat):
    python_literals: bool = False  # The template writes True and None.
    ends_line: bool = False  # The template writes a newline after the last call too.
    skips_line: bool = False  # The template leaves a blank line between two calls.

    reader = XmlReader
    opener = CALL_OPEN
    closer = CALL_CLOSE
    gap = "\n"
    body_start = "<function="
    bare_starts = ("<function=",)
    leftovers = (CALL_CLOSE, "</function>")

    @property
    def _values(self) -> TaggedValues:
        return TaggedValues("<parameter=", ">\n", VALUE_CLOSE, "\n", FREE_STRING, self.python_literals)

    def body(self, name: str, arguments: Json) -> str:
        return f"<function={name}>\n{self._values.write(arguments)}</function>"

    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        arguments, rules = self._values.rules(rule, tool, schemas)
        header = dump(f"<function={tool.name}>\n")
        return [f'{rule}: {header} {arguments} "</function>"', *rules]

    def loose_rules(self, rule: str, tool: Tool) -> list[str]:
        header, empty = f"<function={tool.name}>\n", f'"</function>" {self.closing_rule}'
        return self._values.loose_rules(rule, tool, header, empty, ("</function>", CALL_CLOSE))

    @property
    def between_calls(self) -> str:
        return "\n\n" if self.skips_line else "\n"

    def calls_rule(self, several: bool) -> str:
        calls = super().calls_rule(several)
        # A model that ends its line would otherwise have to go on to another call, and another.
        return rf'{calls} "\n"?' if self.ends_line else calls
