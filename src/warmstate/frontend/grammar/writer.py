"""Writes a request's grammars, in llguidance's Lark dialect: for its answer, and for each call."""

import re
from dataclasses import dataclass, replace

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from warmstate.errors import RequestError, first_line
from warmstate.frontend.grammar.limits import parser_limits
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


@dataclass(frozen=True)
class Grammars:
    reply: str | None = None  # for all of it
    call: str | None = None  # for what follows a call's opener
    dropped: tuple[DroppedKeyword, ...] = ()


@dataclass(frozen=True)
class GrammarSource:
    """The part of a request that its grammars depend on."""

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

    @property
    def field(self) -> str:
        return self.format.field if self.format else "tools"

    @property
    def tools(self) -> list[Json]:
        return self.chat.callable_tools() if self.chat else []

    @property
    def is_plain(self) -> bool:
        """Its rules are our own, with little but the tools' names in them, so they are sure to be cheap."""
        if self.format or (self.chat and (self.chat.strict_tools or self.chat.tool_choice == "required")):
            return False
        schemas = [tool["function"].get("parameters") or {} for tool in self.tools]
        is_combined = any(keyword in schema for schema in schemas for keyword in COMBINING_KEYWORDS)
        return len(schemas) <= MAX_PLAIN_TOOLS and not is_combined

    def write(self) -> Grammars:
        if self.chat is None or self.tool_format is None:
            return for_text(self.format)
        return for_chat(self.chat, self.format, self.tool_format, self.in_reasoning, self.opening)

    def try_out(self, grammars: Grammars) -> None:
        """Compiles the grammars and takes a first step, which costs more than a check and can still fail."""
        # The reader does not rely on a grammar, so only a strict tool cannot do without one.
        has_strict_tools = bool(self.chat and self.chat.strict_tools)
        for rules in filter(None, (grammars.reply, grammars.call)):
            matcher = LLMatcher(LLTokenizer("byte"), rules, log_level=0, limits=parser_limits())
            matcher.compute_bitmask()
            if matcher.is_error() and (has_strict_tools or rules is grammars.reply):
                problem = matcher.get_error().partition("\n")[0]
                raise RequestError(f"{self.field} cannot be enforced: {problem}", self.field)


def for_text(output_format: OutputFormat | None) -> Grammars:
    if output_format is None:
        return Grammars()
    dropped: list[DroppedKeyword] = []
    return Grammars(f"start: {_formatted(output_format, dropped)}", None, tuple(dropped))


def for_chat(
    chat: Conversation,
    output_format: OutputFormat | None,
    tool_format: ToolFormat,
    in_reasoning: bool,
    opening: Opening = Opening.ANSWER,
) -> Grammars:
    tools = read_tools(chat.callable_tools(), frozenset(chat.strict_tools)).values()
    forced, rules, answers = chat.tool_choice == "required", [], []
    dropped: list[DroppedKeyword] = []
    if forced and not tools:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    is_free = not forced and output_format is None
    for number, tool in enumerate(tools):
        if is_free and not tool.strict:
            rules += tool_format.loose_rules(f"tool{number}", tool)
        else:
            rules += _exact(f"tool{number}", tool, tool_format, dropped)
    in_text = opening is Opening.TEXT and not in_reasoning
    call = None
    if tools:
        any_tool = f"({' | '.join(f'tool{n}' for n in range(len(tools)))})"
        rules += [*tool_format.call_rules(any_tool, chat.parallel_calls), *tool_format.common_rules]
        call = "\n".join(["start: call", *rules])
        answers.append(
            f"{dump(tool_format.text_end if in_text else '')} {tool_format.calls_rule(chat.parallel_calls)}"
        )
    if is_free:
        return Grammars(None, call, tuple(dropped))
    if output_format and not forced:
        rules.append(f"formatted: {_formatted(output_format, dropped)}")
        answers.append("formatted" if in_text else f"{tool_format.text_start_rule} formatted")
    thoughts = tool_format.thoughts
    thought = ""
    if in_reasoning or (thoughts.opened_by_model and opening is Opening.ANYTHING):
        rules.append(f"thought[lazy]: {thoughts.rule}")
        thought = f"thought {dump(thoughts.after)}"
        if not in_reasoning:
            thought = f"({dump(thoughts.opener + thoughts.label)} {thought})?"
    return Grammars("\n".join([f"start: {thought} ({' | '.join(answers)})", *rules]), call, tuple(dropped))


def _exact(rule: str, tool: Tool, tool_format: ToolFormat, dropped: list[DroppedKeyword]) -> list[str]:
    schemas, body = SchemaRules(removes_repeats=tool.strict), f"{rule}_body"
    rules = tool_format.exact_rules(body, tool, schemas)
    problem = "its parameters are not an object"
    if tool.shapes:
        problem = _problem([f"start: {body}", *rules, *tool_format.common_rules])
    if tool.strict:
        _insist(schemas, problem, f"the strict tool {tool.name!r}", "tools")
    if problem:
        schemas.dropped = {DroppedKeyword("parameters", tool.name): True}
        anything = Tool(tool.name, read_schema({"additionalProperties": True}))
        rules = tool_format.exact_rules(body, anything, SchemaRules())
    dropped += schemas.dropped
    return [f"{rule}: {body} {tool_format.closing_rule}", *rules]


def _formatted(wanted: OutputFormat, dropped: list[DroppedKeyword]) -> str:
    """The right side of a rule."""
    schemas = SchemaRules(spacing=FIXED_SPACING if wanted.on_one_line else FREE_SPACING)
    if wanted.kind == "json":
        rule = schemas.json(schemas.choices(read_schema(wanted.value), wanted.field), wanted.field)
    elif wanted.kind == "choice":
        rule = " | ".join(map(dump, wanted.value))
    elif wanted.kind == "regex":
        rule = f"/(?:{regex_to_lark(wanted.value, use_ascii='d')})/"  # or \d allows every script's digits
    else:
        rule = f"%lark {{\n{_as_lark(wanted)}\n}}"
    dropped += schemas.dropped
    if not wanted.strict:  # a type that does not exist is a mistake, though
        schemas.dropped = {each: each.keyword == "type" for each in schemas.dropped}
    _insist(schemas, _problem([f"start: {rule}"]), wanted.field, wanted.field)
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
    except Exception as error:  # it has no one class for a bad grammar
        raise RequestError(f"{wanted.field} is not valid GBNF: {first_line(error)}", wanted.field) from None
    # Terminals are matched greedily, which GBNF's rules are not. As one terminal, nothing depends on that.
    as_one = re.sub(r"(?m)^start:", "start: WHOLE_ANSWER\nWHOLE_ANSWER:", lark, count=1)
    return lark if _problem([as_one]) else as_one


def _problem(rules: list[str]) -> str:
    return LLMatcher.validate_grammar("\n".join(rules)).strip().partition("\n")[0]


def _insist(schemas: SchemaRules, problem: str, subject: str, field: str) -> None:
    for each, matters in schemas.dropped.items():
        if matters:
            raise RequestError(f"{subject} cannot be enforced: {each.keyword!r} at {each.path}", field)
    if problem:
        raise RequestError(f"{subject} cannot be enforced: {problem}", field)
