"""This module writes a request's grammars in llguidance's Lark syntax: for the reply, and for a call."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from warmstate.errors import RequestError, first_line
from warmstate.frontend.grammar.output_format import OutputFormat
from warmstate.frontend.grammar.schema import read_schema
from warmstate.frontend.grammar.schema_rules import FIXED_SPACING, FREE_SPACING, DroppedKeyword, SchemaRules
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Conversation, Json
from warmstate.frontend.output.calls import read_tools
from warmstate.frontend.reasoning import Opening, reply_opening
from warmstate.frontend.tool_formats.base import Tool, ToolFormat

MAX_GRAMMAR_CHARS = 1 << 20
MAX_PLAIN_TOOLS = 512
COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")
# A row of the parser holds all that may come next: four items for each optional property, and one for a tool.
MAX_ITEMS_IN_ROW = 20_000


def parser_limits() -> LLParserLimits:
    """Returns the limits for both checking and using a grammar. A verbose error would quote all of it."""
    return LLParserLimits(max_items_in_row=MAX_ITEMS_IN_ROW, verbose_errors=False)


@dataclass(frozen=True)
class Grammars:
    reply: str | None = None  # This constrains the whole reply.
    call: str | None = None  # This constrains what follows a call's opener.
    dropped: tuple[DroppedKeyword, ...] = ()


@dataclass(frozen=True)
class GrammarSource:
    """This is the part of a request that its grammars depend on."""

    format: OutputFormat | None
    chat: Conversation | None = None
    tool_format: ToolFormat | None = None
    in_reasoning: bool = False
    opening: Opening = Opening.ANSWER

    @classmethod
    def of_chat(
        cls, chat: Conversation, wanted: OutputFormat | None, tool_format: ToolFormat, in_reasoning: bool
    ) -> "GrammarSource":
        without_text = replace(chat, messages=[], template_options={}, reply_start="", reasoning_start="")
        return cls(wanted, without_text, tool_format, in_reasoning, reply_opening(chat, constrained=True))

    @cached_property
    def digest(self) -> bytes:
        """Names the source. Equality would not do, since it ignores the order of a schema's properties."""
        return hashlib.sha256(repr(self).encode(errors="backslashreplace")).digest()

    @property
    def field(self) -> str:
        return self.format.field if self.format else "tools"

    @property
    def tools(self) -> list[Json]:
        return self.chat.callable_tools() if self.chat else []

    @property
    def is_plain(self) -> bool:
        """Says whether the rules hold little but the tools' names, and so are sure to be cheap."""
        if self.format or (self.chat and (self.chat.strict_tools or self.chat.tool_choice == "required")):
            return False
        schemas = [tool["function"].get("parameters") or {} for tool in self.tools]
        is_combined = any(keyword in schema for schema in schemas for keyword in COMBINING_KEYWORDS)
        return len(schemas) <= MAX_PLAIN_TOOLS and not is_combined

    def write(self) -> Grammars:
        dropped: list[DroppedKeyword] = []
        if self.chat and self.tool_format:
            reply, call = _for_chat(self, self.chat, self.tool_format, dropped)
        else:
            reply, call = f"start: {_formatted(self.format, dropped)}" if self.format else None, None
        return Grammars(reply, call, tuple(dropped))

    def validate(self, grammars: Grammars) -> None:
        """Compiles the grammars and takes a first step, which costs more than a check and can still fail."""
        # The parser works without a grammar, so only a strict tool needs the one for calls.
        has_strict_tools = bool(self.chat and self.chat.strict_tools)
        for rules in filter(None, (grammars.reply, grammars.call)):
            matcher = LLMatcher(LLTokenizer("byte"), rules, log_level=0, limits=parser_limits())
            matcher.compute_bitmask()
            if matcher.is_error() and (has_strict_tools or rules is grammars.reply):
                problem = matcher.get_error().partition("\n")[0]
                raise RequestError(f"{self.field} cannot be enforced: {problem}", self.field)


def _for_chat(
    source: GrammarSource, chat: Conversation, tool_format: ToolFormat, dropped: list[DroppedKeyword]
) -> tuple[str | None, str | None]:
    """Returns the grammars for the whole reply and for a call, and adds to `dropped`."""
    output_format, in_reasoning, opening = source.format, source.in_reasoning, source.opening
    tools = read_tools(chat.callable_tools(), frozenset(chat.strict_tools)).values()
    forced, rules, answers = chat.tool_choice == "required", [], []
    if forced and not tools:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    is_free = not forced and output_format is None
    rule_of = {tool.name: f"tool{number}" for number, tool in enumerate(tools)}
    for tool in tools:
        if is_free and not tool.strict:
            rules += tool_format.loose_rules(rule_of[tool.name], tool)
        else:
            rules += _exact(rule_of[tool.name], tool, tool_format, dropped)
    in_text = opening is Opening.TEXT and not in_reasoning
    call = None
    if tools:
        rules += [*tool_format.call_rules(rule_of, chat.parallel_calls), *tool_format.common_rules]
        call = "\n".join(["start: call", *rules])
        text_end = tool_format.text_end if in_text else ""
        answers.append(f"{dump(text_end)} {tool_format.calls_rule(chat.parallel_calls)}")
    if is_free:
        return None, call
    if output_format and not forced:
        rules.append(f"formatted: {_formatted(output_format, dropped)}")
        answer = f"formatted {dump(tool_format.answer_end)}?" if tool_format.answer_end else "formatted"
        answers.append(answer if in_text else f"{tool_format.text_start_rule} {answer}")
    tags = tool_format.reasoning_tags
    reasoning = ""
    if in_reasoning or (tags.opened_by_model and opening is Opening.ANYTHING):
        rules.append(f"reasoning[lazy]: {tags.rule}")
        reasoning = f"reasoning {dump(tags.after)}"
        if not in_reasoning:
            reasoning = f"({dump(tags.opener + tags.label)} {reasoning})?"
    return "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *rules]), call


def _exact(rule: str, tool: Tool, tool_format: ToolFormat, dropped: list[DroppedKeyword]) -> list[str]:
    schemas, body = SchemaRules(removes_repeats=tool.strict), f"{rule}_body"
    rules = tool_format.exact_rules(body, tool, schemas)
    problem = "its parameters are not an object"
    if tool.shapes:
        problem = _problem([f"start: {body}", *rules, *tool_format.common_rules])
    if tool.strict:
        _require_enforceable(schemas, problem, f"the strict tool {tool.name!r}", "tools")
    if problem:
        schemas.dropped = {DroppedKeyword("parameters", tool.name): True}
        anything = Tool(tool.name, read_schema({"additionalProperties": True}))
        rules = tool_format.exact_rules(body, anything, SchemaRules())
    dropped += schemas.dropped
    return [f"{rule}: {body} {tool_format.closing_rule}", *rules]


def _formatted(wanted: OutputFormat, dropped: list[DroppedKeyword]) -> str:
    """Returns the right side of a rule for an answer in the wanted format."""
    schemas = SchemaRules(spacing=FIXED_SPACING if wanted.on_one_line else FREE_SPACING)
    if wanted.kind == "json":
        rule = schemas.json(schemas.choices(read_schema(wanted.value), wanted.field), wanted.field)
    elif wanted.kind == "choice":
        rule = " | ".join(map(dump, wanted.value))
    elif wanted.kind == "regex":
        rule = f"/(?:{regex_to_lark(wanted.value, use_ascii='d')})/"  # This keeps \d to ASCII.
    else:
        rule = f"%lark {{\n{_as_lark(wanted)}\n}}"
    dropped += schemas.dropped
    if not wanted.strict:  # Only a type that does not exist is then an error.
        schemas.dropped = {each: each.keyword == "type" for each in schemas.dropped}
    _require_enforceable(schemas, _problem([f"start: {rule}"]), wanted.field, wanted.field)
    return rule


def _as_lark(wanted: OutputFormat) -> str:
    def spelled(escape: re.Match[str]) -> str:
        code = int(escape[1] or escape[2] or "0", 16)
        return escape[0] if escape[0] == "\\\\" else chr(code) if code > 127 else f"\\x{code:02x}"

    if len(wanted.value) > MAX_GRAMMAR_CHARS:
        raise RequestError(f"{wanted.field} must be at most {MAX_GRAMMAR_CHARS} characters", wanted.field)
    try:
        # The converter drops the leading zeros of Unicode escapes.
        lark = any_to_lark(re.sub(r"\\\\|\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})", spelled, wanted.value))
    except Exception as error:  # The converter raises many classes of error for a bad grammar.
        raise RequestError(f"{wanted.field} is not valid GBNF: {first_line(error)}", wanted.field) from None
    # Lark matches terminals greedily, and GBNF does not. That makes no difference if all is one terminal.
    as_one = re.sub(r"(?m)^start:", "start: WHOLE_ANSWER\nWHOLE_ANSWER:", lark, count=1)
    return lark if _problem([as_one]) else as_one


def _problem(rules: list[str]) -> str:
    return LLMatcher.validate_grammar("\n".join(rules)).strip().partition("\n")[0]


def _require_enforceable(schemas: SchemaRules, problem: str, subject: str, field: str) -> None:
    for each, matters in schemas.dropped.items():
        if matters:
            raise RequestError(f"{subject} cannot be enforced: {each.keyword!r} at {each.path}", field)
    if problem:
        raise RequestError(f"{subject} cannot be enforced: {problem}", field)
