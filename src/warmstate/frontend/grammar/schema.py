"""This module flattens a JSON Schema into a list of choices, for typing arguments and writing grammars."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from warmstate.frontend.cancellation import check_cancelled
from warmstate.frontend.messages import Json

MAX_STEPS = 5000  # Flattening one subschema is limited, because unions inside allOf multiply.
MAX_DOCUMENT_STEPS = 200_000  # All the parts of one schema may take this many, which is under a second.
MAX_DEPTH = 64
TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Hand-written schemas use Python's names too.
SPELLINGS = {kind.__name__: name for kind, name in TYPE_NAMES.items()} | {n: n for n in TYPE_NAMES.values()}
IMPLIED_TYPES = {
    **dict.fromkeys(("properties", "required", "additionalProperties", "patternProperties"), "object"),
    **dict.fromkeys(("minProperties", "maxProperties", "unevaluatedProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems", "uniqueItems"), "array"),
    **dict.fromkeys(("pattern", "minLength", "maxLength"), "string"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
}
INDEX = re.compile("0|[1-9][0-9]{0,8}")

Nodes = tuple[Json, ...]


class Document:
    """A document is a whole schema. Its parts are read once each, within one budget, even during a reply."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._steps = 0
        self._parts: dict[tuple[int, ...], Schema] = {}

    @property
    def is_spent(self) -> bool:
        return self._steps > MAX_DOCUMENT_STEPS

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self.is_spent:
            raise OverflowError

    def part(self, nodes: list[Any]) -> "Schema":
        key = tuple(dict.fromkeys(map(id, nodes)))
        if key not in self._parts:
            self._parts[key] = Schema(self, nodes)
        return self._parts[key]


def read_schema(root: Json) -> "Schema":
    return Document(root).part([root])


class Schema:
    """A schema allows what satisfies all its `nodes`, which are parts of `document`. It skips bad nodes."""

    def __init__(self, document: Document, nodes: list[Any]) -> None:
        self.document = document
        self.nodes = list({id(node): node for node in nodes}.values())
        self.unread: list[str] = []  # `choices` had to leave these keywords out.
        self.exclusive: list[tuple[Json, list[list[Nodes]]]] = []  # Each oneOf has its flattened members.
        self.steps = 0  # `choices` took this many steps.

    @property
    def key(self) -> frozenset[int]:
        """Returns an identity that is the same each time that a cycle comes back to this schema."""
        return frozenset(map(id, self.nodes))

    @cached_property
    def choices(self) -> list["Choice"]:
        """Returns the ways to satisfy the schema. The list is empty if there is none."""
        check_cancelled()
        try:
            flat = self._all_of([self._flatten(node, ()) for node in self.nodes])
            for nodes in flat:
                self.document.spend(_cost(nodes))
        except OverflowError:
            self.unread, self.exclusive, flat = ["anyOf"], [], [()]
        return [choice for nodes in flat for choice in self.by_type(nodes)]

    def by_type(self, nodes: Nodes) -> list["Choice"]:
        stated = [types for node in nodes if (types := self._types(node))]
        enums = [[node["const"]] for node in nodes if "const" in node]
        enums += [node["enum"] for node in nodes if isinstance(node.get("enum"), list)]
        if enums:
            others = [set(map(hashable, values)) for values in enums[1:]]
            kinds = {kind for kind in TYPE_NAMES.values() if all(has_type(types, kind) for types in stated)}
            groups: dict[str, list[Any]] = {}
            for value in enums[0]:
                if type_of(value) in kinds and all(hashable(value) in other for other in others):
                    groups.setdefault(type_of(value), []).append(value)
            return [Choice(self.document, nodes, kind, values) for kind, values in groups.items()]
        if not stated:
            implied = (IMPLIED_TYPES[word] for node in nodes for word in node if word in IMPLIED_TYPES)
            return [Choice(self.document, nodes, next(implied, None))]
        named = dict.fromkeys(kind for types in stated for kind in types)
        common = [kind for kind in named if all(has_type(each, kind) for each in stated)]
        return [Choice(self.document, nodes, kind) for kind in common]

    def _types(self, node: Json) -> list[str]:
        given = node.get("type", [])
        names = [_type_name(name) for name in (given if isinstance(given, list) else [given])]
        if not all(name in SPELLINGS for name in names):
            self.unread.append("type")
            return []
        types = list(dict.fromkeys(SPELLINGS[name] for name in names))
        return [*types, "null"] if types and node.get("nullable") is True else types

    def _flatten(self, node: Any, path: tuple[int, ...]) -> list[Nodes]:
        self.document.spend(1)
        if node is False:
            return []
        if not isinstance(node, dict) or id(node) in path:  # A cycle adds nothing the second time round.
            return [()]
        if len(path) > MAX_DEPTH:
            raise OverflowError
        path = (*path, id(node))
        parts: list[list[Nodes]] = [[(node,)]]
        if "$ref" in node:
            parts.append(self._flatten(self._follow(node["$ref"]), path))
        parts += [self._flatten(member, path) for member in _listed(node.get("allOf"))]
        for keyword in ("anyOf", "oneOf"):
            if members := [self._flatten(member, path) for member in _listed(node.get(keyword))]:
                parts.append([nodes for member in members for nodes in member])
                if keyword == "oneOf":
                    self.exclusive.append((node, members))
        return self._all_of(parts)

    def _all_of(self, parts: list[list[Nodes]]) -> list[Nodes]:
        combined: list[Nodes] = [()]
        for part in parts:
            self.steps += len(combined) * len(part)
            if self.steps > MAX_STEPS:
                raise OverflowError
            self.document.spend(len(combined) * len(part))
            combined = [first + second for first in combined for second in part]
        return combined

    def _follow(self, reference: Any) -> Any:
        """Resolves a reference inside the document. Nothing is ever fetched."""
        path = reference if isinstance(reference, str) else ""
        self.document.spend(len(path) // 16)
        start, *steps = unquote(path).split("/")
        target: Any = self.document.root if start == "#" else None
        for step in steps:
            target = _child(target, step.replace("~1", "/").replace("~0", "~"))
        if target is None:
            self.unread.append("$ref")
        return target


@dataclass(frozen=True)
class Choice:
    """A choice is one way to satisfy a schema: a value of one type that meets every node's own keywords."""

    document: Document
    nodes: Nodes
    type: str | None  # None allows any type.
    values: list[Any] | None = None  # Only these values are allowed, if there is a list.

    def stated(self, keyword: str, kind: Any = object) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node and isinstance(node[keyword], kind)]

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(str(name) for names in self.stated("required", list) for name in names))

    @cached_property
    def properties(self) -> dict[str, Schema]:
        names = [name for named in self.stated("properties", dict) for name in named]
        return {name: self.named(name) for name in [*names, *self.required]}

    @property
    def other_properties(self) -> Schema | None:
        """Returns the schema for keys that are not named, or None unless such keys are expressly allowed."""
        stated = self._rules_for_other_keys
        return self.document.part(stated) if stated and False not in stated else None

    @property
    def _rules_for_other_keys(self) -> list[Any]:
        keywords = ("additionalProperties", "unevaluatedProperties")
        return [rule for keyword in keywords for rule in self.stated(keyword, bool | dict)]

    @property
    def is_bare_object(self) -> bool:
        """Says whether the schema says nothing about its keys, and so stands for any object."""
        return not (self.required or self.stated("properties") or self._rules_for_other_keys)

    def member(self, name: str) -> Schema:
        return self.properties.get(name) or self.other_properties or self.document.part([])

    def patterned(self, pattern: str) -> Schema:
        """Returns the schema for the value of a key that matches one of `patternProperties`."""
        nodes = []
        for node in self.nodes:
            patterns = node.get("patternProperties", {})
            is_its_own = isinstance(patterns, dict) and pattern in patterns
            nodes.append(patterns[pattern] if is_its_own else self._rule_for_other_key(node, None))
        return self.document.part(nodes)

    @property
    def tuple_length(self) -> int:
        return max((len(_tuple_items(node)) for node in self.nodes), default=0)

    def item(self, position: int) -> Schema:
        nodes = []
        for node in self.nodes:
            leading = _tuple_items(node)
            rest = node.get("additionalItems" if isinstance(node.get("items"), list) else "items", True)
            nodes.append(leading[position] if position < len(leading) else rest)
        return self.document.part(nodes)

    def named(self, name: str) -> Schema:
        """Returns what all the nodes ask of a key's value. It allows nothing if one forbids the key."""
        nodes = []
        for node in self.nodes:
            if _names(node, name):
                nodes.append(node["properties"][name])
            elif not node.get("patternProperties"):  # The key might match one of the patterns.
                nodes.append(self._rule_for_other_key(node, name))
        return self.document.part([node for node in nodes if node is not True])

    def _rule_for_other_key(self, node: Json, name: str | None) -> Any:
        if "additionalProperties" in node or "unevaluatedProperties" not in node:
            return node.get("additionalProperties", True)
        # This keyword also sees the keys that are named behind the node's own references and unions.
        inner = {id(each) for choice in self.document.part([node]).choices for each in choice.nodes}
        is_named = any(id(each) in inner and _names(each, name) for each in self.nodes)
        return is_named or node["unevaluatedProperties"]


def type_of(value: Any) -> str:
    """Returns JSON Schema's name for a value's type, in which 1.0 is an integer."""
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return TYPE_NAMES.get(type(value), "string")


def has_type(types: Sequence[str | None], kind: str) -> bool:
    return kind in types or (kind == "integer" and "number" in types)


def hashable(value: Any) -> Any:
    """Returns a key that is equal for the values that JSON Schema holds equal. Python takes true for 1."""
    if isinstance(value, dict):
        return frozenset((key, hashable(member)) for key, member in value.items())
    return tuple(map(hashable, value)) if isinstance(value, list) else (type_of(value), value)


def _names(node: Json, name: str | None) -> bool:
    return isinstance(node.get("properties"), dict) and name in node["properties"]


def _cost(nodes: Nodes) -> int:
    """Estimates the steps needed to turn the nodes into choices, and to list those choices' members."""
    entries = 0
    names = 0
    for node in nodes:
        entries += len(node) + len(_listed(node.get("enum"))) + len(_listed(node.get("type")))
        names += len(_listed(node.get("required")))
        if isinstance(node.get("properties"), dict):
            names += len(node["properties"])
    return entries // 4 + names * (1 + len(nodes) // 4)


def _child(holder: Any, name: str) -> Any:
    if isinstance(holder, list) and INDEX.fullmatch(name) and int(name) < len(holder):
        return holder[int(name)]
    return holder.get(name) if isinstance(holder, dict) else None


def _type_name(given: Any) -> str:
    """Truncates the name, so that a huge one costs no more than a real one."""
    return given[:16].lower() if isinstance(given, str) else ""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _tuple_items(node: Json) -> list[Any]:
    return _listed(node.get("prefixItems")) or _listed(node.get("items"))
