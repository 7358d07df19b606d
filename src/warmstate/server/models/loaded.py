"""A loaded model has its core and its frontend. Unloading it gives back the memory of both."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from warmstate.api.options import EngineOptions
from warmstate.api.results import Completion
from warmstate.core.service import Service
from warmstate.errors import EngineError
from warmstate.frontend.frontend import Frontend
from warmstate.frontend.generation import Defaults
from warmstate.frontend.grammar.process import GrammarProcess
from warmstate.frontend.pooling import PoolingFrontend
from warmstate.frontend.reply import Reply
from warmstate.frontend.tokenizer_bundle import TokenizerBundle
from warmstate.models.model import Encoder, Model, ModelMetadata
from warmstate.protocols.tokenize import TextRoutes

log = logging.getLogger("warmstate")

MAX_WAITING_PREWARMS = 64  # Each holds a whole conversation, so further ones are skipped.
# Before a model is unloaded, its prewarms get so long, and then its disk writes.
PREWARM_SECONDS, FLUSH_SECONDS = 3.0, 60.0
POLL_SECONDS = 0.02


class LoadedModel:
    def __init__(
        self,
        model: ModelMetadata,
        service: Service,
        bundle: TokenizerBundle,
        options: EngineOptions,
        defaults: Defaults,
    ) -> None:
        """Builds the frontend around a running service, and closes the service if that fails."""
        self.service = service
        try:
            self.frontend = Frontend(service, bundle, options, defaults)
            self.text_routes = TextRoutes(self.frontend)
            self.pooling = None
            if model.pooling and isinstance(model, Model | Encoder):
                self.pooling = PoolingFrontend(self.frontend, model, options)
        except BaseException:
            service.close()
            raise
        self.quick_grammars, self.slow_grammars = GrammarProcess(), GrammarProcess()
        self._background = ThreadPoolExecutor(1, "warmstate-background")
        self._prewarm_places = threading.Semaphore(MAX_WAITING_PREWARMS)
        if pooling := model.pooling:
            log.info("the model %s, with %s pooling", "reranks" if pooling.ranks else "embeds", pooling.kind)
        if model.generates:
            log.info("sampling defaults: %s", model.describe_sampling())
        if model.generates and defaults.sampling:
            overrides = ", ".join(f"{field} {value}" for field, value in defaults.sampling.items())
            log.info("flags override these defaults with %s", overrides)

    def prewarm(self, reply: Reply, completion: Completion) -> None:
        if self._prewarm_places.acquire(blocking=False):
            prewarm = self.in_background("a prewarm", partial(self.frontend.prewarm, reply, completion))
            prewarm.add_done_callback(lambda _: self._prewarm_places.release())

    def in_background(self, what: str, work: Callable[[], object]) -> Future[None]:
        """Queues work that no client waits for, and logs it if it fails."""

        def run() -> None:
            try:
                work()
            except BaseException:  # A panic in Rust is not an Exception.
                log.exception("%s failed", what)

        return self._background.submit(run)

    def erase(self, salt_prefix: str, with_unlabelled: bool) -> None:
        # Earlier replies' prewarms must reach the engine first, or they would refill the cache.
        self._background.submit(lambda: None).result()
        self.frontend.forget(salt_prefix)
        self.service.erase(salt_prefix, with_unlabelled)

    def unload(self) -> None:
        """Leaves on disk where each conversation's next turn will resume, and ends the model's processes."""
        self._background.shutdown()
        deadline = time.monotonic() + PREWARM_SECONDS
        with suppress(EngineError):
            while (
                self.service.ready
                and self.service.status()["pending_prewarms"]
                and time.monotonic() < deadline
            ):
                time.sleep(POLL_SECONDS)
        self.service.close(FLUSH_SECONDS)
        self.quick_grammars.close()
        self.slow_grammars.close()
