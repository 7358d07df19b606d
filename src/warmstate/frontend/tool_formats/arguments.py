"""This module gives the values of a tool call the types that the tool's schema declares."""

from collections.abc import Iterable
from typing import Any

from warmstate.frontend.grammar.schema import Choice, Schema, has_type, hashable, type_of
from warmstate.frontend.literals import JSON_NAMES, dump, load_literal


class Unquoted(str):
    """A value was written without quotes, so only the schema can tell 42 from "42"."""


def member_choices(objects: list[Choice], name: str) -> list[Choice]:
    """Returns what a key's value may be. The objects that name the key count before those that do not."""
    naming = [each for each in objects if name in each.properties] or objects
    return _choices_of(each.member(name) for each in naming)


def _choices_of(schemas: Iterable[Schema]) -> list[Choice]:
    # Each schema counts once, or unions inside unions would multiply at every level.
    return [choice for schema in dict.fromkeys(schemas) for choice in schema.choices]


def allows_text(choices: list[Choice]) -> bool:
    return not choices or any(choice.type in ("string", None) for choice in choices)


def as_declared(value: Any, choices: list[Choice], removes_repeats: bool) -> Any:
    """Converts "3" for an integer, or 2031 for a string. A value that fits no declared type stays as it is.

    Removing repeated items meets `uniqueItems`, which no grammar can.
    """
    value = _converted(value, choices)
    matching = [choice for choice in choices if choice.type == type_of(value)]
    if any(each.values for each in matching):  # The listed values then say what is inside.
        matching = []
    if isinstance(value, dict):
        return {
            name: as_declared(member, member_choices(matching, name), removes_repeats)
            for name, member in value.items()
        }
    if not isinstance(value, list):
        return value
    items = [
        as_declared(item, _choices_of(each.item(position) for each in matching), removes_repeats)
        for position, item in enumerate(value)
    ]
    if removes_repeats and any(True in each.stated("uniqueItems") for each in matching):
        return list({hashable(item): item for item in items}.values())
    return items


def _converted(value: Any, choices: list[Choice]) -> Any:
    types = [choice.type for choice in choices]
    if isinstance(value, Unquoted):
        return _from_text(str(value), choices)
    if isinstance(value, str) and not allows_text(choices):
        meant = _from_text(value, choices)
        return meant if has_type(types, type_of(meant)) else value
    # A float is left alone, since its spelling is lost: 1.10 is not the version 1.1.
    if isinstance(value, int) and set(types) - {"null"} == {"string"}:
        return dump(value)
    return value


def _from_text(text: str, choices: list[Choice]) -> Any:
    types = [choice.type for choice in choices]
    if set(types) == {"string"}:
        return text
    word = text.strip().lower()
    try:
        value = JSON_NAMES[word] if word in JSON_NAMES and "string" not in types else load_literal(text)
    except ValueError:
        return text
    listed = [each for choice in choices for each in choice.values or ()]
    if text in listed and hashable(value) not in map(hashable, listed):
        return text
    is_text = isinstance(value, str) or ("string" in types and not has_type(types, type_of(value)))
    return text if is_text else value
