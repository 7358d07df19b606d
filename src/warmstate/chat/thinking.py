"""Reads whether, how hard and for how long to think. Every protocol takes all the others' fields."""

from collections.abc import Mapping
from typing import Any

from warmstate.chat.messages import Conversation, Json, optional
from warmstate.errors import RequestError
from warmstate.sampling import check_number

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
BUDGET_FIELDS = (
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget_tokens",
    "thinking_budget",
)
NO_BUDGET = -1


def read_thinking(conversation: Conversation, body: Mapping[str, Any], default: bool | None = None) -> None:
    """Later fields override earlier ones. `chat_template_kwargs` has the last word."""
    thinking, reasoning = _switch_or_object(body, "thinking"), _switch_or_object(body, "reasoning")
    output = optional(body, "output_config", dict, "request") or {}
    given_options = optional(body, "chat_template_kwargs", dict, "request") or {}
    options: Json = {} if default is None else {"enable_thinking": default}
    if effort := _effort(output.get("effort"), "output_config.effort"):
        options["reasoning_effort"] = effort  # here it does not turn thinking on
    for given, where in (
        (reasoning.get("effort"), "reasoning.effort"),
        (body.get("reasoning_effort"), "reasoning_effort"),
    ):
        if effort := _effort(given, where):
            options |= {"enable_thinking": effort not in EFFORTS[:2], "reasoning_effort": effort}
    if thinking.get("type") is not None:
        options["enable_thinking"] = thinking["type"] != "disabled"
    for holder, name, where in (
        (thinking, "enabled", "thinking"),
        (reasoning, "enabled", "reasoning"),
        (body, "enable_thinking", "request"),
    ):
        if (enabled := optional(holder, name, bool, where)) is not None:
            options["enable_thinking"] = enabled
    conversation.template_options = options | given_options

    budgets = {name: body.get(name) for name in BUDGET_FIELDS}
    budgets["reasoning.max_tokens"] = reasoning.get("max_tokens")
    budgets["thinking.budget_tokens"] = thinking.get("budget_tokens")
    for name, budget in budgets.items():
        if budget is not None and budget != NO_BUDGET:
            check_number(name, budget, 0, float("inf"), whole=True)
            conversation.thinking_budget = budget


def _switch_or_object(body: Mapping[str, Any], name: str) -> Json:
    if isinstance(body.get(name), bool):
        return {"enabled": body[name]}
    return optional(body, name, dict, "request") or {}


def _effort(given: Any, where: str) -> str | None:
    if given is not None and given not in EFFORTS:
        raise RequestError(f"{where} must be one of {', '.join(EFFORTS)}", where)
    effort: str | None = given
    return effort
