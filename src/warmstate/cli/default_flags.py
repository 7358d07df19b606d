"""Flags that set what a request gets where it is silent."""

import argparse
import json
from dataclasses import fields
from typing import Any

from warmstate.core.sampling import Sampling
from warmstate.errors import RequestError, WarmstateError
from warmstate.frontend.generation import Defaults

UNSET = -1  # as in llama-server
SWITCH_WORDS = {
    **dict.fromkeys(("true", "yes", "enabled", "1"), "on"),
    **dict.fromkeys(("false", "no", "disabled", "0"), "off"),
    str(UNSET): "auto",
}


def add_template_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("defaults for prompts").add_argument
    add(
        "-rea",
        "--reasoning",
        type=_switch,
        choices=("on", "off", "auto"),
        help="default: auto, as the template has it",
    )
    add("--chat-template-kwargs", type=_json_object, metavar="JSON", help="variables for the template")


def add_reply_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "defaults for replies", "Sampling is otherwise the model's own."
    ).add_argument
    add("--temperature", "--temp", type=float, metavar="X")
    add("--top-k", type=int, metavar="N")
    add("--top-p", type=float, metavar="X")
    add("--min-p", type=float, metavar="X")
    add("--presence-penalty", type=float, metavar="X")
    add("--frequency-penalty", type=float, metavar="X")
    add("--repeat-penalty", "--repetition-penalty", dest="repetition_penalty", type=float, metavar="X")
    add("-s", "--seed", type=_seed, metavar="N", help="default: -1, a random one")
    add(
        "-n",
        "--n-predict",
        "--predict",
        type=_limit,
        metavar="N",
        help="tokens in a reply; default: -1, no limit",
    )
    add("--reasoning-budget", type=_limit, metavar="N", help="tokens in a thought; default: -1, no limit")


def template_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """As in a request, the template's own variables have the last word."""
    switch = {"enable_thinking": arguments.reasoning == "on"} if arguments.reasoning in ("on", "off") else {}
    return switch | (arguments.chat_template_kwargs or {})


def request_defaults(arguments: argparse.Namespace) -> Defaults:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Sampling)}
    sampling = {name: value for name, value in given.items() if value is not None}
    try:
        Sampling(**sampling)
    except RequestError as error:
        raise WarmstateError(f"--{error}".replace("_", "-", 1)) from error
    if arguments.n_predict == 0:
        raise WarmstateError("--n-predict must be above 0, or -1 for no limit")
    return Defaults(sampling, arguments.n_predict, template_options(arguments), arguments.reasoning_budget)


def _switch(text: str) -> str:
    return SWITCH_WORDS.get(text.lower(), text.lower())


def _seed(text: str) -> int | None:
    try:
        return None if int(text) == UNSET else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _limit(text: str) -> int | None:
    if text != str(UNSET) and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of tokens nor -1")
    return None if text == str(UNSET) else int(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('it must be a JSON object, such as {"enable_thinking": false}')
    return value
