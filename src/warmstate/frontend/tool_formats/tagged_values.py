"""Qwen's XML, GLM and ATEM put each argument between tags, strings bare and other values as JSON."""

from dataclasses import dataclass
from typing import Any

from warmstate.frontend.grammar.patterns import ANY_TEXT, text_without
from warmstate.frontend.grammar.schema import Choice, Schema
from warmstate.frontend.grammar.schema_rules import FIXED_VALUES, SchemaRules
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tool_formats.base import Tool

MAX_UNORDERED = 64  # llguidance keeps track of the parameters that were written in one 64-bit word.


@dataclass(frozen=True)
class TaggedValues:
    """An argument is `key_start`, the key, `key_end`, the value, `value_close` and `line_end`."""

    key_start: str
    key_end: str
    value_close: str
    line_end: str
    any_string: str  # This is a Lark expression for a string with no limits, which is matched lazily.
    python_literals: bool = False  # The template writes True and None.
    any_key: str = r"/[^<>\n]{1,256}/"  # This Lark terminal must not match the start of `key_end`.

    def write(self, arguments: Json) -> str:
        return "".join(
            f"{self.key_start}{key}{self.key_end}{self._text(value)}{self.value_close}{self.line_end}"
            for key, value in arguments.items()
        )

    def rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> tuple[str, list[str]]:
        """Returns a Lark expression for arguments that fit the tool's schema, and the rules that it needs."""
        shapes = schemas.objects(tool.schema, tool.name)
        rules: list[str] = []
        lists = [
            self._parameters(f"{rule}_{n}", each, tool.name, schemas, rules) for n, each in enumerate(shapes)
        ]
        return f"({' | '.join(lists)})", rules

    def loose_rules(self, rule: str, tool: Tool, header: str, empty: str, ends: tuple[str, ...]) -> list[str]:
        """Returns rules for a call that begins with `header`, and has any arguments before one of `ends`.

        `empty` is a Lark expression for the rest of a call that has none.
        """
        if tool.takes_nothing:
            return [f"{rule}: {dump(header)} {empty}"]
        # Only the reader can say where a value ends, so this only keeps the reply from ending inside one.
        # The last token may reach past the closing tag, so any text can follow.
        first_key = f"{dump(self.key_start)} {self.any_key} {dump(self.key_end)}"
        return [
            f"{rule}: {dump(header)} ({empty} | {first_key} {rule}_rest /{ANY_TEXT}/)",
            f"{rule}_rest[lazy]: /{ANY_TEXT}/ ({' | '.join(map(dump, ends))})",
        ]

    def _parameters(self, rule: str, shape: Choice, path: str, schemas: SchemaRules, rules: list[str]) -> str:
        """Returns an expression for the parameters, each at most once and in any order. Adds to `rules`."""
        counting = ("patternProperties", "minProperties", "maxProperties")
        schemas.drop([keyword for keyword in counting if shape.stated(keyword)], path)
        possible = [key for key, schema in shape.properties.items() if schema.choices]
        parameters = []
        for number, key in enumerate(dict.fromkeys([*shape.required, *possible])):
            value = self._value(f"{rule}_{number}", shape.properties[key], f"{path}.{key}", schemas, rules)
            opening = dump(self.key_start + key + self.key_end)
            parameters.append(f"{opening} {value}")
        others = '""'
        if shape.other_properties:
            named = "".join(f" & ~{dump(key)}" for key in shape.properties)
            rules.append(
                f"{rule.upper()}_KEY: {dump(self.key_start)} ({self.any_key}{named}) {dump(self.key_end)}"
            )
            value = self._value(f"{rule}_other", shape.other_properties, path, schemas, rules)
            others = f"({rule.upper()}_KEY {value})*"
        needed = len(shape.required)
        if len(parameters) > MAX_UNORDERED:
            return " ".join([*parameters[:needed], *(f"({each})?" for each in parameters[needed:]), others])
        # The rule's parameter has a bit for each one that has been written.
        rules += [f"{rule}_others: {others}", *(f"{rule}_p{n}: {each}" for n, each in enumerate(parameters))]
        options = [f"{rule}_p{n} {rule}::set_bit({n}) %if bit_clear({n})" for n in range(len(parameters))]
        last = f"{rule}_others %if is_ones([0:{needed}])" if needed else f"{rule}_others %if true"
        if not options:
            return f"{rule}_others"
        rules.append(f"{rule}::_: " + "\n  | ".join([last, *options]))
        return f"{rule}::0x0"

    def _value(self, rule: str, schema: Schema, path: str, schemas: SchemaRules, rules: list[str]) -> str:
        """Returns an expression for a value: a bare string, or another type as the template writes it."""
        terminals, in_json = [], []
        for choice in schemas.choices(schema, path):
            fixed = choice.values or FIXED_VALUES.get(choice.type)
            if fixed:
                terminals += [dump(self._text(value)) for value in fixed]
            elif choice.type in ("string", None):
                limited = schemas.bare_string(choice, path)
                terminals.append(
                    f"({limited} & {text_without(self.value_close)})" if limited else self.any_string
                )
            else:
                in_json.append(choice)
        options, value_end = [], dump(self.value_close + self.line_end)
        if terminals:
            options.append(f"{rule}_text")
            rules.append(f"{rule}_text[lazy]: ({' | '.join(terminals)}) {value_end}")
        if in_json or not terminals:
            options.append(f"{rule}_json {value_end}")
            rules.append(f"{rule}_json: {schemas.json(in_json, path)}")
        return f"({' | '.join(options)})"

    def _text(self, value: Any) -> str:
        is_literal = self.python_literals and (value is None or isinstance(value, bool))
        return str(value) if isinstance(value, str) or is_literal else dump(value)
