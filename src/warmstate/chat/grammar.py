"""Structured output with llguidance: JSON replies, and tool calls in the template's canonical form."""

import json
import threading
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from warmstate.chat.calls import alternatives, parameters_of, properties_of
from warmstate.chat.messages import Conversation, Json
from warmstate.chat.template import ChatTemplate
from warmstate.chat.tokenizer import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, Tokenizer
from warmstate.errors import RequestError

# As the templates' `tojson` spaces it. Free whitespace would also let a model stall for ever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
VALUE_END = json.dumps("\n</parameter>\n")


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: list[int]) -> None:
        self._tokenizer, self._vocab_size, self._stop_tokens = tokenizer, vocab_size, stop_tokens
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    @property
    def vocabulary(self) -> LLTokenizer:
        with self._lock:  # built on first use, since it takes a second for a large one
            if self._vocabulary is None:
                size, text = max(self._vocab_size, self._tokenizer.size), self._tokenizer.backend.to_str()
                self._vocabulary = LLTokenizer(text, n_vocab=size, eos_token=self._stop_tokens)
            return self._vocabulary

    def for_conversation(
        self, conversation: Conversation, template: ChatTemplate, in_reasoning: bool
    ) -> str | None:
        """In llguidance's Lark dialect. None if the reply is free."""
        forced, named = conversation.tool_choice == "required", conversation.forced_tool
        tools = [tool for tool in conversation.tools if named in (None, tool["function"]["name"])]
        if forced and not tools:
            problem = (
                f"names {named!r}, which is not in tools" if named else "is required, but there are no tools"
            )
            raise RequestError(f"tool_choice {problem}", "tool_choice")
        if not forced and conversation.json_schema is None:
            return None
        rules, answers = [], []
        if not forced and conversation.json_schema is not None:
            answers.append(_json(conversation.json_schema))
        if tools and conversation.tool_choice != "none":
            answers.append('call ("\\n" call)*' if conversation.parallel_calls and not named else "call")
            bodies = " | ".join(f"tool{number}" for number in range(len(tools)))
            rules.append(f'call: {self._tag(CALL_OPEN)} "\\n" ({bodies}) "\\n" {self._tag(CALL_CLOSE)}')
            for number, tool in enumerate(tools):
                xml = template.call_style == "xml"
                rules += (
                    _xml_call(f"tool{number}", tool, template.python_literals)
                    if xml
                    else [_json_call(f"tool{number}", tool)]
                )
        thought = ""
        if in_reasoning:
            closer = self._tag(THINK_CLOSE)
            rules.append(
                f"thought[lazy]: /(?s:.*)/ {closer}"
                if closer.startswith('"')
                else f"thought: /(?s:.*)/ {closer}"
            )
            thought = 'thought "\\n\\n" '
        grammar = "\n".join([f"start: {thought}answer", f"answer: {' | '.join(answers)}", *rules])
        if problem := LLMatcher.validate_grammar(grammar, self.vocabulary):
            field = "tools" if forced else "response_format"
            raise RequestError(
                f"the schema in {field} cannot be enforced: {problem.strip().splitlines()[0]}", field
            )
        return grammar

    def _tag(self, text: str) -> str:
        token = self._tokenizer.single_token(text)
        return (
            f"<[{token}]>"
            if token is not None and self.vocabulary.is_special_token(token)
            else json.dumps(text)
        )


class Constraint:
    """One reply's way through a grammar."""

    def __init__(self, grammars: Grammars, grammar: str) -> None:
        self._matcher = LLMatcher(grammars.vocabulary, grammar, log_level=0)

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def allowed_after(self, token: int | None) -> NDArray[np.int32]:
        if token is not None:
            self._matcher.consume_token(token)
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32)


def _json(schema: Json, root: Json | None = None) -> str:
    definitions = {name: root[name] for name in ("$defs", "definitions") if root and name in root}
    return f"%json {json.dumps({**definitions, **schema, 'x-guidance': JSON_STYLE})}"


def _json_call(rule: str, tool: Json) -> str:
    schema = {"type": "object", "additionalProperties": False, **parameters_of(tool)}
    head = f'{{"name": {json.dumps(tool["function"]["name"], ensure_ascii=False)}, "arguments": '
    return f'{rule}: {json.dumps(head)} {rule}_arguments "}}"\n{rule}_arguments: {_json(schema)}'


def _xml_call(rule: str, tool: Json, python_literals: bool) -> list[str]:
    root, rules, parameters = parameters_of(tool), [], []
    needed = root["required"] if isinstance(root.get("required"), list) else []
    for number, (name, schema) in enumerate(properties_of(root).items()):
        choices = []
        for index, choice in enumerate(alternatives(schema, root)):
            choices.append(f"{rule}_{number}_{index}")
            rules += _xml_value(choices[-1], choice, root, python_literals)
        opening = json.dumps(f"<parameter={name}>\n", ensure_ascii=False)
        parameters.append(f"({opening} ({' | '.join(choices)})){'' if name in needed else '?'}")
    head = json.dumps(f"<function={tool['function']['name']}>\n", ensure_ascii=False)
    return [f'{rule}: {head} {" ".join(parameters)} "</function>"', *rules]


def _xml_value(rule: str, schema: Json, root: Json, python_literals: bool) -> list[str]:
    """Strings stand bare, and other values as the template writes them."""
    kind = schema.get("type")
    fixed: list[Any] = (
        [schema["const"]]
        if "const" in schema
        else [True, False]
        if kind == "boolean"
        else [None] * (kind == "null")
    )
    if fixed:
        texts = [
            str(value)
            if isinstance(value, str) or (python_literals and kind in ("boolean", "null"))
            else json.dumps(value, ensure_ascii=False)
            for value in fixed
        ]
        return [
            f"{rule}: "
            + " | ".join(json.dumps(f"{text}\n</parameter>\n", ensure_ascii=False) for text in texts)
        ]
    if kind != "string":
        return [f"{rule}: {rule}_json {VALUE_END}", f"{rule}_json: {_json(schema, root)}"]
    text = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    if pattern := str(schema.get("pattern", "")).replace("\\/", "/").replace("/", "\\/"):
        before, after = "(?s:.*)" * (not pattern.startswith("^")), "(?s:.*)" * (not pattern.endswith("$"))
        text = f"({text} & /{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}/)"
    return [f"{rule}[lazy]: {text} {VALUE_END}"]
