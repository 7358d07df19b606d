"""This module defines the flags that several commands share, and turns them into the engine's options."""

import argparse
import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from warmstate.api.options import CHOICES, DEFAULT_RUNNING, LLAMA_KV_TYPES, EngineOptions
from warmstate.cache.disk.budget import DAILY_BYTES
from warmstate.core.sampling import Sampling
from warmstate.errors import RequestError, WarmstateError
from warmstate.frontend.generation import Defaults
from warmstate.models.hub.choices import DEFAULT_CHOICE
from warmstate.system.sizes import format_size, parse_size

MODEL_HELP = "a folder, a GGUF file, a Hugging Face id or link, OWNER/NAME:Q4_K_M, or ollama:NAME"
UNSET = "-1"  # This value asks for the default, as in llama-server.
SWITCH_WORDS = {
    **dict.fromkeys(("true", "yes", "enabled", "1"), "on"),
    **dict.fromkeys(("false", "no", "disabled", "0"), "off"),
    UNSET: "auto",
}


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def comma_list(values: list[str] | None) -> list[str]:
    """Returns the parts of a flag that may be repeated, and whose values may hold commas."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


class Group:
    """A group is one titled section of `--help`. Calling it adds a flag."""

    def __init__(self, parser: argparse.ArgumentParser, title: str, description: str | None = None) -> None:
        self.add_argument = parser.add_argument_group(title, description).add_argument

    def __call__(self, usage: str, help_text: str, **options: Any) -> None:
        """Takes the flag as `--help` shows it: its names, then a word for its value, as in "-t --threads N".

        The words N, X and SIZE give the value its type. A flag with no value is a switch, and `--no-thing`
        turns `thing` off.
        """
        names = usage.split()
        if not names[-1].startswith("-"):
            value = options["metavar"] = names.pop()
            options.setdefault("type", {"N": positive, "X": float, "SIZE": size}.get(value, str))
        elif names[0].startswith("--no-"):
            options |= {"action": "store_false", "dest": names[0].removeprefix("--no-").replace("-", "_")}
        elif "choices" not in options:
            options["action"] = "store_true"
        if "default" in options:
            help_text += " (default: %(default)s)"
        self.add_argument(*names, help=help_text, **options)


def add_model(parser: argparse.ArgumentParser, common: Group) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    common("-m --model MODEL", "the same as MODEL, for a config file or a variable", dest="model_flag")
    common(
        "-hf --hf-repo OWNER/NAME[:QUANT]", "a GGUF file on Hugging Face, in place of MODEL (default: Q4_K_M)"
    )


def add_engine_flags(parser: argparse.ArgumentParser, common: Group) -> None:
    common(
        "-c --max-model-len --ctx-size N",
        "the most tokens in a prompt and its reply (default: the model's context, if the cache holds it)",
        type=_positive_unless("0", UNSET),
    )
    common(
        "--cache-memory SIZE",
        "memory for the cache, such as 4GiB (default: a third of what the model leaves)",
    )
    common("--cache-dir DIR", "the folder for the disk cache (default: `prefixes` in WARMSTATE_HOME)")
    common("--quantize", "round the weights as they load (default: off)", choices=CHOICES["quantize"][1:])
    common(
        "-t --threads N", "CPU threads (default: one for each physical core)", type=_positive_unless(UNSET)
    )

    defaults = EngineOptions()
    add = Group(parser, "prefix cache")
    add("--cache-disk SIZE", f"the most that the disk cache may hold (default: {defaults.cache_disk})")
    add_disk_rate(add.add_argument)
    add("--no-disk-cache", "keep the cache in memory only, so that a restart loses it")
    add("--kv-dtype", "the KV cache's precision", choices=CHOICES["kv_dtype"], default=defaults.kv_dtype)
    add("--page-size N", "tokens in a page of the KV cache", default=defaults.page_size)
    add("--no-prewarm", "do not use idle time to compute the start of a chat's next prompt")
    add("--no-prefix-cache", "reuse nothing, and compute every prompt in full")

    add = Group(parser, "hardware and batching")
    add(
        "--backend",
        "auto is cpu, or llama (llama.cpp) if that finds a GPU for a GGUF file, or cpu refuses the file",
        choices=CHOICES["backend"],
        default=defaults.backend,
    )
    add(
        "--device DEVICE",
        "the GPU, such as cuda:1 for torch and triton, or CUDA0,CUDA1 for llama (default: any)",
    )
    add(
        "-np --max-running --parallel N",
        f"requests that run at the same time (default: {DEFAULT_RUNNING}, or as few as 4 on llama)",
        type=_positive_unless(UNSET),
    )
    add("--max-queue N", "requests that may wait; any more get a 429", default=defaults.max_queue)
    add("--step-tokens N", "the most prompt tokens computed in one step", default=defaults.step_tokens)
    add("--no-drafts", "turn speculative decoding off")
    add("--no-memory-check", "load a model even if it seems too large for this machine")

    add = Group(
        parser, "llama.cpp", "These flags are llama-server's, and any of them asks for the llama backend."
    )
    add("-ngl --n-gpu-layers --gpu-layers N", "layers to put on the GPU (default: all)", type=_layers)
    add(
        "-ncmoe --n-cpu-moe N", "keep the experts of the first N layers in main memory (default: 0)", type=int
    )
    add("-ts --tensor-split N0,N1", "each GPU's share of the layers (default: by free memory)", type=_shares)
    types = ", ".join(LLAMA_KV_TYPES)
    add("-ctk --cache-type-k TYPE", f"the keys' type: {types} (default: f16)")
    add("-ctv --cache-type-v TYPE", "the values' type, likewise (default: f16)")

    add = Group(parser, "chat template")
    add("--chat-template --chat-template-file FILE", "a Jinja chat template (default: the model's own)")
    add("--preserve-thinking", "keep earlier turns' reasoning in the prompt, so that more is reused")
    add_tool_flags(add.add_argument)
    add("--trust-special-tokens", "read text such as <|im_end|> in a message as that special token")

    Group(parser, "embeddings and reranking")(
        "--pooling",
        "how states become an embedding, or rank to rerank (default: the model's)",
        choices=CHOICES["pooling"][1:],
    )

    add = Group(parser, "images")
    add(
        "--images",
        "auto reads images if the model can, placeholder puts a note in their place, and reject refuses them",
        choices=CHOICES["images"],
        default=defaults.images,
    )
    add("--mmproj FILE", "a vision encoder in GGUF (default: the model's own, or one beside it)")
    add("--image-max-tokens N", "scale images down to this many tokens", default=defaults.image_max_tokens)


def add_tool_flags(add: Callable[..., object]) -> None:
    add("--sort-tools", action="store_true", help="sort tools by name, for clients that shuffle them")
    add(
        "--keep-tools", action="store_true", help="give a conversation its tools back if a request drops them"
    )


def add_disk_rate(add: Callable[..., object]) -> None:
    help_text = f"the most to write in a second, on average (default: {format_size(DAILY_BYTES)} a day)"
    add("--cache-disk-rate", type=size, metavar="SIZE", help=help_text)


def add_template_flags(add: Group) -> None:
    add(
        "-rea --reasoning",
        "whether the model thinks before it answers (default: auto, which leaves it to the chat template)",
        type=lambda text: SWITCH_WORDS.get(text.lower(), text.lower()),
        choices=("on", "off", "auto"),
    )
    add("--chat-template-kwargs JSON", "an object of variables for the chat template", type=_json_object)


def add_sampling_flags(add: Group) -> None:
    add("--reasoning-budget N", "the most tokens of reasoning (default: -1, no limit)", type=_limit)
    add("-n --n-predict --predict N", "the most tokens in a reply (default: -1, no limit)", type=_limit)
    add("--temperature --temp X", "higher is more random, and 0 always takes the likeliest token")
    add("--top-k N", "sample from the N likeliest tokens", type=int)
    add("--top-p X", "sample from the likeliest tokens whose probabilities add up to X")
    add("--min-p X", "skip tokens that are less than X times as likely as the best")
    add("--presence-penalty X", "lower the logit of each token that has appeared by X")
    add("--frequency-penalty X", "lower a token's logit by X for each time that it has appeared")
    add("--repeat-penalty --repetition-penalty X", "above 1, discourage repeats", dest="repetition_penalty")
    add("-s --seed N", "the seed for sampling (default: -1, a random one)", type=_seed)


def model_name(arguments: argparse.Namespace) -> str:
    name, repository = arguments.model, arguments.hf_repo
    if repository and not name:
        name = repository if ":" in repository else f"{repository}:{DEFAULT_CHOICE}"
    if name := name or arguments.model_flag:
        return str(name)
    raise WarmstateError("name a MODEL, or set `model` in --config or WARMSTATE_MODEL")


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    given = _given(arguments, EngineOptions)
    if not arguments.disk_cache:  # This also overrides a folder that a config file names.
        given.pop("cache_dir", None)
    try:
        return EngineOptions(**given, progress=True)
    except ValueError as error:
        raise WarmstateError(str(error)) from error


def template_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the template's variables. As in a request, those given by name override --reasoning."""
    switch = {"enable_thinking": arguments.reasoning == "on"} if arguments.reasoning in ("on", "off") else {}
    return switch | (arguments.chat_template_kwargs or {})


def request_defaults(arguments: argparse.Namespace) -> Defaults:
    sampling = _given(arguments, Sampling)
    try:
        Sampling(**sampling)
    except RequestError as error:
        raise WarmstateError(f"--{error}".replace("_", "-", 1)) from error
    if arguments.n_predict == 0:
        raise WarmstateError("--n-predict must be above 0, or -1 for no limit")
    return Defaults(sampling, arguments.n_predict, template_options(arguments), arguments.reasoning_budget)


def _given(arguments: argparse.Namespace, kind: type[EngineOptions | Sampling]) -> dict[str, Any]:
    values = {field.name: getattr(arguments, field.name, None) for field in fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def _positive_unless(*unset: str) -> Callable[[str], int | None]:
    """Returns a type that also takes the numbers with which other servers ask for the default."""
    return lambda text: None if text in unset else positive(text)


def _layers(text: str) -> int:
    if text in ("all", "auto", UNSET):
        return -1
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of layers nor all")
    return int(text)


def _shares(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.replace("/", ",").split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of shares, such as 3,1") from None


def _seed(text: str) -> int | None:
    try:
        return None if text == UNSET else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _limit(text: str) -> int | None:
    if text != UNSET and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of tokens nor -1")
    return None if text == UNSET else int(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('it must be a JSON object, such as {"enable_thinking": false}')
    return value
