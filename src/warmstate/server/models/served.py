"""A served model is one that the server was given. It may be loaded and unloaded any number of times."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module

from warmstate.api.options import EngineOptions
from warmstate.cache.disk.shares import Share
from warmstate.core.backend_choice import locate_model, open_model
from warmstate.core.client import CoreClient
from warmstate.core.launcher import Sharing
from warmstate.core.messages import Status
from warmstate.core.service import Limits, Service
from warmstate.frontend.tokenizer_bundle import TokenizerBundle
from warmstate.models.hub.locate import Location
from warmstate.models.model import ModelMetadata
from warmstate.server.models.budgets import Needs, estimate_needs
from warmstate.server.models.description import Description
from warmstate.server.models.loaded import LoadedModel
from warmstate.server.models.settings import ModelSettings

UNLOADED_FIGURES = (
    *("running", "waiting", "pending_prewarms", "checkpoints", "evictable_tokens", "protected_tokens"),
    *("budget_bytes", "used_bytes", "kv_bytes", "checkpoint_bytes", "live_state_bytes", "hidden_branches"),
)

StartReplicas = Callable[[ModelMetadata], Service]


class ServedModel:
    """The methods that read files or wait for a core run on threads. The pool sets the rest of the state."""

    def __init__(self, settings: ModelSettings, start_replicas: StartReplicas | None = None) -> None:
        self.settings = settings
        self.name = settings.names[0]
        self.has_replicas = start_replicas is not None
        self.description = Description()
        self.needs: Needs | None = None  # Only a server with several models estimates them.
        self.cache_bytes = 0  # This is its share of the memory budget. Zero leaves that to its options.
        self.disk: Share | None = None
        self.loaded: LoadedModel | None = None
        self.idle_seconds = settings.idle_seconds
        self.last_used = time.monotonic()
        self._start_replicas = start_replicas
        self._location: Location | None = None
        self._limits: Limits | None = None
        self._disk_bytes = 0
        self._earlier_counts: Counter[str] = Counter()  # These come from cores that were unloaded.

    @property
    def context_length(self) -> int:
        """Returns the context length. Until the model has been loaded once, this is an estimate."""
        if self._limits:
            return self._limits.max_model_len
        length, entries = self.description.context_length, self.needs and self.needs.entries
        if entries:
            length = min(
                length, (self.cache_bytes - 2 * entries.checkpoint_bytes) // entries.kv_bytes_per_token
            )
        return max(0, length)

    @property
    def sees(self) -> bool:
        return bool(self._limits.vision if self._limits else self.needs and self.needs.sees)

    @property
    def memory_bytes(self) -> int:
        """Returns how much memory it may take once its cache is full."""
        return (self.needs.fixed_bytes if self.needs else 0) + self.cache_bytes

    def inspect(self, memory_bytes: int) -> Needs:
        """Finds the model and checks its files, without loading it."""
        options = self.settings.options
        model = self._open(options)
        # The pool divides the budget later, and the whole of it may well be too much for one model.
        alone = (
            options if "cache_memory" in self.settings.own_options else replace(options, cache_memory=None)
        )
        return estimate_needs(model, alone, self.description.file_bytes, memory_bytes)

    def load(self, sharing: Sharing) -> LoadedModel:
        options = self.settings.options
        options = replace(options, cache_memory=self.cache_bytes or options.cache_memory)
        model = self._open(options)
        service: Service
        if self._start_replicas:
            bundle, service = TokenizerBundle(model), self._start_replicas(model)
        else:
            # The web framework is slow to import, and the first line of progress should not wait for it.
            import_app = partial(import_module, "warmstate.server.app")
            service = CoreClient(model, options, isolated=True, meanwhile=import_app, sharing=sharing)
            bundle = service.bundle
        self._limits = service.limits
        return LoadedModel(model, service, bundle, options, self.settings.defaults)

    def unload(self, loaded: LoadedModel) -> None:
        earlier = self._earlier_counts
        self._earlier_counts = earlier + Counter(loaded.service.snapshot()["counts"])  # No metric may dip.
        loaded.unload()
        last = loaded.service.snapshot()
        self._earlier_counts = earlier + Counter(last["counts"])
        self._disk_bytes = last.get("disk_bytes", 0)
        self.close_share(last["counts"].get("disk_written_bytes", 0))

    def close_share(self, written_bytes: int = 0) -> None:
        if self.disk and self.disk.is_open:
            self.disk.owner.close(self.disk, self._disk_bytes, written_bytes)

    def snapshot(self) -> Status:
        """Returns the status as of the last step. The counts go on from those of earlier loads."""
        loaded = self.loaded
        status: Status = (
            loaded.service.snapshot() if loaded else unloaded_status() | {"disk_bytes": self._disk_bytes}
        )
        return status | {
            "loaded": bool(loaded),
            "counts": dict(self._earlier_counts + Counter(status["counts"])),
        }

    def seconds_until_unloaded(self) -> float:
        if self.has_replicas:
            return math.inf
        return max(0.0, self.last_used + self.idle_seconds - time.monotonic())

    def _open(self, options: EngineOptions) -> ModelMetadata:
        """The name is looked up once, so that no later load waits for the hub or takes a new revision."""
        self._location = self._location or locate_model(self.settings.source, options)
        model = open_model(self._location, options)
        self.description = Description.of(model, options)
        return model


def unloaded_status() -> Status:
    return dict.fromkeys(UNLOADED_FIGURES, 0) | {"counts": {}, "tree": []}
