"""Work that follows a reply, and that no client waits for."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

log = logging.getLogger("warmstate")

MAX_OPTIONAL = 64  # each holds a whole conversation


class Background:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "warmstate-background")
        self._room = threading.Semaphore(MAX_OPTIONAL)

    def submit(self, what: str, function: Callable[[], object]) -> None:
        self._thread.submit(_logging_failure, what, function)

    def offer(self, what: str, function: Callable[[], object]) -> None:
        """For work that may be left out when too much of it is waiting."""
        if self._room.acquire(blocking=False):
            future = self._thread.submit(_logging_failure, what, function)
            future.add_done_callback(lambda _: self._room.release())

    def wait(self) -> None:
        """Until all that was submitted so far is done."""
        self._thread.submit(lambda: None).result()


def _logging_failure(what: str, function: Callable[[], object]) -> None:
    try:
        function()
    except BaseException:  # a panic in Rust is no Exception
        log.exception("%s failed", what)
