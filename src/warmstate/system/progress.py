"""This module shows progress on a terminal or in a log file, and reports the stage of loading."""

import logging
import sys
import time
from typing import Any, Self, TextIO

from tqdm import std, tqdm

LINE_SECONDS = 10.0

# Stages travel as log records, so that whoever loads need not know who listens.
stages = logging.getLogger("warmstate.stage")


class Stage(logging.Handler):
    """While this is entered, its `text` is the stage that this process last announced."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text

    def emit(self, record: logging.LogRecord) -> None:
        self.text = record.getMessage()

    def __enter__(self) -> Self:
        stages.setLevel(logging.DEBUG)
        stages.propagate = False
        stages.addHandler(self)
        return self

    def __exit__(self, *exception: object) -> None:
        stages.removeHandler(self)


def announce(stage: str) -> None:
    if stages.handlers:
        stages.debug(stage)


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """Outside a terminal, this bar writes a whole line now and then. Even if hidden, it announces a stage."""

    def __init__(self, *arguments: Any, shown: bool = True, **options: Any) -> None:
        is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        self._writes_lines = not (shown and sys.stderr and (sys.stderr.isatty() or is_notebook))
        if self._writes_lines:
            lines = _Lines(sys.stderr if shown else None, options.get("delay", 0))
            options |= {"file": lines, "position": 0, "miniters": 1, "mininterval": min(1, LINE_SECONDS)}
        super().__init__(*arguments, **options)

    def __str__(self) -> str:
        if not self._writes_lines:
            return super().__str__()
        form = "{n_fmt}{unit}"
        if self.total:
            form = "{percentage:.0f}%, {n_fmt} of {total_fmt}{unit}"
            if 0 < self.n < self.total:
                form += ", {remaining} left"
        figures: dict[str, Any] = {**self.format_dict, "bar_format": "{desc}: " + form, "ncols": None}
        return self.format_meter(**figures)

    def update(self, n: float | None = 1) -> bool | None:
        was_drawn = super().update(n or 0)
        if stages.handlers and not self.disable:
            announce(f"{self.desc}, {self.n / self.total:.0%}" if self.total else self.desc)
        return was_drawn


# tqdm's own lock adds a semaphore, and on macOS a process that warns of it when the worker is killed.
ProgressBar.set_lock(std.TqdmDefaultWriteLock.th_lock)  # type: ignore[attr-defined]


def byte_bar(stage: str, total_bytes: int, shown: bool) -> ProgressBar:
    """Returns a bar that counts bytes. It appears only if the work takes more than a second."""
    return ProgressBar(total=total_bytes, desc=stage, unit="B", unit_scale=True, shown=shown, delay=1)


class _Lines:
    """tqdm can only redraw a line, so this takes its output and prints a line of it now and then."""

    def __init__(self, stream: TextIO | None, silent_seconds: float) -> None:
        self._stream = stream
        self._last = ""
        self._silent_until = time.monotonic() + silent_seconds

    def write(self, text: str) -> None:
        line = text.strip()
        if self._stream and line and line != self._last and time.monotonic() >= self._silent_until:
            print(line, file=self._stream, flush=True)
            self._last = line
            self._silent_until = time.monotonic() + LINE_SECONDS

    def flush(self) -> None:
        pass
