"""This module turns a schema into llguidance rules, and lists the keywords that they cannot enforce."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from llguidance import LLMatcher

from warmstate.errors import RequestError
from warmstate.frontend.grammar.patterns import FORMATS, whole_match
from warmstate.frontend.grammar.schema import Choice, Nodes, Schema, hashable
from warmstate.frontend.messages import Json

# A call is spaced as the templates' `tojson` spaces it, so that it hits the cache when it is sent back.
FIXED_SPACING = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
NO_SPACING = FIXED_SPACING | {"item_separator": ",", "key_separator": ":"}
# An answer may be indented, as models write it. Without a bound, one could write whitespace for ever.
FREE_SPACING = {
    "whitespace_pattern": r" |\n{1,2}(?: {0,32}|\t{0,8})",
    "json_allow_general_unicode_escapes": True,
}
MAX_STEPS = 60_000  # One tool or answer may take this many, which is about a second's work.
STEPS_TO_COMPILE = 30
MAX_COMPARED = 256  # The members of a oneOf are compared in pairs, so their number is limited.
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
    path: str  # The path names the tool or the request's field, and then each property.


class SchemaRules:
    """This writes the rules for one tool's arguments, or for one answer."""

    def __init__(self, removes_repeats: bool = False, spacing: Json = FIXED_SPACING) -> None:
        self.dropped: dict[DroppedKeyword, bool] = {}  # True means that an invalid value could now pass.
        self._removes_repeats = removes_repeats
        self._spacing = spacing
        self._steps = 0
        self._verdicts: dict[str, bool] = {}
        self._numbers: dict[frozenset[int], int] = {}
        self._pending: list[tuple[Schema, str]] = []

    def json(
        self, choices: list[Choice], path: str, around: Callable[[Json], Json] = dict, canonical: bool = False
    ) -> str:
        """Returns a `%json` rule. Each subschema becomes a definition, so cycles need no special care.

        `canonical` asks for sorted keys and no spaces.
        """
        self._numbers, self._pending = {}, []
        written, definitions = around(self._union(choices, path)), {}
        for number, (schema, where) in enumerate(self._pending):  # The list grows during the loop.
            definitions[str(number)] = self._union(self.choices(schema, where), where)
        whole = {**written, "$defs": definitions, "x-guidance": NO_SPACING if canonical else self._spacing}
        return f"%json {json.dumps(whole, sort_keys=canonical)}"

    def bare_string(self, choice: Choice, path: str) -> str | None:
        """Returns a terminal for the string without quotes or escapes, or None if any text will do."""
        terminals = []
        for limit in self._limits(choice, path):
            if "pattern" in limit:
                terminals.append(whole_match(limit["pattern"]))
            else:
                terminals.append(f"/(?s:.{{{limit.get('minLength', 0)},{limit.get('maxLength', '')}}})/")
        return f"({' & '.join(terminals)})" if terminals else None

    def item_counts(self, choice: Choice, path: str) -> Json:
        """Returns an array's `minItems` and `maxItems`, where it has them."""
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
        if len({True in each.stated("uniqueItems") for each in schema.choices if each.type == "array"}) > 1:
            self.drop(["uniqueItems"], path)  # The choices disagree on whether repeats must go.
        narrowed = [self._narrow(choice, path) for choice in schema.choices]
        choices = [choice for choice in narrowed if choice.values != []]
        for node, members in schema.exclusive:
            inside = [choice for choice in choices if any(each is node for each in choice.nodes)]
            if max(len(inside), sum(map(len, members))) > MAX_COMPARED or _overlap(schema, inside, members):
                self.drop(["oneOf"], path)  # The keyword is enforced as if it were anyOf.
        return choices

    def objects(self, schema: Schema, path: str) -> list[Choice]:
        return [choice for choice in self.choices(schema, path) if choice.type in ("object", None)]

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
        if choice.values is None:
            return choice
        limits = self._limits(choice, path)
        values = [each for each in choice.values if self._meets(each, choice, limits, path)]
        return replace(choice, values=values)

    def _meets(self, value: Any, choice: Choice, limits: list[Json], path: str) -> bool:
        """Checks a value of the choice's type against all but its list of values."""
        if isinstance(value, dict):
            self.drop(["patternProperties"] if choice.stated("patternProperties") else [], path)
            least, most = choice.stated("minProperties", int), choice.stated("maxProperties", int)
            return (
                max(least, default=0) <= len(value) <= min(most, default=len(value))
                and set(choice.required) <= set(value)
                and all(self._fits(each, choice.named(key), f"{path}.{key}") for key, each in value.items())
            )
        if isinstance(value, list):
            if True in choice.stated("uniqueItems") and len(set(map(hashable, value))) < len(value):
                return False
            if not all(self._fits(item, choice.item(n), path) for n, item in enumerate(value)):
                return False
        return not limits or self._takes({"allOf": [{"const": value}, *limits]}, path)

    def _fits(self, value: Any, schema: Schema, path: str) -> bool:
        return bool(self.choices(schema.document.part([*schema.nodes, {"const": value}]), path))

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
            is_map = not members and len(patterns) == 1
            if not (is_map and self._takes({"type": "object", "patternProperties": shapes}, path)):
                self.drop(["patternProperties"], path)
            else:
                written["patternProperties"] = {k: self._reference(choice.patterned(k), path) for k in shapes}
                written["additionalProperties"] = written["additionalProperties"] if other else False
        for keyword, tightest in (("minProperties", max), ("maxProperties", min)):
            if counts := choice.stated(keyword, int):
                outline = written | {"properties": dict.fromkeys(members, True), "patternProperties": {}}
                outline["additionalProperties"] = bool(written["additionalProperties"] or patterns)
                # Keys of the model's own choice may repeat, and then count only once.
                may_repeat = keyword == "minProperties" and max(counts) > len(choice.required) + 1
                if not may_repeat and self._takes(outline | {keyword: tightest(counts)}, path):
                    written[keyword] = tightest(counts)
                else:
                    self.drop([keyword], path)
        return written

    def _array(self, choice: Choice, path: str) -> Json:
        *leading, rest = (self._reference(choice.item(n), path) for n in range(choice.tuple_length + 1))
        return {"type": "array", "prefixItems": leading, "items": rest, **self.item_counts(choice, path)}

    def _limits(self, choice: Choice, path: str) -> list[Json]:
        """Returns the limits that llguidance accepts together, one keyword each. It is asked about each."""
        kept: list[Json] = []
        for keyword in LIMITS.get(choice.type or "", ()):
            for node in choice.nodes:
                if node.get(keyword) is None or node[keyword] is False:
                    continue
                if keyword == "format" and str(node[keyword]) not in FORMATS:
                    self.drop([keyword], path, matters=False)  # A format such as "path" is only a remark.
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
    if keyword.startswith("exclusive") and value is True:  # Draft 4 of JSON Schema writes the bound this way.
        return {keyword: node.get(keyword.removeprefix("exclusive").lower())}
    return {keyword: int(value) if isinstance(value, float) and keyword.endswith("Length") else value}


def _overlap(schema: Schema, choices: list[Choice], members: list[list[Nodes]]) -> bool:
    """Says whether a value that we would write for one of the choices may meet two members of a oneOf."""

    @cache
    def members_of_type(kind: str | None) -> list[list[Choice]]:
        typed = ({"type": kind},) if kind else ()
        return [[each for nodes in member for each in schema.by_type(nodes + typed)] for member in members]

    return any(
        sum(any(_may_meet(choice, each) for each in member) for member in members_of_type(choice.type)) > 1
        for choice in choices
    )


def _may_meet(written: Choice, other: Choice, deep: bool = True) -> bool:
    """Says whether a value that we would write for one choice may meet another of the same type."""
    if written.values is not None:
        return other.values is None or any(value in other.values for value in written.values)
    if written.type != "object" or not deep:
        return True
    has_any_keys = written.is_bare_object or written.other_properties or written.stated("patternProperties")
    if not has_any_keys and not set(other.required) <= set(written.properties):
        return False
    return all(
        any(
            _may_meet(ours, theirs, deep=False)
            for ours in written.properties[name].choices
            for theirs in other.properties[name].choices
            if _may_have_type(ours.type, theirs)
        )
        for name in written.required
        if name in other.properties
    )


def _may_have_type(kind: str | None, other: Choice) -> bool:
    """Says whether a value of this type may meet a choice. A merely implied type rules out no other."""
    if None in (kind, other.type) or (other.values is None and not other.stated("type")):
        return True
    return kind == other.type or {kind, other.type} == {"integer", "number"}
