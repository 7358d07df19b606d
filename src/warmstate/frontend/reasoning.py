"""This module reads a request's reasoning switch, effort and budget, under any protocol's field names."""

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
NO_BUDGET = -1  # A request sends this to lift the server's default budget.
# This budget means that reasoning is off. If the prompt cannot say so, the reasoning is closed at once.
UNWANTED = -2


class Opening(Enum):
    """This says what a reply may begin with, unless its prompt ends inside reasoning."""

    ANYTHING = "anything"
    ANSWER = "answer"  # The answer is text or tool calls.
    TEXT = "text"


def reply_opening(chat: Conversation, constrained: bool) -> Opening:
    """Returns how the reply may begin. A constrained reply reasons first only if the client asks for that."""
    if chat.reply_start:
        return Opening.TEXT
    by_default = not constrained or (chat.thinking_budget or 0) > 0
    if chat.template_options.get("enable_thinking", by_default) and not chat.reasoning_start:
        return Opening.ANYTHING
    return Opening.ANSWER if chat.callable_tools() else Opening.TEXT


def read_thinking(conversation: Conversation, body: Mapping[str, Any], default: bool | None = None) -> None:
    """Sets the conversation's reasoning options. A later field wins, and `chat_template_kwargs` is last."""
    thinking, reasoning = _switch_or_object(body, "thinking"), _switch_or_object(body, "reasoning")
    output = optional(body, "output_config", dict, "request") or {}
    given_options = optional(body, "chat_template_kwargs", dict, "request") or {}
    options: Json = {}
    if effort := _effort(output.get("effort"), "output_config.effort"):
        options["reasoning_effort"] = effort  # This field does not turn reasoning on.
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
    """Applies the server's defaults, which override what a protocol assumes but not what a request says."""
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


def _effort(given: str | None, where: str) -> str | None:
    if given is not None and given not in EFFORTS:
        raise RequestError(f"{where} must be one of {', '.join(EFFORTS)}", where)
    return given
