"""The part of a Responses body that repeats the request, with every field that the specifications require."""

from collections.abc import Mapping
from typing import Any

from warmstate.core.sampling import Sampling
from warmstate.frontend.generation import Settings
from warmstate.frontend.messages import Json

SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
NULL_UNLESS_GIVEN = ("instructions", "max_tool_calls", "safety_identifier", "prompt_cache_key")


def echo(body: Json, settings: Settings, model_defaults: Mapping[str, Any]) -> Json:
    """The body has been read already, so its fields have their right types."""
    given = {name: value for name, value in body.items() if value is not None}
    defaults, reasoning = Sampling(**model_defaults), given.get("reasoning")
    return {
        **{name: given.get(name) for name in NULL_UNLESS_GIVEN},
        **{name: given.get(name, getattr(defaults, name)) for name in SAMPLING},
        "max_output_tokens": settings.max_tokens or None,
        "top_logprobs": settings.sampling.get("logprobs", 0),
        "tools": [_tool(tool) for tool in given.get("tools", [])],
        "tool_choice": _tool_choice(given.get("tool_choice", "auto")),
        "parallel_tool_calls": given.get("parallel_tool_calls") is not False,
        "reasoning": {"effort": None, "summary": None, **(reasoning if isinstance(reasoning, dict) else {})},
        "text": _text(given.get("text", {})),
        "metadata": given.get("metadata", {}),
        "previous_response_id": None,
        "truncation": "disabled",
        "service_tier": "default",
        "store": False,
        "background": False,
    }


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool
    return {"description": None, "parameters": None, **tool, "strict": tool.get("strict") is True}


def _tool_choice(choice: Any) -> Any:
    is_list = isinstance(choice, dict) and choice.get("type") == "allowed_tools"
    return {"mode": "auto", **choice} if is_list else choice


def _text(text: Json) -> Json:
    wanted = text.get("format") or {"type": "text"}
    if wanted.get("type") == "json_schema":
        wanted = {"name": "response", "description": "", "strict": False} | {
            name: value for name, value in wanted.items() if value is not None
        }
    return text | {"format": wanted}
