"""The executor's background threads are daemons, which go on working while the interpreter exits.

The standard ThreadPoolExecutor refuses work by then, which is just when an engine that was never closed
finishes its step and writes its cache to disk.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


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

    def shutdown(self) -> None:
        """Waits for what was submitted."""
        for _ in self._threads:
            self._calls.put(None)
        while self._threads:
            self._threads.pop().join()

    def _work(self) -> None:
        while call := self._calls.get():
            future, function = call
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            del call, future, function  # Otherwise an idle thread would keep its last call's data alive.
