"""This module writes Lark rules for values that fit a schema, in notations that llguidance does not know."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from warmstate.frontend.grammar.patterns import whole_match
from warmstate.frontend.grammar.schema import Choice, Schema
from warmstate.frontend.grammar.schema_rules import FIXED_VALUES, SchemaRules, too_large
from warmstate.frontend.literals import dump

BARE_KEY = r"""[^\s\x00-\x20:=,{}\[\]()<>'"]+"""  # Such a key needs no quotes. `re` and Lark both read this.
NUMBER = r"/-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?/"
MAX_TUPLE_ITEMS = 256  # Each item is a rule inside the one before, and takes room on llguidance's stack.


class Notation(ABC):
    comma: ClassVar[str]
    any_string: ClassVar[str]  # This is a Lark terminal.

    @abstractmethod
    def scalar_spellings(self, value: Any) -> list[str]:
        """Returns the ways to write a value that is no list or object. The template's way comes first."""

    @abstractmethod
    def key_spellings(self, key: str, is_parameter: bool) -> list[str]:
        """Returns the ways to write a key, each with the colon or equals sign that follows it."""

    @abstractmethod
    def any_key(self, is_parameter: bool) -> str:
        """Returns a terminal for any key. It must allow only spellings that `key_spellings` has."""

    @abstractmethod
    def limited_key(self, text: str) -> str:
        """Returns a terminal for the keys of an inner object that match the terminal `text`."""

    @abstractmethod
    def limited_string(self, text: str, as_json: str, has_pattern: bool) -> tuple[str, list[str]]:
        """Returns a terminal that quotes the terminal `text`, and any other rules that are accepted too."""

    def in_order(self, keys: list[str]) -> list[str]:
        return keys

    def members(self, value: dict[str, Any], is_parameter: bool = False) -> str:
        return self.comma.join(
            self.key_spellings(key, is_parameter)[0] + self.spellings(value[key])[0]
            for key in self.in_order(list(value))
        )

    def spellings(self, value: Any) -> list[str]:
        if isinstance(value, dict):
            return [f"{{{self.members(value)}}}"]
        if isinstance(value, list):
            return [f"[{self.comma.join(self.spellings(item)[0] for item in value)}]"]
        return self.scalar_spellings(value)

    @property
    def common_rules(self) -> tuple[str, ...]:
        """Returns the rules that define `any_value` and `any_arguments`."""
        comma = dump(self.comma)
        words = " | ".join(dump(each) for value in (True, False, None) for each in self.spellings(value))
        return (
            f"ANY_STRING: {self.any_string}",
            f"ANY_KEY: {self.any_key(is_parameter=False)}",
            f"ANY_PARAMETER: {self.any_key(is_parameter=True)}",
            f"any_value: ANY_STRING | {NUMBER} | {words} | any_object | any_array",
            f'any_object: "{{" (ANY_KEY any_value ({comma} ANY_KEY any_value)*)? "}}"',
            f'any_array: "[" (any_value ({comma} any_value)*)? "]"',
            f"any_arguments: (ANY_PARAMETER any_value ({comma} ANY_PARAMETER any_value)*)?",
        )


def is_bare(key: str) -> bool:
    return re.fullmatch(BARE_KEY, key) is not None


class ValueRules:
    """This writes the rules for one tool's values. They build on the notation's common rules."""

    def __init__(self, prefix: str, notation: Notation, schemas: SchemaRules) -> None:
        self.rules: list[str] = []
        self._prefix, self._notation, self._schemas = prefix, notation, schemas
        self._comma = dump(notation.comma)
        self._names: dict[frozenset[int], str] = {}
        self._pending: list[tuple[str, Schema, str]] = []

    def arguments(self, schema: Schema, path: str) -> str:
        """Returns an expression for the arguments without their brackets, and adds to `rules`."""
        shapes = self._schemas.objects(schema, path)
        lists = [self._members(shape, path, is_parameter=True) for shape in shapes]
        for name, part, where in self._pending:  # The list grows during the loop.
            options = [self._value(choice, where) for choice in self._schemas.choices(part, where)]
            self.rules.append(f"{name}: {' | '.join(options) or self._nothing(where)}")
        return f"({' | '.join(lists)})"

    def _reference(self, schema: Schema, path: str) -> str:
        if schema.key not in self._names:
            self._names[schema.key] = f"{self._prefix}_value{len(self._names)}"
            self._pending.append((self._names[schema.key], schema, path))
        return self._names[schema.key]

    def _rule(self, body: str, is_terminal: bool = False) -> str:
        name = f"{self._prefix}_{len(self.rules)}"
        name = name.upper() if is_terminal else name
        self.rules.append(f"{name}: {body}")
        return name

    def _nothing(self, path: str) -> str:
        """Returns a rule that llguidance refuses. One that matched nothing would end a reply midway."""
        return self._rule(self._schemas.json([], path))

    def _value(self, choice: Choice, path: str) -> str:
        if fixed := choice.values or FIXED_VALUES.get(choice.type):
            return " | ".join(dump(each) for value in fixed for each in self._notation.spellings(value))
        if choice.type is None:
            return "any_value"
        if choice.type == "object":
            return f'"{{" {self._members(choice, path, is_parameter=False)} "}}"'
        if choice.type == "array":
            return f'"[" {self._items(choice, path)} "]"'
        if choice.type != "string":
            return self._rule(self._schemas.json([choice], path))
        text = self._schemas.bare_string(choice, path)
        if text is None:
            return "ANY_STRING"
        has_pattern = bool(choice.stated("pattern") or choice.stated("format"))
        as_json = self._schemas.json([choice], path)
        terminal, others = self._notation.limited_string(text, as_json, has_pattern)
        return " | ".join([self._rule(terminal, is_terminal=True), *map(self._rule, others)])

    def _members(self, shape: Choice, path: str, is_parameter: bool) -> str:
        self._schemas.drop([word for word in ("minProperties", "maxProperties") if shape.stated(word)], path)
        if not is_parameter and (member := self._patterned_member(shape, path)):
            return f"({member} ({self._comma} {member})*)?"
        if shape.stated("patternProperties"):
            self._schemas.drop(["patternProperties"], path)
        members, named = [], []
        required = set(shape.required)
        for key in self._notation.in_order(list(shape.properties)):
            spellings = [dump(each) for each in self._notation.key_spellings(key, is_parameter)]
            named += spellings
            if shape.properties[key].choices or key in required:
                value = self._reference(shape.properties[key], f"{path}.{key}")
                members.append((f"({' | '.join(spellings)}) {value}", key in required))
        # A tool that names no parameter takes none.
        if shape.other_properties or (shape.is_bare_object and not is_parameter):
            key = "ANY_PARAMETER" if is_parameter else "ANY_KEY"
            if named:
                key = self._rule(f"{key} & ~({' | '.join(named)})", is_terminal=True)
            other = f"{key} {self._reference(shape.other_properties or shape.document.part([]), path)}"
            members.append((f"{other} ({self._comma} {other})*", False))
        if not members:
            return '""'
        some, is_needed = self._some_of(members)
        return some if is_needed else f"({some})?"

    def _patterned_member(self, shape: Choice, path: str) -> str | None:
        """Returns an expression for one member of a map whose keys all match one pattern, if this is one."""
        patterns = [pair for stated in shape.stated("patternProperties", dict) for pair in stated.items()]
        if len(patterns) != 1 or shape.properties or shape.other_properties:
            return None
        pattern = patterns[0][0]
        if not self._schemas.compiles(whole_match(pattern), path):
            return None
        key = self._rule(self._notation.limited_key(whole_match(pattern)), is_terminal=True)
        return f"{key} {self._reference(shape.patterned(pattern), path)}"

    def _some_of(self, members: list[tuple[str, bool]]) -> tuple[str, bool]:
        """Returns a shallow rule for one or more members in order, and whether any of them is required."""
        if len(members) == 1:
            return self._rule(members[0][0]), members[0][1]
        first, needs_first = self._some_of(members[: len(members) // 2])
        second, needs_second = self._some_of(members[len(members) // 2 :])
        options = [f"{first} {self._comma} {second}"]
        if not needs_second:
            options.append(first)
        if not needs_first:
            options.append(second)
        return self._rule(" | ".join(options)), needs_first or needs_second

    def _items(self, choice: Choice, path: str) -> str:
        if choice.tuple_length > MAX_TUPLE_ITEMS:
            raise too_large(path)
        counts = self._schemas.item_counts(choice, path)
        least = int(counts.get("minItems", 0))
        most = int(counts["maxItems"]) if "maxItems" in counts else None
        # The first has no comma before it, so it stands apart like the items of a tuple.
        leading = [choice.item(n) for n in range(max(1, choice.tuple_length))]
        rest = choice.item(len(leading))
        for position, item in enumerate([*leading, rest]):
            if not item.choices:
                most = position if most is None else min(most, position)
        if most is not None and most < least:
            return self._nothing(path)
        leading = leading[:most]
        tail = '""'
        if most is None or most > len(leading):
            spare = "" if most is None else most - len(leading)
            tail = f"({self._comma} {self._reference(rest, path)}){{{max(0, least - len(leading))},{spare}}}"
        for position in reversed(range(len(leading))):
            comma = self._comma if position else ""
            tail = self._rule(f"{comma} {self._reference(leading[position], path)} {tail}")
            tail = tail if position < least else f"{tail}?"
        return tail
