"""Finds out whether llama.cpp is installed, and what it can do, without loading it into this process."""

from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from warmstate.system.children import start_child

# The layout of a saved sequence is llama.cpp's own business, so only this version is used.
VERSION = "0.3.38"
INSTALL_COMMAND = 'pip install ".[llama]"'
PROBE_SECONDS = 60


class Probe(NamedTuple):
    """A probe says whether llama.cpp would run a model on a GPU."""

    has_gpu: bool = False
    problem: str | None = None  # This is why it cannot load the model, or cannot start at all.
    gpu_bytes: int = 0  # The GPUs have so much free memory, apart from main memory.


def what_is_missing() -> str | None:
    """Returns what the user must install, or None if the right version is there."""
    try:
        installed = metadata.version("llama-cpp-python")
    except metadata.PackageNotFoundError:
        return f"the extra `llama` ({INSTALL_COMMAND})"
    if installed.partition("+")[0] != VERSION:
        return f"llama-cpp-python {VERSION}, not {installed} ({INSTALL_COMMAND})"
    return None


def probe(model: Path | None = None) -> Probe:
    """Asks in a child process, since a GPU's driver may crash, and keeps the memory that it takes."""
    child, (connection,) = start_child(f"{__package__}.probe", pipes=1, arguments=[str(model or "")])
    found = Probe(problem="it crashed or hung as it started")
    try:
        with connection, suppress(EOFError, OSError):
            if connection.poll(PROBE_SECONDS):
                found = connection.recv()
    finally:
        child.kill()
        child.wait()
    return found
