"""The cores of one server take turns on the processors, since a step's threads spin while they wait."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path

from warmstate.system.locks import locked_folder

# A core keeps its turn for this share of the time that it waited, so that short steps still get somewhere
# between another model's long ones.
HELD_SHARE = 1 / 3
MAX_HELD_SECONDS = 1.0
QUEUE = "queue"


class Turns:
    """A turn is the lock on a folder, so it ends with a core that dies. Without a folder, no core waits."""

    def __init__(self, folder: Path | None) -> None:
        self.is_waiting = False
        self._folder = folder
        self._held = ExitStack()
        self._held_until = 0.0

    def take(self) -> None:
        """Waits for a turn, unless this core's turn is not over yet."""
        started = time.monotonic()
        if self._folder is None or started < self._held_until:
            return
        self.give_up()
        self.is_waiting = True
        # Whoever waits holds the second lock, so the core that has just run cannot go again before it.
        # If the folder has been removed, the cores only run more slowly.
        with suppress(OSError):
            (self._folder / QUEUE).mkdir(exist_ok=True)
            with locked_folder(self._folder / QUEUE):
                self._held.enter_context(locked_folder(self._folder))
        self.is_waiting = False
        now = time.monotonic()
        self._held_until = now + min(HELD_SHARE * (now - started), MAX_HELD_SECONDS)

    def give_up(self) -> None:
        self._held.close()
        self._held_until = 0.0
