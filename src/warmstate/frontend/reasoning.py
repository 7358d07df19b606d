"""Reads whether, how hard and for how long to think. Every protocol takes all the others' fields."""

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum
from typing import Any

from warmstate.core.sampling import check_number
from warmstate.errors import RequestError
from warmstate.frontend.messages import Conversation, Json, optional

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
BUDGET_FIELDS = (
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget_tokens",
    "thinking_budget",
)
NO_BUDGET = -1  # in a request
# The budget of a conversation with thinking off. Where the prompt cannot say so, it closes a thought at once.
UNWANTED = -2


class Opening(Enum):
    """What the prompt leaves for a reply to begin with, unless it ends inside a thought."""

    ANYTHING = "anything"
    ANSWER = "answer"  # text or calls
    TEXT = "text"


def reply_opening(chat: Conversation, constrained: bool) -> Opening:
    """A constrained answer comes at once, unless the client asked for thinking first."""
    if chat.reply_start:
        return Opening.TEXT
    by_default = not constrained or (chat.thinking_budget or 0) > 0
    if chat.template_options.get("enable_thinking", by_default) and not chat.reasoning_start:
        return Opening.ANYTHING
    return Opening.ANSWER if chat.callable_tools() else Opening.TEXT


def read_thinking(conversation: Conversation, body: Mapping[str, Any], default: bool | None = None) -> None:
    """Later fields override earlier ones. `chat_template_kwargs` has the last word."""
    thinking, reasoning = _switch_or_object(body, "thinking"), _switch_or_object(body, "reasoning")
    output = optional(body, "output_config", dict, "request") or {}
    given_options = optional(body, "chat_template_kwargs", dict, "request") or {}
    options: Json = {}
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
    conversation.names_thinking = "enable_thinking" in conversation.template_options
    if default is not None:
        conversation.template_options.setdefault("enable_thinking", default)
    if conversation.template_options.get("enable_thinking") is False:
        conversation.thinking_budget = UNWANTED

    budgets = {name: body.get(name) for name in BUDGET_FIELDS}
    budgets["reasoning.max_tokens"] = reasoning.get("max_tokens")
    budgets["thinking.budget_tokens"] = thinking.get("budget_tokens")
    conversation.names_budget = any(budget is not None for budget in budgets.values())
    for name, budget in budgets.items():
        if budget is not None and budget != NO_BUDGET:
            check_number(name, budget, 0, float("inf"), whole=True)
            conversation.thinking_budget = budget


def with_template_defaults(chat: Conversation, defaults: Mapping[str, Any]) -> Conversation:
    """A server's defaults yield to what the request says, and override what only its protocol assumes."""
    options = {**defaults, **chat.template_options}
    budget = chat.thinking_budget
    if "enable_thinking" in defaults and not chat.names_thinking:
        options["enable_thinking"] = defaults["enable_thinking"]
        if budget in (None, UNWANTED):
            budget = UNWANTED if options["enable_thinking"] is False else None
    return replace(chat, template_options=options, thinking_budget=budget)


def _switch_or_object(body: Mapping[str, Any], name: str) -> Json:
    if isinstance(body.get(name), bool):
        return {"enabled": body[name]}
    return optional(body, name, dict, "request") or {}


def _effort(given: Any, where: str) -> str | None:
    if given is not None and given not in EFFORTS:
        raise RequestError(f"{where} must be one of {', '.join(EFFORTS)}", where)
    effort: str | None = given
    return effort
