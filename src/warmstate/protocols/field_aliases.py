"""Gives other servers' request fields the names under which they are read here."""

from collections.abc import Iterator, Mapping
from typing import Any

from warmstate.errors import RequestError
from warmstate.frontend.messages import Json, optional

GROUPS = ("options", "parameters", "sampling_params")  # Ollama, TGI and SGLang nest their fields in these
RENAMED = {
    **dict.fromkeys(("max_new_tokens", "num_predict", "max_tokens_to_sample"), "n_predict"),
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
    "return_full_text": "echo",
    "regex": "guided_regex",
    "ebnf": "guided_grammar",
}
ALIASES = frozenset((*GROUPS, *RENAMED, "format", "think", "do_sample"))


def resolve_aliases(given: Mapping[str, Any]) -> tuple[Json, dict[str, str]]:
    """Returns the body with the fields that its aliases stand for, and the client's own name for each."""
    body, origins = dict(given), dict[str, str]()

    def add(name: str, value: Any, origin: str) -> None:
        if body.get(name) is None:
            body[name], origins[name] = value, origin
        elif body[name] != value:
            raise RequestError(f"{origin} and {origins.get(name, name)} ask for different things", origin)

    for group in GROUPS:
        for name, value in (optional(given, group, dict, "request") or {}).items():
            if name in GROUPS:
                raise RequestError(f"{group}.{name} is not supported", group)
            if value is not None:
                add(name, value, f"{group}.{name}")
    for alias, name, value in list(_meanings(body)):
        add(name, value, origins.get(alias, alias))
    return body, origins


def _meanings(body: Json) -> Iterator[tuple[str, str, Any]]:
    """Yields each alias that asks for something, with the field and the value that it means."""
    for alias, name in RENAMED.items():
        if body.get(alias) not in (None, ""):
            yield alias, name, body[alias]
    if (think := body.get("think")) is not None:
        yield "think", "reasoning_effort" if isinstance(think, str) else "enable_thinking", think
    if optional(body, "do_sample", bool, "request") is False:
        yield "do_sample", "temperature", 0
    wanted = body.get("format")
    if wanted == "json":
        yield "format", "response_format", {"type": "json_object"}
    elif isinstance(wanted, dict):
        yield "format", "json_schema", wanted
    elif wanted not in (None, ""):
        raise RequestError('format must be "json" or a JSON Schema object', "format")
