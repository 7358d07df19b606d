"""Flags that several commands share."""

import argparse
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from warmstate.api.options import CHOICES, EngineOptions
from warmstate.errors import WarmstateError
from warmstate.system.sizes import parse_size

MODEL_HELP = "a folder, a GGUF file, a hub id or link, REPOSITORY:QUANTISATION or ollama:NAME"


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def comma_list(values: list[str] | None) -> list[str]:
    """Of a flag that may be repeated, and whose values may hold commas."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _positive_or_default(*defaults: str) -> Callable[[str], int | None]:
    """Other servers have numbers that ask for the default, such as -1."""
    return lambda text: None if text in defaults else positive(text)


def add_sort_tools(add: Callable[..., object]) -> None:
    add("--sort-tools", action="store_true", help="list tools by name, for clients that shuffle them")


def add_disk_rate(add: Callable[..., object]) -> None:
    add(
        "--cache-disk-rate",
        type=size,
        metavar="SIZE",
        help=f"the most to write in a second, on average; default: {EngineOptions.cache_disk_rate}",
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    """As an argument or as a flag, so that a file or a variable can give it."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("-m", "--model", dest="model_flag", metavar="MODEL", help="the same, as a flag")


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    number: dict[str, Any] = {"type": positive, "metavar": "N"}
    automatic: dict[str, Any] = number | {"type": _positive_or_default("-1")}
    add("-t", "--threads", **automatic, help="default: -1, the physical cores available")
    add(
        "-c",
        "--max-model-len",
        "--ctx-size",
        type=_positive_or_default("0", "-1"),
        metavar="N",
        help="default: 0, the model's context, or what the cache budget holds",
    )
    add("--quantize", choices=CHOICES["quantize"][1:], help="round the weights at load")
    add("--kv-dtype", choices=CHOICES["kv_dtype"], help="default: bfloat16")
    add("--backend", choices=CHOICES["backend"], help="default: cpu")
    add("--device", help="for the torch and triton backends; default: cuda if there is one")
    add("--step-tokens", **number, help="prompt tokens in one step; default: 512")
    add("-np", "--max-running", "--parallel", **automatic, help="requests in one step; default: 32")
    add("--max-queue", **number, help="requests that may wait beyond those; default: 256")
    add("--no-drafts", dest="drafts", action="store_false", help="make one token a step, and guess none")
    add(
        "--chat-template",
        "--chat-template-file",
        metavar="FILE",
        help="a Jinja template to use in place of the model's",
    )
    add("--preserve-thinking", action="store_true", help="keep earlier reasoning in the prompt")
    add(
        "--trust-special-tokens",
        action="store_true",
        help="let text such as <|im_end|> in messages be that token",
    )
    add(
        "--no-memory-check",
        dest="memory_check",
        action="store_false",
        help="load a model that seems too large",
    )
    add = parser.add_argument_group("images").add_argument
    add("--images", choices=CHOICES["images"], help="default: auto, which reads them if the model can")
    add("--mmproj", metavar="FILE", help="a vision tower in GGUF; default: the model's own, or one beside it")
    add("--image-max-tokens", **number, help="larger images are scaled down; default: 4096")
    add = parser.add_argument_group("cache").add_argument
    add(
        "--cache-memory",
        type=size,
        metavar="SIZE",
        help="such as 24MiB or 4GB; default: a third of the memory that the model leaves",
    )
    add("--page-size", **number, help="tokens in a KV page; default: 1")
    add("--no-prefix-cache", dest="prefix_cache", action="store_false", help="compute every prompt in full")
    add_sort_tools(add)
    add("--no-prewarm", dest="prewarm", action="store_false", help="do no work while idle")
    add("--cache-dir", metavar="DIR", help="keep the cache on disk too")
    add("--cache-disk", type=size, metavar="SIZE", help="the folder's limit; default: 20GiB")
    add_disk_rate(add)


def model_name(arguments: argparse.Namespace) -> str:
    if name := arguments.model or arguments.model_flag:
        return str(name)
    raise WarmstateError("name a MODEL, or set `model` in --config or WARMSTATE_MODEL")


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    for flag, value in (
        ("--cache-disk", arguments.cache_disk),
        ("--cache-disk-rate", arguments.cache_disk_rate),
    ):
        if value is not None and arguments.cache_dir is None:
            raise WarmstateError(f"{flag} needs --cache-dir")
    given: dict[str, Any] = {
        field.name: getattr(arguments, field.name, None) for field in fields(EngineOptions)
    }
    try:
        return EngineOptions(
            **{name: value for name, value in given.items() if value is not None}, progress=True
        )
    except ValueError as error:
        raise WarmstateError(str(error)) from error
