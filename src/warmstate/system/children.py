"""This module starts child processes that run a module of ours, with pipes to them."""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

if sys.platform == "win32":
    import msvcrt
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

__all__ = ["Connection", "connect_to_parent", "start_child"]


def start_child(
    module: str,
    pipes: int,
    arguments: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
    own_session: bool = False,
) -> tuple[subprocess.Popen[bytes], list[Connection]]:
    """Returns the child and our ends of its two-way pipes. `own_session` keeps terminal signals away."""
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(pipes)), strict=True)
    handles = [end.fileno() for end in theirs]
    python = sys.executable
    environment = {**os.environ, **(variables or {})}
    options: dict[str, Any] = {"pass_fds": handles, "start_new_session": own_session}
    if sys.platform == "win32":
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        # A virtual environment's python.exe only starts the real one, and we must measure and kill that.
        python = getattr(sys, "_base_executable", sys.executable)
        if python != sys.executable:
            environment["__PYVENV_LAUNCHER__"] = sys.executable
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
        options = {"startupinfo": startup, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    # -P keeps the current folder off the import path.
    command = [python, "-P", "-m", module, ",".join(map(str, handles)), *arguments]
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **options), list(ours)
    finally:
        for end in theirs:
            end.close()


def connect_to_parent() -> tuple[list[Connection], list[str]]:
    """A child calls this to get its ends of the pipes, and its arguments."""
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)  # Unlike Ctrl-C, it reaches every process group.
        msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)  # Otherwise a crash would wait for a click.
    handles, *arguments = sys.argv[1:]
    return [Connection(int(handle)) for handle in handles.split(",")], arguments
