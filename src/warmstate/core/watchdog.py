"""Tells a frozen worker from a slow one: a slow one keeps finishing kernel tasks."""

import contextlib
import threading
import time
from collections.abc import Callable

from warmstate.system.children import Connection
from warmstate.system.progress import Stage, announce

BEAT_SECONDS = 1.0


class Heartbeat:
    """Runs in the worker, and beats only if `progress` has changed. A beat names the stage of loading."""

    def __init__(self, connection: Connection, stage: Stage) -> None:
        # Loading may wait long for another process's packing, so until then being alive is enough.
        self.progress: Callable[[], object] = time.monotonic
        self._stage = stage
        self._connection = connection

    def run(self) -> None:
        """Returns when the other end's process is gone."""
        reported = None
        with contextlib.suppress(OSError):
            while not self._connection.poll(BEAT_SECONDS):  # Nothing is ever sent this way.
                if (progress := self.progress()) != reported:
                    self._connection.send_bytes(self._stage.text.encode())
                    reported = progress


class Watchdog:
    """Runs in the server, and calls `on_frozen` when the beats stop. Its thread ends with the worker."""

    def __init__(self, connection: Connection, limit_seconds: int, on_frozen: Callable[[], None]) -> None:
        self.limit_seconds = limit_seconds
        self.found_frozen = False
        self._connection = connection
        self._on_frozen = on_frozen
        threading.Thread(target=self._watch, name="warmstate-watchdog", daemon=True).start()

    def _watch(self) -> None:
        # Waits are counted, and no clock is read, so a suspended machine or process group is not blamed.
        silent_seconds = 0.0
        with self._connection, contextlib.suppress(EOFError, OSError):
            while not self.found_frozen:
                if self._connection.poll(BEAT_SECONDS):
                    if stage := self._connection.recv_bytes():
                        announce(stage.decode())
                    silent_seconds = 0.0
                else:
                    silent_seconds += BEAT_SECONDS
                    self.found_frozen = silent_seconds >= self.limit_seconds
            self._on_frozen()
