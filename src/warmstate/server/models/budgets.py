"""Divides one memory budget and one disk budget among a server's models.

A model's shares do not depend on which others are loaded, so neither does its context length.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from warmstate.api.options import EngineOptions
from warmstate.backends.llama.installation import probe
from warmstate.backends.memory import EntrySizes
from warmstate.cache.disk.folder import default_folder
from warmstate.cache.disk.shares import Share
from warmstate.core.launcher import add_share, open_folder
from warmstate.core.memory_estimate import PROCESS_BYTES, check_fit, uses_main_memory
from warmstate.executor.setup import CACHE_SHARE
from warmstate.models.model import Encoder, Model, ModelMetadata
from warmstate.server.models.settings import ModelSettings
from warmstate.system.sizes import available_cores, parse_size

LEAST_LLAMA_CACHE_BYTES = 1 << 30  # Only llama.cpp knows a model's sizes, and only once it is loaded.


@dataclass(frozen=True)
class Needs:
    """These are estimates of what a model would take if it were the only one."""

    fixed_bytes: int = 0  # This covers its weights and its working memory.
    cache_bytes: int = 0
    least_cache_bytes: int = 0
    has_cache: bool = True
    gpu: str | None = None  # A model takes all of its GPU. The empty name stands for any.
    entries: EntrySizes | None = None
    sees: bool = False

    def shares_a_gpu_with(self, other: "Needs") -> bool:
        if self.gpu is None or other.gpu is None:
            return False
        return not (self.gpu and other.gpu and set(self.gpu.split(",")).isdisjoint(other.gpu.split(",")))


def estimate_needs(model: ModelMetadata, options: EngineOptions, file_bytes: int, memory_bytes: int) -> Needs:
    """Refuses a model that would not fit `memory_bytes` even alone."""
    if not isinstance(model, Model | Encoder):
        is_on_cpu = options.n_gpu_layers == 0 or options.device in ("none", "cpu")
        gpus = None if is_on_cpu else probe()
        fixed = PROCESS_BYTES + max(0, file_bytes - (gpus.gpu_bytes if gpus else 0))
        cache = max(LEAST_LLAMA_CACHE_BYTES, int(CACHE_SHARE * (memory_bytes - fixed)))
        gpu = (options.device or "") if gpus and gpus.has_gpu else None
        return Needs(fixed, cache, LEAST_LLAMA_CACHE_BYTES, gpu=gpu)
    fit = check_fit(model, options, options.threads or available_cores(), memory_bytes)
    fixed, sees = fit.weight_bytes + fit.working_bytes, bool(fit.tower)
    if not uses_main_memory(options):  # The GPU's free memory decides the size of its cache.
        return Needs(fixed, gpu=(options.device or "").removeprefix("cuda").removeprefix(":"), sees=sees)
    has_cache = isinstance(model, Model)
    return Needs(fixed, fit.cache_bytes, fit.least_cache_bytes, has_cache, entries=fit.entries, sees=sees)


def cache_share(
    settings: ModelSettings,
    own: Needs,
    others: Sequence[tuple[ModelSettings, Needs]],
    max_loaded: int,
    memory_bytes: int,
) -> int:
    """Returns a model's part of the cache budget, which goes in equal parts to all that fit beside it."""
    given = settings.options.cache_memory
    if not own.has_cache:
        return 0
    if given is not None and "cache_memory" in settings.own_options:
        return parse_size(given)
    sharers = [needs for each, needs in others if needs.has_cache and "cache_memory" not in each.own_options]
    least = [each.fixed_bytes + (0 if given else each.least_cache_bytes) for each in (own, *sharers)]
    totals = accumulate([least[0], *sorted(least[1:])])
    parts = max(1, min(max_loaded, sum(total <= memory_bytes for total in totals)))
    return parse_size(given) // parts if given else max(own.least_cache_bytes, own.cache_bytes // parts)


def share_folders(models: Sequence[ModelSettings]) -> list[Share | None]:
    """Opens the cache folders, and returns each model's share. An unloaded model keeps its share."""
    by_folder: defaultdict[Path, list[int]] = defaultdict(list)
    for number, model in enumerate(models):
        options = model.options
        if options.cache_dir or (options.disk_cache and options.prefix_cache):
            by_folder[Path(options.cache_dir or default_folder()).expanduser().resolve()].append(number)
    shares: list[Share | None] = [None] * len(models)
    for numbers in by_folder.values():
        sharers = [models[number] for number in numbers]
        if folder := open_folder(sharers[0].options):
            for number, model in zip(numbers, sharers, strict=True):
                parts = (_parts(option, model, sharers) for option in ("cache_disk", "cache_disk_rate"))
                shares[number] = add_share(folder, model.names[0], model.options, *parts)
    return shares


def _parts(option: str, model: ModelSettings, sharers: Sequence[ModelSettings]) -> int:
    """Returns how many models divide the model's budget. One that its own table sets is not divided."""
    return 1 if option in model.own_options else sum(option not in each.own_options for each in sharers)
