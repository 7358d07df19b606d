"""Estimates how much memory a model will take, and whether this machine has it."""

import contextlib
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from warmstate.api.options import EngineOptions
from warmstate.backends.llama.installation import probe, what_is_missing
from warmstate.backends.matrix import row_bytes
from warmstate.backends.memory import EntrySizes
from warmstate.backends.support import check_support
from warmstate.core.plan import MAX_STEP_DRAFTS
from warmstate.errors import ModelError
from warmstate.executor.setup import (
    CACHE_SHARE,
    EMBEDDING_CACHE_BYTES,
    LARGEST_IMAGES_AT_ONCE,
    MIN_DEFAULT_TOKENS,
)
from warmstate.models.encoder import ENCODER_TYPES
from warmstate.models.families import family_of
from warmstate.models.families.family import Config
from warmstate.models.hub.choices import quantisation_of
from warmstate.models.hub.projectors import UnwantedError
from warmstate.models.inventory import WeightSizes, has_mtp_head, weight_sizes
from warmstate.models.layers.mtp_head import mtp_memory
from warmstate.models.model import Encoder, Model, read_settings
from warmstate.models.vision_tower import Tower, find_tower, tower_quantisation
from warmstate.system.sizes import available_memory, format_size, parse_size

if TYPE_CHECKING:
    from warmstate.models.hub.download import Download

log = logging.getLogger("warmstate")

PROCESS_BYTES = 512 << 20  # This covers both processes, with the compiler.
VOCABULARY_BYTES = 2048  # Each token costs this in the two processes' tokenizers and in the grammars.
THREAD_BYTES = 24 << 20  # This covers kernel scratch, and what a thread holds while it packs.
ACTIVATION_FLOATS = 32  # Each token of a step needs so many times the hidden size.
ONLY_GGUF = "{reason}, but the llama backend reads only GGUF files, and {name} is not one"
PACKED_BITS = {"BF16": 12, "F16": 16, "F32": 32}
QUANTISED_BITS = {"int8": 8.5, "int4": 4.6}
# Before a download only the files' sizes are known, and those may include a vision tower or an MTP head.
LEAST_SHARE_IN_USE = 0.95


@dataclass(frozen=True)
class MemoryEstimate:
    weight_bytes: int
    working_bytes: int
    cache_bytes: int
    available_bytes: int
    note: str = ""
    mtp_head: bool = False  # The weights include the MTP head.
    tower: Tower | None = None  # They include this tower too.
    least_cache_bytes: int = 0  # No default makes the cache smaller.
    entries: EntrySizes | None = None

    def describe(self) -> str:
        cache = f" and up to {format_size(self.cache_bytes)} of cache" if self.cache_bytes else ""
        return (
            f"{format_size(self.weight_bytes)} of weights, "
            f"{format_size(self.working_bytes)} of working memory{cache}, "
            f"in {format_size(self.available_bytes)} of available memory{self.note}"
        )


def check_fit(
    model: Model | Encoder, options: EngineOptions, threads: int, available: int | None = None
) -> MemoryEstimate:
    """Leaves out the MTP head where memory is short, and then a vision tower that was not named."""
    available = available or available_memory()
    if isinstance(model, Encoder):
        return _fit_encoder(model, options, threads, available)
    _check_backend(model.config, options)
    mmproj = Path(options.mmproj).expanduser().absolute() if options.mmproj else None
    tower = find_tower(model, mmproj, options.image_max_tokens) if options.images == "auto" else None
    heads = [True, False] if options.drafts and has_mtp_head(model) else [False]
    towers = [tower, None] if tower and not mmproj else [tower]
    *preferred, smallest = product(towers, heads)
    for parts in preferred:
        with contextlib.suppress(ModelError):
            estimate = _fit(model, options, threads, available, *parts)
            break
    else:
        estimate = _fit(model, options, threads, available, *smallest)
    if tower and not estimate.tower:
        log.warning(
            "the vision tower is left out, since it does not fit in memory: try a lower --image-max-tokens"
        )
    return estimate


def _fit(
    model: Model, options: EngineOptions, threads: int, available: int, tower: Tower | None, mtp_head: bool
) -> MemoryEstimate:
    memory, in_main_memory = model.memory, uses_main_memory(options)
    sizes = weight_sizes(model, mtp_head)
    token_bytes = memory.kv_bytes_per_token(options.kv_dtype)
    if mtp_head:
        token_bytes += mtp_memory(model).kv_bytes_per_token(options.kv_dtype)
    choices = {
        how: size + (tower.packed_bytes[how] if tower else 0) for how, size in sizes.packed_bytes.items()
    }
    if options.uses_torch:  # Those backends compute in float32 on a CPU.
        choices = {
            options.quantize: 4 * (sizes.values + (tower.values if tower else 0)) if in_main_memory else 0
        }
    weights = choices[options.quantize]
    floats = options.step_tokens * ACTIVATION_FLOATS * model.config.hidden_size
    # Logits are also needed for a step's draft tokens, or for a slice of a prompt that is scored.
    floats += (options.running_limit + MAX_STEP_DRAFTS) * model.config.vocab_size
    floats += MAX_STEP_DRAFTS * memory.journal_floats
    working = PROCESS_BYTES + VOCABULARY_BYTES * model.config.vocab_size + threads * THREAD_BYTES + 4 * floats
    if tower:
        largest = LARGEST_IMAGES_AT_ONCE * tower.sizing.max_tokens
        working += EMBEDDING_CACHE_BYTES + tower.config.working_bytes(largest)

    entries = memory.sizes(options.kv_dtype)._replace(kv_bytes_per_token=token_bytes)
    least = entries.spec(sys.maxsize, options.page_size).least_budget_bytes + MIN_DEFAULT_TOKENS * token_bytes
    cache = max(least, int(CACHE_SHARE * (available - weights - working)))
    if options.cache_memory is not None:
        cache = parse_size(options.cache_memory)
        entries.spec(cache, options.page_size)  # This refuses it early.
    rest = working + min(least, cache)
    if options.memory_check and in_main_memory:
        if weights + rest > available:
            ways = {f"--quantize {how}": size for how, size in choices.items() if how}
            raise _too_large(model.name, weights, rest, available, ways)
        if (room := available - weights - working) < cache:
            log.warning("memory would run out before the cache is full: %s would fit", format_size(room))
    note = "" if options.uses_torch else _widening(sizes)
    return MemoryEstimate(weights, working, cache, available, note, mtp_head, tower, least, entries)


def _fit_encoder(model: Encoder, options: EngineOptions, threads: int, available: int) -> MemoryEstimate:
    weights = weight_sizes(model).packed_bytes[tower_quantisation(options.quantize)]
    config, table = model.config, model.places["token_embd.weight"]
    weights += row_bytes(table.dtype, config.vocab_size * config.hidden_size)
    floats = (options.step_tokens + config.context_length) * ACTIVATION_FLOATS * config.hidden_size
    working = PROCESS_BYTES + VOCABULARY_BYTES * config.vocab_size + threads * THREAD_BYTES + 4 * floats
    if options.memory_check and weights + working > available:
        raise _too_large(model.name, weights, working, available, {})
    return MemoryEstimate(weights, working, 0, available)


def approve_download(options: EngineOptions, download: "Download") -> None:
    """Refuses only what surely cannot run or fit. `check_fit` has the exact sizes afterwards."""
    backend, reason = options.asked_backend
    if download.is_projector:
        if options.images != "auto" or options.mmproj or backend == "llama":
            raise UnwantedError
        return
    if download.folder and backend == "llama":
        raise ModelError(ONLY_GGUF.format(reason=reason, name=download.repository))
    if download.folder:
        settings = read_settings(download.folder / "config.json")
        if settings.get("model_type") in ENCODER_TYPES:  # Encoders are small.
            return
        config = family_of(settings).config.parse(settings)
        _check_backend(config, options)
        stated = str(settings.get("dtype") or settings.get("torch_dtype"))
        dtype = {"float16": "F16", "float32": "F32"}.get(stated, "BF16")
        size = download.size_bytes
        if not config.tie_word_embeddings:  # The embedding stays in its file.
            size -= row_bytes(dtype, config.vocab_size * config.hidden_size)
        if settings.get(
            "quantization_config"
        ):  # Such weights keep about their size, whatever --quantize says.
            weights, ways = float(size), {}
        else:
            weights = _resident_bytes(size, dtype, options.uses_torch, options.quantize)
            ways = {f"--quantize {how}": _resident_bytes(size, dtype, False, how) for how in QUANTISED_BITS}
    else:
        sizes = {download.choice: download.size_bytes} | download.choice_bytes
        ways = {
            name: _resident_bytes(size, quantisation_of(name), options.uses_torch, options.quantize)
            for name, size in sizes.items()
        }
        weights = ways[download.choice]
    available, needed = available_memory(), LEAST_SHARE_IN_USE * weights + PROCESS_BYTES
    if needed > available and not download.folder and backend in (None, "llama") and not what_is_missing():
        available += probe().gpu_bytes
    if options.memory_check and needed > available and uses_main_memory(options):
        raise _too_large(download.repository, weights, PROCESS_BYTES, available, ways)


def _check_backend(config: Config, options: EngineOptions) -> None:
    if options.uses_torch:
        check_support(options.backend, config.needed_ops(), config.memory())


def _resident_bytes(file_bytes: int, dtype: str | None, uses_torch: bool, quantize: str | None) -> float:
    if dtype not in PACKED_BITS:  # A quantised file keeps about its size.
        return file_bytes
    bits = 32 if uses_torch else QUANTISED_BITS.get(quantize or "", PACKED_BITS[dtype])
    return file_bytes / row_bytes(dtype, 8) * bits


def _too_large(name: str, weights: float, rest: int, available: int, ways: Mapping[str, float]) -> ModelError:
    fitting = [f"{way} ({format_size(size)})" for way, size in ways.items() if size + rest <= available]
    if fitting:
        advice = f"These would fit: {', '.join(fitting)}"
    elif available > rest:
        advice = f"A GGUF file of up to {format_size(available - rest)} would fit"
    else:
        advice = "No model would fit"
    return ModelError(
        f"{name} does not fit in memory: it needs {format_size(weights)} for its weights and "
        f"{format_size(rest)} to run, and {format_size(available)} is available. {advice}. "
        "--no-memory-check tries all the same"
    )


def uses_main_memory(options: EngineOptions) -> bool:
    if not options.uses_torch or options.device or not find_spec("torch"):
        return options.device in (None, "cpu")
    import torch

    return not torch.cuda.is_available()


def _widening(sizes: WeightSizes) -> str:
    if not sizes.widened_types:
        return ""
    types = ", ".join(sizes.widened_types)
    return f". Tensors of {types} are widened, with their values kept, by {format_size(sizes.widening_bytes)}"
