"""A scheduler and its worker, and the step that they take together. No threads and no text."""

import time
from collections.abc import Callable
from typing import NamedTuple

from warmstate.core.scheduler.scheduler import Progress, Scheduler
from warmstate.errors import EngineError
from warmstate.executor.setup import Worker

MAX_FAULTS = 8  # steps that fail one after another; by then no request is to blame


class Step(NamedTuple):
    progress: list[Progress]
    worked: bool  # otherwise the next step can wait


class Core:
    def __init__(
        self, scheduler: Scheduler, worker: Worker, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.scheduler = scheduler
        self.worker = worker
        self._clock = clock
        self._faults = 0

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> Step:
        """After an exception, neither the scheduler nor the worker may be used again."""
        plan = self.scheduler.schedule(self._clock())
        result = self.worker.run(plan, meanwhile)
        if result.fault is not None:
            self._faults += 1
            if self._faults > MAX_FAULTS:
                raise EngineError(f"every step fails: {result.fault}")
        elif plan.chunks:
            self._faults = 0
        progress = self.scheduler.commit(result, self._clock())
        return Step(
            progress, worked=bool(result.chunks or plan.images or plan.spare_slots or result.transfers)
        )
