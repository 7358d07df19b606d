"""The pool loads the models that requests wait for, in order of arrival, and unloads others to make room.

One model is loaded or unloaded at a time. If a busy model must make room, its new requests wait behind the
older ones of the other model, so no model starves.
"""

import asyncio
import contextlib
import gc
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from warmstate.cache.disk.shares import Share, SharedFolder
from warmstate.core.launcher import Sharing
from warmstate.errors import EngineError, NotFoundError, OverloadedError, WarmstateError, first_line
from warmstate.executor.daemon_pool import DaemonPool
from warmstate.server.models.budgets import Needs, cache_share, share_folders
from warmstate.server.models.loaded import LoadedModel
from warmstate.server.models.served import ServedModel
from warmstate.server.models.settings import bare_name
from warmstate.system.memory import release_free_heap
from warmstate.system.sizes import available_memory

log = logging.getLogger("warmstate")

RETRY_SECONDS = 10.0  # After a failed load, no other model is unloaded for that one for so long.
SHUTTING_DOWN = "the server is shutting down"

T = TypeVar("T")


@dataclass(eq=False)
class Use:
    """A use is one request's claim on a model, which stays loaded from `granted` until the use ends."""

    model: ServedModel
    granted: asyncio.Future[LoadedModel]


class ModelPool:
    """Between `start` and `close`, only the event loop's thread may change the pool."""

    def __init__(self, models: Sequence[ServedModel], max_loaded: int | None) -> None:
        self.models = models
        self.has_several = len(models) > 1
        self._max_loaded = max_loaded or len(models)
        self._memory_bytes = available_memory()
        self._by_name = {bare_name(name): model for model in models for name in model.settings.names}
        self._folders: set[SharedFolder] | None = None
        self._turns = None
        if self.has_several:
            self._turns = tempfile.TemporaryDirectory(prefix="warmstate-", ignore_cleanup_errors=True)
        self._waiting: list[Use] = []  # The oldest comes first.
        self._granted: dict[ServedModel, set[Use]] = {model: set() for model in models}
        self._failures: dict[ServedModel, tuple[float, str]] = {}  # Each has the time of the next try.
        self._inspections: dict[ServedModel, asyncio.Task[None]] = {}
        self._change: asyncio.Task[None] | None = None
        self._loading: ServedModel | None = None
        self._pauses = 0
        # A shutdown waits for no load or download, so these threads are daemons.
        self._threads = DaemonPool(len(models) + 1, "warmstate-models")

    def start(self) -> None:
        """Loads a lone model. Of several, it only checks the files, and fails only if none could load."""
        if not self.has_several:
            (model,) = self.models
            model.loaded, model.last_used = model.load(self._sharing(model)), time.monotonic()
            return
        for model in self.models:
            try:
                model.needs = model.inspect(self._memory_bytes)
            except WarmstateError as error:
                log.error("%s cannot be loaded: %s", model.name, error)
        if not any(model.needs for model in self.models):
            raise WarmstateError("none of the models can be loaded")
        self._open_folders()
        for model in self.models:
            self._give_cache_share(model)

    @property
    def failure(self) -> str | None:
        """Returns why a lone model has stopped for good. Of several, such a model is loaded again."""
        loaded = self.models[0].loaded
        return loaded.service.failure if loaded and not self.has_several else None

    def find(self, name: str | None) -> ServedModel:
        if model := self._by_name.get(bare_name(name or "")):
            return model
        for model in self.models:
            if model.settings.takes_any_name or not self.has_several:
                return model
        problem = f"the model {name[:200]!r} is not served here" if name else "the request names no model"
        names = ", ".join(name for model in self.models for name in model.settings.names)
        raise NotFoundError(f"{problem}; these are served: {names}", "model", "model_not_found")

    def use(self, model: ServedModel, counts_granted: bool = False) -> Use:
        """Queues a claim, which `end` must follow. `counts_granted` is for requests that no core limits."""
        options = model.settings.options
        capacity = options.running_limit + options.max_queue
        if len(self._waiting_for(model)) + counts_granted * len(self._granted[model]) >= capacity:
            raise OverloadedError(f"the queue is full ({capacity} requests): try again shortly")
        retry_time, problem = self._failures.get(model, (0.0, ""))
        if time.monotonic() < retry_time:
            raise EngineError(problem)
        use = Use(model, asyncio.get_running_loop().create_future())
        self._waiting.append(use)
        self.advance()
        return use

    def end(self, use: Use) -> None:
        if use in self._waiting:
            self._waiting.remove(use)
        else:
            self._granted[use.model].discard(use)
        if not self._granted[use.model]:
            use.model.last_used = time.monotonic()
        self.advance()

    def is_busy(self, model: ServedModel) -> bool:
        return bool(self._granted[model])

    def advance(self) -> None:
        """Lets in the requests that can run, and begins the next load or unload."""
        for model in {use.model for use in self._waiting} - self._inspections.keys():
            if self.has_several and not model.needs:
                self._inspections[model] = asyncio.create_task(self._inspect(model))
        can_change = not (self._change or self._pauses)
        unloaded = (use.model for use in self._waiting if not use.model.loaded)
        wanted = next((model for model in unloaded if model not in self._inspections), None)
        victim = self._victim_for(wanted) if wanted and can_change else None
        for model in self._loaded():
            if model is not victim and not self._has_failed(model):
                self._grant(model)
        if can_change and (change := self._next_change(wanted, victim)):
            self._change = asyncio.create_task(self._make(change))

    async def settle(self) -> None:
        """Waits for the load or unload that is under way."""
        if self._change:
            await asyncio.shield(self._change)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """No model is being loaded or unloaded inside this block."""
        self._pauses += 1
        try:
            await self.settle()
            yield
        finally:
            self._pauses -= 1

    def erase(self, salt_prefix: str, with_unlabelled: bool) -> None:
        """Deletes one API key's entries, of every model. It runs on a thread, while the pool is `paused`."""
        for model in self.models:
            if model.loaded:
                model.loaded.erase(salt_prefix, with_unlabelled)
        for folder in self._folders or ():
            folder.erase(salt_prefix, with_unlabelled)

    async def stop(self) -> None:
        """Ends every request, and every model but one that is still loading, which ends with this process."""
        self._pauses += 1
        for model in self.models:
            self._failures[model] = (float("inf"), SHUTTING_DOWN)
            self._refuse(model, SHUTTING_DOWN)
        await asyncio.to_thread(self.close)
        if not self._loading:
            await self.settle()

    def close(self) -> None:
        with ThreadPoolExecutor(len(self.models)) as threads:
            list(threads.map(lambda model: model.loaded and model.loaded.service.close(), self.models))
        if self._turns:
            self._turns.cleanup()

    def _loaded(self) -> list[ServedModel]:
        return [model for model in self.models if model.loaded]

    def _waiting_for(self, model: ServedModel) -> list[Use]:
        return [use for use in self._waiting if use.model is model]

    def _has_failed(self, model: ServedModel) -> bool:
        return bool(self.has_several and model.loaded and model.loaded.service.failure)

    def _open_folders(self) -> None:
        if self._folders is None:
            cached = [each for each in self.models if (each.needs or Needs()).has_cache]
            for model, share in zip(cached, share_folders([each.settings for each in cached]), strict=True):
                model.disk = share
            self._folders = {model.disk.owner for model in cached if model.disk}

    def _sharing(self, model: ServedModel) -> Sharing:
        def disk_share() -> Share | None:
            self._open_folders()
            return model.disk

        is_on_cpu = model.needs and model.needs.gpu is None
        return Sharing(disk_share, Path(self._turns.name) if self._turns and is_on_cpu else None)

    def _give_cache_share(self, model: ServedModel) -> None:
        if model.needs:
            others = [(each.settings, each.needs or Needs()) for each in self.models if each is not model]
            model.cache_bytes = cache_share(
                model.settings, model.needs, others, self._max_loaded, self._memory_bytes
            )

    def _victim_for(self, wanted: ServedModel) -> ServedModel | None:
        """Returns the next model that must make room: the idle one used longest ago, or else a busy one."""
        loaded, needs = self._loaded(), wanted.needs or Needs()
        if rivals := [each for each in loaded if each.needs and each.needs.shares_a_gpu_with(needs)]:
            return rivals[0]
        # Weights and an empty cache count as available memory, and other programs may have taken some.
        room = min(self._memory_bytes - sum(each.memory_bytes for each in loaded), available_memory())
        if len(loaded) < self._max_loaded and wanted.memory_bytes <= room:
            return None
        # A busy model's `last_used` stands still while it takes no requests, so it stays the victim.
        return min(loaded, key=lambda model: (self.is_busy(model), model.last_used), default=None)

    def _next_change(
        self, wanted: ServedModel | None, victim: ServedModel | None
    ) -> Coroutine[Any, Any, None] | None:
        for model in self._loaded():
            if self.is_busy(model):
                continue
            if wanted and model is victim:
                return self._unload(model, f"to make room for {wanted.name}")
            if self._has_failed(model):
                return self._unload(model, "since its worker cannot be restarted")
            if not model.seconds_until_unloaded():
                return self._unload(model, f"after {model.idle_seconds:g} s without a request")
        if wanted and not victim:
            self._loading = wanted
            return self._load(wanted)
        for folder in self._folders if self._folders and self.has_several else ():
            users = (model for model in self._loaded() if model.disk and model.disk.owner is folder)
            open_bytes = sum(model.snapshot().get("disk_bytes", 0) for model in users)
            if folder.is_over_limit(open_bytes):
                return self._on_thread(folder.trim, open_bytes)
        return None

    def _grant(self, model: ServedModel) -> None:
        assert model.loaded is not None
        for use in self._waiting_for(model):
            self._waiting.remove(use)
            self._granted[model].add(use)
            model.last_used = time.monotonic()
            if not use.granted.done():  # Its client may just have left.
                use.granted.set_result(model.loaded)

    def _refuse(self, model: ServedModel, problem: str) -> None:
        for use in self._waiting_for(model):
            self._waiting.remove(use)
            if not use.granted.done():
                use.granted.set_exception(EngineError(problem))

    def _fail(self, model: ServedModel, error: Exception) -> str:
        problem = f"{model.name} cannot be loaded: {first_line(error)}"
        log.error("%s", problem, exc_info=None if isinstance(error, WarmstateError) else error)
        self._refuse(model, problem)
        return problem

    async def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        def run() -> T:
            try:
                return function(*arguments)
            except Exception:
                raise
            except BaseException as panic:  # A panic in Rust is not an Exception, and would end the thread.
                raise RuntimeError(first_line(panic)) from panic

        return await asyncio.shield(asyncio.wrap_future(self._threads.submit(run)))

    async def _make(self, change: Coroutine[Any, Any, None]) -> None:
        try:
            await change
        except Exception:
            log.exception("a model could not be unloaded, or its files trimmed")
        self._change = self._loading = None
        self.advance()

    async def _inspect(self, model: ServedModel) -> None:
        """Checks the files of a model that has failed, so that no other is unloaded for it in vain."""
        try:
            model.needs = await self._on_thread(model.inspect, self._memory_bytes)
            self._give_cache_share(model)
        except Exception as error:
            self._fail(model, error)
        del self._inspections[model]
        self.advance()

    async def _load(self, model: ServedModel) -> None:
        try:
            model.loaded = await self._on_thread(model.load, self._sharing(model))
        except Exception as error:
            model.needs = None
            model.close_share()
            self._failures[model] = time.monotonic() + RETRY_SECONDS, self._fail(model, error)
        else:
            log.info("%s is loaded", model.name)
            model.last_used = time.monotonic()
            self._grant(model)

    def _unload(self, model: ServedModel, reason: str) -> Coroutine[Any, Any, None]:
        """Takes the model from the requests at once, and returns the rest of the work."""
        is_lost = not model.disk and "completion" in model.description.capabilities
        log.info("unloading %s %s%s", model.name, reason, "; with no disk cache, its cache is lost" * is_lost)
        assert model.loaded is not None
        leaving, model.loaded = [model.loaded], None  # The list lets go of it before the collection.
        model.idle_seconds = model.settings.idle_seconds

        def unload() -> None:
            model.unload(leaving.pop())
            gc.unfreeze()  # The tokenizer and the template are in cycles, perhaps among the frozen objects.
            gc.collect()
            gc.freeze()
            release_free_heap()

        return self._on_thread(unload)
