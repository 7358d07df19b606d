"""Reads the text between a tool call's tags. None means that it is malformed."""

import json
import re
from typing import Any, NoReturn

from warmstate.chat.messages import Json
from warmstate.chat.tokenizer import CALL_OPEN

_FUNCTION = re.compile(r"\s*<function=([^<>\s]+)>\s*(.*)</function>\s*", re.DOTALL)
# One newline on each side belongs to the format. All other whitespace belongs to the value.
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def parse_call(text: str, tools: list[Json]) -> tuple[str, Json] | None:
    if text.lstrip().startswith("{"):
        return _parse_json(text)
    function = _FUNCTION.fullmatch(text)
    if (
        function is None or f"{CALL_OPEN}\n<function=" in text
    ):  # that would be a broken call, and the next one
        return None
    name, body = function.groups()
    schema = parameters_of(next((tool for tool in tools if tool["function"]["name"] == name), {}))
    arguments, position = {}, 0
    while position < len(body):
        parameter = _PARAMETER.match(body, position)
        if parameter is None:
            return None
        arguments[parameter[1]] = _typed(
            parameter[2], allowed_types(properties_of(schema).get(parameter[1]), schema)
        )
        position = parameter.end()
    return name, arguments


def parameters_of(tool: Json) -> Json:
    return dict(tool.get("function", {}).get("parameters") or {})


def properties_of(schema: Json) -> Json:
    return dict(schema["properties"]) if isinstance(schema.get("properties"), dict) else {}


def resolve(schema: Any, root: Json) -> Json:
    """Follows a reference within the tool's own schema."""
    if isinstance(schema, dict) and str(schema.get("$ref")).startswith("#/"):
        steps, schema = schema["$ref"].split("/")[1:], root
        for step in steps:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def alternatives(schema: Any, root: Json, depth: int = 8) -> list[Json]:
    """The schema as a union of schemas that each have one type, or none stated."""
    schema = resolve(schema, root)
    union = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(union, list) and depth:
        return [each for member in union for each in alternatives(member, root, depth - 1)]
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return [{"type": _JSON_TYPES.get(type(value), "string"), "const": value} for value in values]
    if isinstance(schema.get("type"), list):
        return [{**schema, "type": kind} for kind in schema["type"]]
    return [schema]


def allowed_types(schema: Any, root: Json) -> set[str]:
    return {str(each.get("type", "any")) for each in alternatives(schema, root)}


def _typed(text: str, allowed: set[str]) -> Any:
    """The format does not quote strings, so only the schema can tell 42 from "42"."""
    try:
        value = _load(_PYTHON_LITERALS.get(text.strip(), text))
    except ValueError:
        return text
    kind = _JSON_TYPES.get(type(value))
    fits = kind in allowed or (kind == "integer" and "number" in allowed) or "string" not in allowed
    return value if kind and fits else text


def _parse_json(text: str) -> tuple[str, Json] | None:
    try:
        call = _load(text)
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = _load(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return None
    return (
        (call["name"], arguments)
        if isinstance(call.get("name"), str) and isinstance(arguments, dict)
        else None
    )


def _load(text: str) -> Any:
    """JSON that can be sent on: no NaN, no infinity, no lone surrogate."""

    def refuse(name: str) -> NoReturn:
        raise ValueError(name)

    try:
        value = json.loads(text, parse_constant=refuse, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError as error:
        raise ValueError("nested too deeply") from error
    return value
