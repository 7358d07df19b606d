"""Turns a schema into llguidance rules, and lists the keywords that they cannot enforce."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

from llguidance import LLMatcher

from warmstate.chat.messages import Json
from warmstate.chat.patterns import FORMATS, whole_match
from warmstate.chat.schema import Choice, Schema
from warmstate.errors import RequestError

JSON_STYLE = {
    # As the templates' `tojson` spaces it. Free whitespace would also let a model stall for ever.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
MAX_STEPS = 60_000  # for one tool or answer: about a second's work
STEPS_TO_COMPILE = 30
MAX_COMPARED = 256  # members of a oneOf, which are compared in pairs
NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
LIMITS = {
    "string": ("format", "minLength", "maxLength", "pattern"),
    "integer": NUMBER_LIMITS,
    "number": NUMBER_LIMITS,
    "array": ("minItems", "maxItems"),
}
FIXED_VALUES: dict[str | None, list[Any]] = {"boolean": [True, False], "null": [None]}
NEVER_ENFORCED = (
    *("not", "if", "contains", "unevaluatedItems", "dependencies", "dependentRequired", "dependentSchemas"),
    *("$dynamicRef", "$recursiveRef"),
)


@dataclass(frozen=True)
class DroppedKeyword:
    keyword: str
    path: str  # the tool or the request's field, then each property


class SchemaRules:
    """The rules for one tool's arguments, or for one answer."""

    def __init__(self, removes_repeats: bool = False) -> None:
        self.dropped: dict[DroppedKeyword, bool] = {}  # with whether an invalid value could now get through
        self._removes_repeats = removes_repeats
        self._steps = 0
        self._verdicts: dict[str, bool] = {}
        self._numbers: dict[frozenset[int], int] = {}
        self._pending: list[tuple[Schema, str]] = []

    def json(self, choices: list[Choice], path: str, around: Callable[[Json], Json] = dict) -> str:
        """A `%json` rule. Each subschema becomes a definition, so cycles need no special care."""
        self._numbers, self._pending = {}, []
        written, definitions = around(self._union(choices, path)), {}
        for number, (schema, where) in enumerate(self._pending):  # it grows as definitions refer to others
            definitions[str(number)] = self._union(self.choices(schema, where), where)
        return f"%json {json.dumps({**written, '$defs': definitions, 'x-guidance': JSON_STYLE})}"

    def bare_string(self, choice: Choice, path: str) -> str | None:
        """A terminal for the string without quotes or escapes. None if any text will do."""
        terminals = []
        for limit in self._limits(choice, path):
            if "pattern" in limit:
                terminals.append(whole_match(limit["pattern"]))
            else:
                terminals.append(f"/(?s:.{{{limit.get('minLength', 0)},{limit.get('maxLength', '')}}})/")
        return f"({' & '.join(terminals)})" if terminals else None

    def item_counts(self, choice: Choice, path: str) -> Json:
        """An array's `minItems` and `maxItems`, where it has them."""
        counts: Json = {}
        limits = self._limits(choice, path)
        for keyword, tightest in (("minItems", max), ("maxItems", min)):
            if stated := [limit[keyword] for limit in limits if keyword in limit]:
                counts[keyword] = tightest(stated)
        can_shrink = self._removes_repeats and counts.get("minItems", 0) <= 1 and not choice.tuple_length
        if True in choice.stated("uniqueItems") and not can_shrink:
            self.drop(["uniqueItems"], path)
        return counts

    def choices(self, schema: Schema, path: str) -> list[Choice]:
        self._spend(len(schema.choices) + schema.steps, path)
        if schema.document.is_spent:
            raise too_large(path)
        for choice in schema.choices:
            self.drop([word for word in NEVER_ENFORCED if choice.stated(word)], path)
            for names in choice.stated("propertyNames"):
                self.drop(["propertyNames"], path, matters=names not in (True, {}, {"type": "string"}))
        self.drop(schema.unread, path)
        for members in schema.exclusive:
            typed = [[choice for nodes in member for choice in schema.by_type(nodes)] for member in members]
            pairs = (pair for first, second in combinations(typed, 2) for pair in product(first, second))
            if sum(map(len, typed)) > MAX_COMPARED or not all(_disjoint(*pair) for pair in pairs):
                self.drop(["oneOf"], path)  # it is read as anyOf
        narrowed = [self._narrow(choice, path) for choice in schema.choices]
        return [choice for choice in narrowed if choice.values != []]

    def drop(self, keywords: Iterable[str], path: str, matters: bool = True) -> None:
        self.dropped |= {DroppedKeyword(keyword, path): matters for keyword in keywords}

    def _spend(self, steps: int, path: str) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise too_large(path)

    def _takes(self, schema: Json, path: str) -> bool:
        return self.compiles(f"%json {json.dumps(schema)}", path)

    def compiles(self, rule: str, path: str) -> bool:
        self._spend(1 if rule in self._verdicts else STEPS_TO_COMPILE, path)
        if rule not in self._verdicts:
            self._verdicts[rule] = not LLMatcher.validate_grammar(f"start: {rule}")
        return self._verdicts[rule]

    def _narrow(self, choice: Choice, path: str) -> Choice:
        """Leaves out the listed values that break another keyword."""
        if choice.values is None or not (limits := self._limits(choice, path)):
            return choice
        values = [
            value for value in choice.values if self._takes({"allOf": [{"const": value}, *limits]}, path)
        ]
        return replace(choice, values=values)

    def _union(self, choices: list[Choice], path: str) -> Json:
        return {"anyOf": [self._choice(choice, path) for choice in choices]}

    def _reference(self, schema: Schema, path: str) -> Json | bool:
        if not schema.choices:
            return False
        if schema.key not in self._numbers:
            self._numbers[schema.key] = len(self._pending)
            self._pending.append((schema, path))
        return {"$ref": f"#/$defs/{self._numbers[schema.key]}"}

    def _choice(self, choice: Choice, path: str) -> Json:
        if choice.values is not None:
            return {"enum": choice.values}
        if choice.type is None:
            return {}
        if choice.type == "object":
            return self._object(choice, path)
        if choice.type == "array":
            return self._array(choice, path)
        return {"type": choice.type, "allOf": [{}, *self._limits(choice, path)]}

    def _object(self, choice: Choice, path: str) -> Json:
        members = {name: self._reference(each, f"{path}.{name}") for name, each in choice.properties.items()}
        written: Json = {"type": "object", "properties": members, "required": choice.required}
        other, patterns = choice.other_properties, choice.stated("patternProperties", dict)
        written["additionalProperties"] = self._reference(other, path) if other else choice.is_bare_object
        if patterns:
            shapes = dict.fromkeys(patterns[0], True)
            if (
                members
                or len(patterns) > 1
                or not self._takes({"type": "object", "patternProperties": shapes}, path)
            ):
                self.drop(["patternProperties"], path)
            else:
                schemas = {key: choice.document.part([node]) for key, node in patterns[0].items()}
                written["patternProperties"] = {k: self._reference(v, path) for k, v in schemas.items()}
                written["additionalProperties"] = written["additionalProperties"] if other else False
        for keyword, tightest in (("minProperties", max), ("maxProperties", min)):
            if counts := choice.stated(keyword, int):
                outline = written | {"properties": dict.fromkeys(members, True), "patternProperties": {}}
                outline["additionalProperties"] = bool(written["additionalProperties"] or patterns)
                if self._takes(outline | {keyword: tightest(counts)}, path):
                    written[keyword] = tightest(counts)
                else:
                    self.drop([keyword], path)
        return written

    def _array(self, choice: Choice, path: str) -> Json:
        *leading, rest = (self._reference(choice.item(n), path) for n in range(choice.tuple_length + 1))
        return {"type": "array", "prefixItems": leading, "items": rest, **self.item_counts(choice, path)}

    def _limits(self, choice: Choice, path: str) -> list[Json]:
        """Those that llguidance takes together, one keyword each. It is asked, since only it knows."""
        kept: list[Json] = []
        for keyword in LIMITS.get(choice.type or "", ()):
            for node in choice.nodes:
                if node.get(keyword) is None or node[keyword] is False:
                    continue
                if keyword == "format" and str(node[keyword]) not in FORMATS:
                    self.drop([keyword], path, matters=False)  # such as "path": a remark, not a rule
                    continue
                limit = _limit(keyword, node)
                works = self._takes({"type": choice.type, "allOf": [*kept, limit]}, path)
                if works and ("pattern" not in limit or self.compiles(whole_match(limit["pattern"]), path)):
                    kept.append(limit)
                else:
                    self.drop([keyword], path)
        return kept


def too_large(path: str) -> RequestError:
    return RequestError(f"the schema of {path.partition('.')[0]} is too large to enforce")


def _limit(keyword: str, node: Json) -> Json:
    value = node[keyword]
    if keyword == "format":
        return {"pattern": f"^(?:{FORMATS[value]})$"}
    if keyword.startswith("exclusive") and value is True:  # draft 4's way
        return {keyword: node.get(keyword.removeprefix("exclusive").lower())}
    return {keyword: int(value) if isinstance(value, float) and keyword.endswith("Length") else value}


def _disjoint(first: Choice, second: Choice, deep: bool = True) -> bool:
    """Whether no value that we would write for one of them satisfies the other."""
    kinds: set[Any] = {first.type, second.type}
    if first.values is not None and second.values is not None:
        return not any(value in second.values for value in first.values)
    if len(kinds) == 2:
        return None not in kinds and kinds != {"integer", "number"}
    if kinds != {"object"} or not deep:
        return False
    for name in set(first.required) & set(second.required):
        pairs = product(first.member(name).choices, second.member(name).choices)
        if all(_disjoint(*pair, deep=False) for pair in pairs):
            return True
    return all(
        not one.other_properties and not set(other.required) <= set(one.properties)
        for one, other in ((first, second), (second, first))
    )
