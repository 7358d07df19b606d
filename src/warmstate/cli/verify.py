"""Check that a model makes sense, and that on this machine neither the cache nor drafts change an answer."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from warmstate.cli.flags import add_engine_flags, add_model, engine_options, model_name
from warmstate.cli.prediction import predict_story
from warmstate.core.speculative.oracle import Oracle, future_among

if TYPE_CHECKING:
    from warmstate.api.engine import Engine
    from warmstate.api.results import Completion
    from warmstate.models.model import Model

REQUEST = {"max_tokens": 10, "temperature": 0, "logprobs": 20, "ignore_eos": True}
PROMPT_TOKENS = 300
PAST_WINDOW_TOKENS = 64
EXTENSION_TOKENS = 40
FORK_TOKENS = 20
DRAFT_ERROR_RATE = 0.25
TRANSFORMERS_TOLERANCE = 1e-3
TORCH_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25, "int8": 0.25}


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_engine_flags(parser)
    parser.add_argument(
        "--no-transformers",
        action="store_true",
        help="skip the comparison that needs float32 weights in memory",
    )


def run(arguments: argparse.Namespace) -> int:
    from warmstate.api.engine import Engine
    from warmstate.core.memory_estimate import find_model

    model = find_model(model_name(arguments), given := engine_options(arguments))
    options = asdict(given) | {"cache_dir": None}
    tolerance = TORCH_TOLERANCE[str(options["kv_dtype"])] if options["backend"] == "torch" else 0.0
    with Engine(model.path, **options | {"prefix_cache": False, "drafts": False}) as engine:
        passed = [_check_prediction(model, engine)]
        prompts = _prompts(model, engine._client.limits.max_model_len)
        cold = [engine.generate(prompt, **REQUEST) for prompt in prompts]

    def answers(batched: bool = False, drafter: Oracle | None = None, **changes: Any) -> list["Completion"]:
        with (
            Engine(model.path, **options | changes) as engine,
            ThreadPoolExecutor(len(prompts) if batched else 1) as pool,
        ):
            if drafter:
                engine._client.use_drafter(drafter)
            return list(pool.map(lambda prompt: engine.generate(prompt, **REQUEST), prompts))

    def compare(name: str, runs: list["Completion"], exercised: bool, evidence: str = "") -> None:
        gap = max(map(_difference, cold, runs))
        passed.append(gap <= tolerance and exercised)
        result = f"largest difference {gap:.2g}" if gap else "identical to cold, bit for bit"
        evidence = evidence or f"{sum(each.cached_tokens for each in runs)} tokens reused"
        if not exercised:
            evidence += " (too few to tell)"
        print(f"{'ok  ' if passed[-1] else 'FAIL'} {name}: {result}; {evidence}", flush=True)

    # On the cache's own drive, if a server has made that folder yet.
    cache_dir = Path(arguments.cache_dir or "").expanduser()
    place = cache_dir if arguments.cache_dir and cache_dir.is_dir() else None
    with tempfile.TemporaryDirectory(prefix="warmstate-verify-", dir=place) as disk:
        cached = answers(prefix_cache=True, cache_dir=disk)
        compare("cached", cached, any(each.cached_tokens for each in cached))
        compare("batched", answers(batched=True, prefix_cache=True, step_tokens=37), True)
        restored = answers(prefix_cache=True, cache_dir=disk)
        compare("from disk", restored, any(each.cache.tier == "disk" for each in restored))

    texts = [prompt + list(reply.tokens) for prompt, reply in zip(prompts, cold, strict=True)]
    drafted = answers(prefix_cache=True, drafter=Oracle(future_among(texts), DRAFT_ERROR_RATE))
    accepted = sum(each.accepted_drafts for each in drafted)
    rejected = sum(each.rejected_drafts for each in drafted)
    compare("drafted", drafted, min(accepted, rejected) > 0, f"{accepted} accepted, {rejected} rejected")

    is_unquantised = not model.from_gguf and not model.settings.get("quantization_config")
    if arguments.no_transformers or not find_spec("torch") or not is_unquantised:
        print(
            "skip transformers: it needs torch and unquantised safetensors weights"
            + ", and was turned off" * arguments.no_transformers
        )
    else:
        ours = answers(prefix_cache=True, kv_dtype="float32", quantize=None)[-1]
        gap = _gap_to_transformers(model.path, prompts[-1], ours)
        passed.append(gap <= TRANSFORMERS_TOLERANCE)
        print(
            f"{'ok  ' if passed[-1] else 'FAIL'} transformers: log-probabilities within {gap:.2g} "
            "(float32, unquantised)"
        )
    return int(not all(passed))


def _check_prediction(model: "Model", engine: "Engine") -> bool:
    if model.has_random_weights:
        print("skip prediction: the model has the tag random-weights", flush=True)
        return True
    prediction = predict_story(engine)
    print(
        f"{'ok  ' if prediction.makes_sense else 'FAIL'} prediction: {prediction.bits:.1f} bits a token on "
        f"a simple story; any below {prediction.bits_without_context:.1f} show that it reads the context",
        flush=True,
    )
    if not prediction.makes_sense:
        print(
            "     The weights seem damaged or wrongly converted. A model that was never trained says so by "
            "the tag\n     random-weights, under `tags` in its README.md or in a GGUF file's general.tags."
        )
    return prediction.makes_sense


def _prompts(model: "Model", context: int) -> list[list[int]]:
    """Returns a prompt, its repeat, an extension and a fork. Each is longer than a sliding window."""
    window = shape.window if (shape := model.memory.window) else 0
    room = context - EXTENSION_TOKENS - REQUEST["max_tokens"]
    length = max(2 * FORK_TOKENS, min(max(PROMPT_TOKENS, window + PAST_WINDOW_TOKENS), room))
    ids = np.random.default_rng(0).integers(100, min(model.config.need("vocab_size"), 20000), length + 100)
    base = ids.tolist()
    fork = base[: length - FORK_TOKENS] + base[-FORK_TOKENS:]
    return [base[:length], base[:length], base[: length + EXTENSION_TOKENS], fork]


def _difference(first: "Completion", second: "Completion") -> float:
    """Over the steps up to the first at which they choose differently."""
    gap = 0.0
    for one, other in zip(first.logprobs, second.logprobs, strict=True):
        gap = max(gap, *(abs(a[1] - b[1]) for a, b in zip(one.top, other.top, strict=True)))
        if one.token != other.token:
            return max(gap, 1e-30)
    return gap


def _gap_to_transformers(folder: Path, prompt: list[int], ours: "Completion") -> float:
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    if not sys.stderr.isatty():
        disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(
            torch.tensor([prompt + list(ours.tokens[:-1])]), logits_to_keep=len(ours.tokens)
        ).logits[0]
    rows = zip(logits.log_softmax(dim=-1), ours.logprobs, strict=True)
    return max(abs(float(row[token]) - value) for row, entry in rows for token, value in entry.top)
