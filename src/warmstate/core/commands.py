"""How other threads get things done on the engine's thread."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from warmstate.errors import EngineError
from warmstate.system.daemons import resolve

T = TypeVar("T")


class Commands:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # re-entrant, since the garbage collector may close an engine
        self._refusal: str | None = None

    def post(self, command: Callable[[], object]) -> None:
        """It may never run, if the engine is ending."""
        self._queue.put(command)

    def require(self, command: Callable[[], object]) -> None:
        """It is sure to run, or else this raises."""
        with self._lock:
            if self._refusal:
                raise EngineError(self._refusal)
            self._queue.put(command)

    def call(self, function: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        self.require(lambda: resolve(answer, function))
        return answer.result()

    def refuse(self, reason: str) -> None:
        """From now on. The first reason stands."""
        with self._lock:
            self._refusal = self._refusal or reason

    def run_pending(self, wait_seconds: float = 0.0) -> None:
        """On the engine's thread. It waits so long for a first command."""
        try:
            if wait_seconds:
                self._queue.get(timeout=wait_seconds)()
            while True:
                self._queue.get_nowait()()
        except queue.Empty:
            return
