"""Starts workers, plans their memory, and holds the cache folder from one worker to the next."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from warmstate.api.options import EngineOptions
from warmstate.cache import CacheSpec
from warmstate.cache.disk.budget import WriteBudget
from warmstate.cache.disk.folder import (
    DEFAULT_EXPIRY_SECONDS,
    CacheFolder,
    default_folder,
    expire_other_folders,
    spare_bytes,
)
from warmstate.cache.disk.shares import Share, SharedFolder
from warmstate.core.engine_core import CoreSetup, DiskSetup
from warmstate.core.memory_estimate import check_fit
from warmstate.core.messages import Status
from warmstate.core.service import Limits
from warmstate.core.worker import InProcessWorker, Receiver, Worker, WorkerProcess
from warmstate.errors import ModelError, StorageError
from warmstate.executor.setup import ExecutorSetup, ModelInfo, PoolSetup
from warmstate.frontend.tokenizer_bundle import TokenizerBundle
from warmstate.models.image_size import VisionConfig
from warmstate.models.model import Encoder, Model, ModelMetadata
from warmstate.system.progress import announce
from warmstate.system.sizes import available_cores, format_size, parse_size

log = logging.getLogger("warmstate")


class Sharing(NamedTuple):
    """A server hands these to each core that it starts, since they outlast the core or serve several."""

    disk_share: Callable[[], Share | None]  # It is asked for only once the model is known to fit.
    turns: Path | None  # The cores take turns by locking this folder.


def open_folder(options: EngineOptions, subfolder: str = "") -> SharedFolder | None:
    """A folder that the user has named must be usable, but the engine goes on without the default one."""
    if options.cache_dir:
        return SharedFolder(CacheFolder(Path(options.cache_dir).expanduser() / subfolder), math.inf)
    if not (options.disk_cache and options.prefix_cache):
        return None
    expire_other_folders(options.replicas if subfolder else 0)
    try:
        return SharedFolder(CacheFolder(default_folder() / subfolder), DEFAULT_EXPIRY_SECONDS)
    except StorageError as error:
        log.warning("%s; going on without a disk cache", error)
        return None


def add_share(
    folder: SharedFolder, name: str, options: EngineOptions, size_parts: int, rate_parts: int
) -> Share:
    """Gives a model one of so many parts of the size that its options name, and likewise of the rate."""
    rate = None if options.cache_disk_rate is None else parse_size(options.cache_disk_rate)
    return folder.add_share(
        name, parse_size(options.cache_disk) // size_parts, WriteBudget.of(rate, rate_parts)
    )


class Launcher:
    def __init__(
        self,
        model: ModelMetadata,
        options: EngineOptions,
        isolated: bool,
        cache_subfolder: str,
        sharing: Sharing | None,
    ) -> None:
        if isinstance(model, Encoder):  # It has no cache, so no option of a cache applies.
            options = replace(options, prefix_cache=False, cache_dir=None, cache_memory=None, page_size=1)
        self._options = options
        self._backend_reason = model.backend_reason
        threads = options.threads or available_cores()
        estimate = check_fit(model, options, threads) if isinstance(model, Model | Encoder) else None
        # llama.cpp ends its process when a check fails, so it never runs in the caller's.
        self._isolated = isolated or not estimate
        self._cache_bytes = estimate.cache_bytes if estimate else parse_size(options.cache_memory or 0)
        self._own_folder = None if sharing else open_folder(options, cache_subfolder)
        self._disk: Share | None = None
        if self._own_folder:
            self._disk = add_share(self._own_folder, model.name, options, options.replicas, options.replicas)
        elif sharing and options.prefix_cache:
            self._disk = sharing.disk_share()
        self._turns = sharing.turns if sharing else None
        self._setup = ExecutorSetup(
            model.name,
            model.path,
            threads,
            options.kv_dtype,
            options.quantize,
            (options.backend if options.uses_torch else "cpu") if estimate else "llama",
            options.device,
            options.progress,
            self._disk.owner.folder.fingerprints() if self._disk else frozenset(),
            mtp_head=bool(estimate and estimate.mtp_head),
            tower=estimate.tower if estimate else None,
            is_encoder=isinstance(model, Encoder),
            options=options,
        )
        self._fingerprints: tuple[str | None, ...] | None = None
        self._spec: CacheSpec | None = None
        self._worker: Worker | None = None
        self.limits: Limits
        log.info("loading %s%s", model.name, f": {estimate.describe()}" if estimate else "")

    def start(self, load_bundle: Callable[[], TokenizerBundle], receive: Receiver) -> tuple[Worker, Status]:
        """Replaces the worker, if there is one. `load_bundle` is called while the new one loads."""
        if self._worker:
            self._worker.close()
        announce("starting the worker")
        worker = self._worker = WorkerProcess(self._setup) if self._isolated else InProcessWorker(self._setup)
        bundle = load_bundle()
        info = worker.load()
        self._check_fingerprint(info)
        if self._spec is None:
            log.info(
                "the %s backend runs on %s, since %s", self._setup.backend, info.device, self._backend_reason
            )
            self._spec = self._plan_memory(info)
            # A later worker must have room for the requests that this one has taken.
            promised = replace(
                self._options, max_model_len=self.limits.max_model_len, cache_memory=self._spec.budget_bytes
            )
            self._setup = replace(self._setup, options=promised)
        spec = self._spec
        disk = self._disk_setup(self._disk, info) if self._disk else None
        known_tokens = bundle.tokenizer.size
        pools = PoolSetup(
            spec.page_size,
            spec.extent_tokens,
            spec.max_extents,
            spec.max_slots,
            known_tokens,
            disk.files if disk else None,
            spec.max_blocks,
        )
        setup = CoreSetup(self._options, spec, pools, disk, bundle, info.limits, self._turns)
        return worker, worker.start(setup, receive)

    def kill(self) -> None:
        """Kills the worker, even one that is still loading. Any thread may call it."""
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
        if self._own_folder:
            self._own_folder.folder.close()

    def _disk_setup(self, share: Share, info: ModelInfo) -> DiskSetup:
        options, folder = self._options, share.owner.folder
        index = share.owner.open(share, info.fingerprint, info.ngram_digest)
        log.info(
            "disk cache in %s: %s of at most %s%s",
            folder.files.parent,
            format_size(index.used_bytes if index.ends else 0),
            format_size(index.limit_bytes),
            "" if options.cache_dir else " (--no-disk-cache turns it off)",
        )
        if spare_bytes(folder.files) <= 0:
            log.warning("that drive is nearly full, so the cache will not grow there until it has room")
        return DiskSetup(folder.files, index, replace(share.write_budget), share.owner.expiry_seconds)

    def _check_fingerprint(self, info: ModelInfo) -> None:
        fingerprints = (info.fingerprint, info.tower_fingerprint, info.ngram_digest)
        if self._fingerprints not in (None, fingerprints):  # Replies would go on with another model.
            raise ModelError(f"{self._setup.name} has changed since it was loaded: start again to use it")
        if self._fingerprints is None and self._disk and info.older_numerics:
            log.warning(
                "running numerics version %d, which wrote this model's cache; to move on, delete %s",
                info.older_numerics, self._disk.owner.folder.files / info.fingerprint,
            )  # fmt: skip
        self._fingerprints = fingerprints

    def _describe_drafts(self, info: ModelInfo) -> str:
        if self._setup.mtp_head:
            return "speculative decoding by prompt lookup and the model's MTP head"
        drafts = self._options.drafts and info.limits.drafts
        return "speculative decoding by prompt lookup" if drafts else "no speculative decoding"

    def _plan_memory(self, info: ModelInfo) -> CacheSpec:
        options = self._options
        budget = self._cache_bytes
        if options.cache_memory is None and info.default_cache_bytes is not None:
            budget = info.default_cache_bytes
        spec = info.sizes.spec(budget, options.page_size)
        length = min(options.max_model_len or info.context_length, info.context_length)
        if length < (options.max_model_len or 0):
            log.warning("the model's context is %d tokens, so the limit is lowered to that", length)
        if length > spec.max_tokens:
            log.warning(
                "a cache budget of %s cannot hold a context of %d tokens: max-model-len is lowered to %d",
                format_size(budget), length, spec.max_tokens,
            )  # fmt: skip
        vision = None
        if (tower := self._setup.tower) and info.tower_fingerprint:
            vision = VisionConfig(tower.sizing, info.tower_fingerprint)
            log.info("images take up to %d tokens, with the tower in %s", tower.sizing.max_tokens, tower.path)
        self.limits = Limits(min(length, spec.max_tokens, info.limits.tokens), info.vocab_size, vision)
        described = f"context {self.limits.max_model_len} tokens, {self._setup.threads} threads"
        if not self._setup.is_encoder:
            described = f"cache budget {format_size(budget)}, {described}, {self._describe_drafts(info)}"
        log.info("%s", described)
        return spec
