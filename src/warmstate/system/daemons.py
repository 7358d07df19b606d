"""A pool of daemon threads.

The standard ThreadPoolExecutor refuses work once the interpreter begins to exit, which is just when an
engine that was never closed finishes its step and flushes its cache.
"""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

log = logging.getLogger("warmstate")

T = TypeVar("T")


def resolve(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)


def _log_failure(future: Future[Any]) -> None:
    if error := future.exception():
        log.error("work in the background failed", exc_info=error)


class DaemonPool:
    def __init__(self, count: int, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, lambda: function(*arguments)))
        return future

    def start(self, function: Callable[..., object], *arguments: Any) -> None:
        """For work whose result nobody reads. A failure is logged."""
        self.submit(function, *arguments).add_done_callback(_log_failure)

    def shutdown(self) -> None:
        """Waits for what was submitted."""
        for _ in self._threads:
            self._calls.put(None)
        while self._threads:
            self._threads.pop().join()

    def _work(self) -> None:
        while call := self._calls.get():
            resolve(*call)
            del call  # or an idle thread would keep its last call's arguments alive
