"""A worker and the scheduler that owns its memory. They start, and are replaced, together."""

import logging
from collections.abc import Callable
from pathlib import Path

from warmstate.cache import CacheSpec, PrefixCache
from warmstate.engine.jobs import Limits
from warmstate.engine.options import EngineOptions
from warmstate.errors import ModelError
from warmstate.scheduler.disk import DiskTier
from warmstate.scheduler.scheduler import Scheduler
from warmstate.sizes import available_cores, available_memory, format_size, parse_size
from warmstate.storage.folder import CacheFolder
from warmstate.worker.process import WorkerProcess
from warmstate.worker.protocol import ModelInfo, PoolSetup, Worker, WorkerSetup

log = logging.getLogger("warmstate")

MAIN_MEMORY_SHARE = 1 / 3  # of what is available once the weights are loaded
DEVICE_MEMORY_SHARE = 0.35  # the torch backend reserves KV and states separately, so up to twice this
MIN_DEFAULT_TOKENS = 4096


class Runtime:
    def __init__(self, folder: Path, options: EngineOptions, isolated: bool) -> None:
        self._options, self._isolated = options, isolated
        threads = options.threads or available_cores()
        self._setup = WorkerSetup(
            folder,
            threads,
            options.kv_dtype,
            options.quantize,
            options.backend,
            options.device,
            options.progress,
        )
        self._disk = CacheFolder(Path(options.cache_dir).expanduser()) if options.cache_dir else None
        self._spec: CacheSpec | None = None
        self._worker: Worker | None = None
        self.scheduler: Scheduler
        self.limits: Limits

    @property
    def worker(self) -> Worker:
        assert self._worker is not None
        return self._worker

    def start(self, known_tokens: Callable[[], int]) -> None:
        """Also a restart, with an empty memory cache. `known_tokens` is called while the worker loads."""
        options = self._options
        if self._worker:
            self._worker.close()
        self._worker = self._new_worker()
        tokens = known_tokens()
        info = self._worker.load()
        spec = self._spec = self._spec or self._plan_memory(info)
        files = self._disk.files if self._disk else None
        self._worker.allocate(
            PoolSetup(spec.page_size, spec.extent_tokens, spec.max_extents, spec.max_slots, tokens, files)
        )
        cache, disk = PrefixCache(spec, enabled=options.prefix_cache), None
        if self._disk:
            disk = DiskTier(cache, self._disk.tidy(info.fingerprint, parse_size(options.cache_disk)))
        self.scheduler = Scheduler(cache, options.step_tokens, options.max_running, disk)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
        if self._disk:
            self._disk.close()

    def _new_worker(self) -> Worker:
        if self._isolated:
            return WorkerProcess(self._setup)
        from warmstate.worker.runner import Runner  # only this way does this process load Numba

        return Runner(self._setup)

    def _plan_memory(self, info: ModelInfo) -> CacheSpec:
        options = self._options
        if options.cache_memory is not None:
            budget = parse_size(options.cache_memory)
        elif info.free_device_bytes is not None:
            budget = int(DEVICE_MEMORY_SHARE * info.free_device_bytes)
        else:
            # Mapped weights still count as available, since the system could drop them.
            least = (
                2 * info.state_bytes + max(MIN_DEFAULT_TOKENS, options.page_size) * info.kv_bytes_per_token
            )
            budget = max(least, int(MAIN_MEMORY_SHARE * (available_memory() - info.weight_bytes)))
        try:
            spec = CacheSpec(info.kv_bytes_per_token, info.state_bytes, budget, options.page_size)
        except ValueError as error:
            raise ModelError(str(error)) from error
        length = min(options.max_model_len or info.context_length, info.context_length)
        if length < (options.max_model_len or 0):
            log.warning("the model's context is %d tokens, so the limit is lowered to that", length)
        if length > spec.max_tokens:
            log.warning(
                "a cache budget of %s cannot hold a context of %d tokens: max-model-len is lowered to %d",
                format_size(budget), length, spec.max_tokens,
            )  # fmt: skip
        self.limits = Limits(min(length, spec.max_tokens), info.vocab_size)
        log.info(
            "cache budget %s, context %d tokens, %d threads",
            format_size(budget),
            self.limits.max_model_len,
            self._setup.threads,
        )
        return spec
