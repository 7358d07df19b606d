"""This module reads a request's structured output format, under any of the names that servers give it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from warmstate.errors import RequestError
from warmstate.frontend.json_size import JsonBudget, load_json
from warmstate.frontend.literals import as_json
from warmstate.frontend.messages import optional

Kind = Literal["json", "regex", "choice", "grammar"]
KINDS: tuple[Kind, ...] = ("json", "regex", "choice", "grammar")
HARMLESS_OPTIONS = ("disable_additional_properties", "disable_fallback")
ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class OutputFormat:
    kind: Kind
    value: Any  # This is a schema, a pattern, a list of strings, or a grammar in GBNF or Lark.
    field: str  # The format came in this field of the request.
    strict: bool = False
    on_one_line: bool = False  # The JSON may not be indented.


def read_output_format(body: Mapping[str, Any]) -> OutputFormat | None:
    def nested(name: str) -> Mapping[str, Any]:
        return optional(body, name, dict, "request") or {}

    structured = nested("structured_outputs")
    for name, value in structured.items():
        if value and name not in (*KINDS, "json_object", "disable_any_whitespace", *HARMLESS_OPTIONS):
            raise RequestError(f"structured_outputs.{name} is not supported", "structured_outputs")
    found = [
        _typed(body.get("response_format"), "response_format"),
        _typed(nested("text").get("format"), "text.format"),
        _typed(nested("output_config").get("format") or body.get("output_format"), "output_config.format"),
        _plain("json", body.get("json_schema"), "json_schema"),
        _plain("json", ANY_OBJECT if structured.get("json_object") else None, "structured_outputs"),
        _plain("grammar", body.get("grammar"), "grammar"),
        *(_plain(kind, body.get(f"guided_{kind}"), f"guided_{kind}") for kind in KINDS),
        *(_plain(kind, structured.get(kind), f"structured_outputs.{kind}") for kind in KINDS),
    ]
    formats = [each for each in found if each]
    if any(each.kind == "json" and each.value != ANY_OBJECT for each in formats):
        formats = [each for each in formats if each.value != ANY_OBJECT]  # A schema refines JSON mode.
    if len(formats) > 1:
        first, second = formats[0].field, formats[1].field
        raise RequestError(f"{first} and {second} cannot be used together", second)
    on_one_line = bool(structured.get("disable_any_whitespace"))
    return replace(formats[0], on_one_line=on_one_line) if formats else None


def _typed(given: Any, where: str) -> OutputFormat | None:
    """Reads the form that OpenAI and Anthropic use, which names its type."""
    kind = given.get("type") if isinstance(given, dict) else given and "?"
    if kind in (None, "text"):
        return None
    if kind not in ("json_object", "json_schema"):
        raise RequestError(f"{where}.type must be text, json_object or json_schema", where)
    holder = optional(given, "json_schema", dict, where) or given
    schema = optional(holder, "schema", dict, where)
    if schema is None and kind == "json_schema":
        raise RequestError(f"{where}.schema must be an object", f"{where}.schema")
    strict = True in (holder.get("strict"), given.get("strict"))
    return OutputFormat("json", (schema or ANY_OBJECT) if kind == "json_object" else schema, where, strict)


def _plain(kind: Kind, value: Any, where: str) -> OutputFormat | None:
    if value is None or value == "":
        return None
    if kind == "json" and isinstance(value, str):
        JsonBudget(where).spend(value)
        try:
            value = as_json(load_json(value))
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{where} is not valid JSON: {error}", where) from None
    if kind == "json" and not isinstance(value, dict):
        raise RequestError(f"{where} must be a JSON Schema object", where)
    if kind == "choice" and not (isinstance(value, list) and value and all(type(v) is str for v in value)):
        raise RequestError(f"{where} must be a list of strings", where)
    if kind in ("regex", "grammar") and not isinstance(value, str):
        raise RequestError(f"{where} must be a string", where)
    return OutputFormat(kind, value, where)
