"""This module simplifies tool schemas for templates that show only types, properties and items, as Gemma 4's.

References are followed, and a union with null becomes `nullable`. Where the template would still hide
something, the whole schema is added to the tool's description.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum

from warmstate.frontend.grammar.schema import Choice, Schema, read_schema
from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json

MAX_GROWTH = (
    8  # Following references could multiply a schema's text without bound, so it stops at this factor.
)
MAX_DEPTH = 16
REWRITTEN = (
    *("$ref", "$defs", "definitions", "allOf", "anyOf", "oneOf", "const", "enum", "type"),
    *("properties", "items", "prefixItems"),
)
WORD = "SHOWN"
TEXT = {"type": "string"}


class Feature(Enum):
    """A template may hide any of these. Each value is a parameter that uses it, and a word to look for."""

    INNER_DESCRIPTION = ({"type": "object", "properties": {"a": TEXT | {"description": WORD}}}, WORD)
    OBJECT_IN_LIST = ({"type": "array", "items": {"type": "object", "properties": {WORD * 20: TEXT}}}, WORD)
    ENUM_IN_LIST = ({"type": "array", "items": TEXT | {"enum": [WORD]}}, WORD)
    REQUIRED_NULL = ({"type": "integer", "nullable": True}, "null")


class SimpleSchemas:
    def __init__(self, describe: Callable[[Json], str]) -> None:
        """`describe` returns what the template writes for a tool with those parameters."""

        def count(parameter: Json, word: str) -> int:
            definitions = {"Thing": {"type": "object", "properties": {WORD: TEXT}}}
            schema = {"type": "object", "properties": {"p": parameter}, "$defs": definitions}
            return describe(schema).count(word)

        self._is_needed = not count({"$ref": "#/$defs/Thing"}, WORD)
        self._hidden = {each for each in Feature if count(*each.value) == count(TEXT, each.value[1])}

    def apply(self, tool: Json) -> Json:
        function = tool["function"]
        if not self._is_needed or not function.get("parameters"):
            return tool
        whole = dump(function["parameters"])
        rewriting = _Rewriting(MAX_GROWTH * len(whole))
        simple = function | {"parameters": rewriting.simple(read_schema(function["parameters"]), ())}
        if rewriting.has_left_out or rewriting.features & self._hidden:
            note = f"Its arguments follow this JSON Schema: {whole}"
            simple["description"] = f"{function.get('description') or ''} {note}".lstrip()
        return tool | {"function": simple}


class _Rewriting:
    def __init__(self, max_chars: int) -> None:
        self.features: set[Feature] = set()
        self.has_left_out = False  # The schema says something that a simple one cannot.
        self._chars_left = max_chars

    def simple(self, schema: Schema, parents: tuple[frozenset[int], ...]) -> Json:
        choices = [each for each in schema.choices if each.type != "null"] or schema.choices
        self.has_left_out |= bool(schema.unread) or self._chars_left < 0
        if not choices or self._chars_left < 0:
            return {}
        shared = set.intersection(*({id(node) for node in each.nodes} for each in choices))
        common = replace(choices[0], nodes=tuple(node for node in choices[0].nodes if id(node) in shared))
        # Descriptions, defaults and limits are kept if they hold for every choice. The outermost one wins.
        keywords = {key: value for node in reversed(common.nodes) for key, value in node.items()}
        simple = {key: value for key, value in keywords.items() if key not in REWRITTEN} | self._kind(choices)
        self._chars_left -= len(dump(simple))
        if len(choices) < len(schema.choices):
            simple["nullable"] = True
        if len(parents) > 1 and simple.get("description"):
            self.features.add(Feature.INNER_DESCRIPTION)
        if simple.get("type") in ("object", "array"):
            if schema.key in parents or len(parents) > MAX_DEPTH:
                self.has_left_out = True
            else:
                inside = self._object if common.type == "object" else self._array
                simple |= inside(common, (*parents, schema.key))
        if simple.get("type") == "object":
            simple.setdefault("properties", {})  # Gemma's template would otherwise list the keywords instead.
        return simple

    def _kind(self, choices: list[Choice]) -> Json:
        """Returns the `type`, and the `enum` if there is one."""
        types = list(dict.fromkeys(each.type for each in choices))
        if None in types:
            return {}
        kind: Json = {"type": types[0] if len(types) == 1 else types}
        values = [value for each in choices for value in each.values or ()]
        if types == ["string"] and all(each.values for each in choices):
            return kind | {"enum": values}
        is_union_of_shapes = len(choices) > 1 and bool({"object", "array"} & set(types))
        self.has_left_out |= bool(values) or is_union_of_shapes
        return kind

    def _object(self, choice: Choice, parents: tuple[frozenset[int], ...]) -> Json:
        is_map = any(choice.stated("additionalProperties", dict)) or any(choice.stated("patternProperties"))
        self.has_left_out |= is_map
        self._chars_left -= sum(map(len, choice.properties))
        properties = {name: self.simple(each, parents) for name, each in choice.properties.items()}
        if any(properties[name].get("nullable") for name in choice.required):
            self.features.add(Feature.REQUIRED_NULL)
        return {"properties": properties} | ({"required": choice.required} if choice.required else {})

    def _array(self, choice: Choice, parents: tuple[frozenset[int], ...]) -> Json:
        if choice.tuple_length:
            self.has_left_out = True
            return {}
        items = self.simple(choice.item(0), parents)
        if items.get("properties"):
            self.features.add(Feature.OBJECT_IN_LIST)
        if "enum" in items:
            self.features.add(Feature.ENUM_IN_LIST)
        return {"items": items} if items else {}
