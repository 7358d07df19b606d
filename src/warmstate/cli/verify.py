"""Check that a model works here, and that caching changes none of its answers."""

import argparse
import contextlib
import logging
import math
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from warmstate.cli.flags import Group, add_engine_flags, add_model, engine_options, model_name
from warmstate.core.speculative.oracle import Oracle, future_among
from warmstate.errors import RequestError, WarmstateError

if TYPE_CHECKING:
    from warmstate.api.engine import Engine
    from warmstate.api.results import Completion, TokenLogprob
    from warmstate.core.engine_core import EngineCore
    from warmstate.models.model import ModelMetadata

log = logging.getLogger("warmstate")

REQUEST = {"max_tokens": 10, "temperature": 0, "logprobs": 20, "ignore_eos": True}
REQUEST |= {"keep_seconds": 60}  # Without a hint, a small context's prompts are too short for the disk.
PROMPT_TOKENS = 300
PAST_WINDOW_TOKENS = 64
EXTENSION_TOKENS = 40
FORK_TOKENS = 20
DRAFT_ERROR_RATE = 0.25
TRANSFORMERS_TOLERANCE = 1e-3
TORCH_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25, "int8": 0.25}
STORY_REQUEST = "Tell me a short, simple story about a girl who grows a garden."
STORY = (
    "Once upon a time, there was a little girl who lived with her mother and father in a small house at the "
    "edge of the forest. One day in the spring, she decided to plant a garden. She dug a hole in the ground, "
    "put a seed in the hole, and covered it with soil. Every morning she went out to water it, and every "
    "night she looked out of the window before she went to bed. She waited on Monday, Tuesday, Wednesday, "
    "Thursday and Friday, but nothing happened. Her mother told her not to give up, because it takes a long "
    "time for a plant to grow. A few days later, the sun came out from behind the clouds, and she saw a "
    "tiny green leaf. By the end of the summer, the garden was full of flowers, and the little girl was so "
    "happy that she could not wait to show them to all of her friends."
)


class Prediction(NamedTuple):
    """A model makes sense if it predicts a story better than any model could without reading the context.

    Such a model would at best give each token its frequency in this very story. That bar suits any tokenizer.
    """

    bits: float  # This is the mean for a token.
    bits_without_context: float


def configure(parser: argparse.ArgumentParser) -> None:
    add = Group(parser, "common options")
    add("--no-transformers", "skip the comparison with transformers, which loads the weights in float32")
    add_engine_flags(parser, add)
    add_model(parser, add)


def run(arguments: argparse.Namespace) -> int:
    logged: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        """Lets each message through once, since every check starts an engine that would repeat it."""
        was_logged = record.getMessage() in logged
        logged.add(record.getMessage())
        return not was_logged

    log.addFilter(is_new)
    try:
        return int(not _passes(arguments))
    finally:
        log.removeFilter(is_new)


def _passes(arguments: argparse.Namespace) -> bool:
    from warmstate.api.engine import Engine
    from warmstate.core.backend_choice import find_model
    from warmstate.models.model import Model

    model = find_model(model_name(arguments), given := engine_options(arguments))
    if not model.generates:
        raise WarmstateError(f"verify checks generated text, and {model.name} only embeds or reranks")
    options = asdict(given) | {"cache_dir": None, "disk_cache": False}
    tolerance = TORCH_TOLERANCE[given.kv_dtype] if given.backend == "torch" else 0.0
    # llama.cpp rounds differently in each batch, by an amount that has no bound.
    is_llama = not isinstance(model, Model)
    with Engine(model.path, **options | {"prefix_cache": False, "drafts": False}) as engine:
        passed = [_check_prediction(model, engine)]
        prompts = _prompts(model, engine._client.limits.max_model_len)
        cold = [engine.generate(prompt, **REQUEST) for prompt in prompts]

    def answers(
        batched: bool = False, drafted: Sequence[list[int]] = (), **changes: Any
    ) -> list["Completion"]:
        with (
            Engine(model.path, **options | changes) as engine,
            ThreadPoolExecutor(len(prompts) if batched else 1) as pool,
        ):
            if drafted:
                engine._client.call(_draft_from, drafted)
            return list(pool.map(lambda prompt: engine.generate(prompt, **REQUEST), prompts))

    def compare(name: str, runs: list["Completion"], exercised: bool, evidence: str = "") -> None:
        gap = max(map(_difference, cold, runs))
        result = f"largest difference {gap:.2g}" if gap else "identical to cold, bit for bit"
        evidence = evidence or f"{sum(each.cached_tokens for each in runs)} tokens reused"
        if not exercised:
            evidence += " (too few to tell)"
        if is_llama:
            print(f"note {name}: {result}; {evidence}", flush=True)
        else:
            passed.append(_report(gap <= tolerance and exercised, f"{name}: {result}; {evidence}"))

    # The disk check runs on the cache's own drive, if a server has made that folder yet.
    cache_dir = Path(arguments.cache_dir or "").expanduser()
    place = cache_dir if arguments.cache_dir and cache_dir.is_dir() else None
    with tempfile.TemporaryDirectory(prefix="warmstate-verify-", dir=place) as disk:
        cached = answers(prefix_cache=True, cache_dir=disk)
        compare("cached", cached, any(each.cached_tokens for each in cached))
        compare("batched", answers(batched=True, prefix_cache=True, step_tokens=37), True)
        restored = answers(prefix_cache=True, cache_dir=disk)
        compare("from disk", restored, any(each.cache.tier == "disk" for each in restored))
        if is_llama:
            passed += _check_restores(model.path, options, prompts[0], Path(disk) / "restores")

    texts = [prompt + list(reply.tokens) for prompt, reply in zip(prompts, cold, strict=True)]
    drafted = answers(prefix_cache=True, drafted=texts)
    accepted = sum(each.accepted_drafts for each in drafted)
    rejected = sum(each.rejected_drafts for each in drafted)
    evidence = f"accepted {accepted} of {accepted + rejected} draft tokens"
    compare("drafted", drafted, min(accepted, rejected) > 0, evidence)

    is_unquantised = isinstance(model, Model) and not (
        model.from_gguf or model.settings.get("quantization_config")
    )
    if not arguments.transformers:
        print("skip transformers: --no-transformers was given")
    elif not (find_spec("torch") and is_unquantised):
        print("skip transformers: it needs torch and unquantised safetensors weights")
    else:
        ours = answers(prefix_cache=True, kv_dtype="float32", quantize=None)[-1]
        gap = _gap_to_transformers(model.path, prompts[-1], ours)
        result = f"transformers: log-probabilities within {gap:.2g} (float32, unquantised)"
        passed.append(_report(gap <= TRANSFORMERS_TOLERANCE, result))
    return all(passed)


def _draft_from(core: "EngineCore", texts: Sequence[list[int]]) -> None:
    """This runs in the core, which may have a process of its own."""
    core.use_drafter(Oracle(future_among(texts), DRAFT_ERROR_RATE))


def _check_restores(model: Path, options: dict[str, Any], prompt: list[int], disk: Path) -> list[bool]:
    """Repeats a request. The first run pauses where the others are restored, so the batches are equal."""
    from warmstate.api.engine import Engine
    from warmstate.cache.layout import Storage

    options = options | {"prefix_cache": True, "drafts": False, "max_running": 1, "cache_dir": disk}
    pause = len(prompt) - 1 - (len(prompt) - 1) % options["page_size"]
    with Engine(model, **options) as engine:
        # The next request goes on from here, in the context. On disk this would be an earlier restore point.
        engine.generate(prompt[:pause], max_tokens=0, storage=Storage.MEMORY)
        unbroken = engine.generate(prompt, **REQUEST)
        engine.generate(prompt[::-1], **REQUEST)  # This takes its place in llama.cpp's context.
        from_memory = engine.generate(prompt, **REQUEST)
    with Engine(model, **options) as engine:
        from_disk = engine.generate(prompt, **REQUEST)
    passed = []
    for tier, run in (("memory", from_memory), ("disk", from_disk)):
        gap = _difference(unbroken, run)
        result = f"largest difference {gap:.2g}" if gap else "identical to an unbroken run, bit for bit"
        was_restored = run.cache.tier == tier
        evidence = f"{run.cached_tokens} tokens reused" + ("" if was_restored else " (too few to tell)")
        passed.append(_report(was_restored and not gap, f"restored from {tier}: {result}; {evidence}"))
    return passed


def _report(has_passed: bool, result: str) -> bool:
    print("ok  " if has_passed else "FAIL", result, flush=True)
    return has_passed


def _check_prediction(model: "ModelMetadata", engine: "Engine") -> bool:
    if model.has_random_weights:
        print("skip prediction: the model has the tag random-weights", flush=True)
        return True
    bits, bar = predict_story(engine)
    result = (
        f"prediction: {bits:.1f} bits a token on a simple story; "
        f"any below {bar:.1f} show that it reads the context"
    )
    if bits >= bar:
        result += (
            "\n     The weights seem damaged or wrongly converted. A model that was never trained says so by "
            "the tag\n     random-weights, under `tags` in its README.md or in a GGUF file's general.tags."
        )
    return _report(bits < bar, result)


def predict_story(engine: "Engine") -> Prediction:
    """Scores the story as plain text and as a reply, and returns the better: some models know only chats."""
    plain = engine.score(STORY).prompt_logprobs[1:]  # A BOS would get the first token scored.
    predictions = [_measure(plain)]
    messages = [{"role": "user", "content": STORY_REQUEST}, {"role": "assistant", "content": STORY}]
    with contextlib.suppress(RequestError):  # A base model has no chat template.
        chat = engine.chat(messages, continue_final_message=True, max_tokens=0, prompt_logprobs=0)
        predictions.append(_measure(chat.prompt_logprobs[-len(plain) :]))
    return min(predictions)


def _measure(scored: Sequence["TokenLogprob"]) -> Prediction:
    counts = Counter(each.token for each in scored)
    return Prediction(
        bits=-sum(each.logprob for each in scored) / math.log(2) / len(scored),
        bits_without_context=-sum(n * math.log2(n / len(scored)) for n in counts.values()) / len(scored),
    )


def _prompts(model: "ModelMetadata", context: int) -> list[list[int]]:
    """Returns a prompt, its repeat, an extension and a fork. Each is longer than a sliding window."""
    longest = context - EXTENSION_TOKENS - REQUEST["max_tokens"]
    length = max(2 * FORK_TOKENS, min(max(PROMPT_TOKENS, model.window_tokens + PAST_WINDOW_TOKENS), longest))
    ids = np.random.default_rng(0).integers(100, min(model.vocab_size, 20000), length + 100)
    base = ids.tolist()
    fork = base[: length - FORK_TOKENS] + base[-FORK_TOKENS:]
    return [base[:length], base[:length], base[: length + EXTENSION_TOKENS], fork]


def _difference(first: "Completion", second: "Completion") -> float:
    """Returns the largest gap in log-probabilities, up to the first token on which the two differ."""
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
    tokens = torch.tensor([prompt + list(ours.tokens[:-1])])
    with torch.no_grad():
        logits = model(tokens, logits_to_keep=len(ours.tokens)).logits[0]
    rows = zip(logits.log_softmax(dim=-1), ours.logprobs, strict=True)
    return max(abs(float(row[token]) - value) for row, entry in rows for token, value in entry.top)
