"""Child processes that run a module of ours, and the pipes to them."""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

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
    """Returns our ends of so many two-way pipes. Its own session keeps the terminal's signals from it."""
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(pipes)), strict=True)
    handles = [end.fileno() for end in theirs]
    # -P keeps the current folder off the import path.
    command = ["-P", "-m", module, ",".join(map(str, handles)), *arguments]
    try:
        return _start_python(command, handles, {**os.environ, **(variables or {})}, own_session), list(ours)
    finally:
        for end in theirs:
            end.close()


def connect_to_parent() -> tuple[list[Connection], list[str]]:
    """In the child: its ends of the pipes, and its arguments."""
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)  # unlike Ctrl-C, it reaches every process group
        msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)  # or a crash would wait for a click
    handles, *arguments = sys.argv[1:]
    return [Connection(int(handle)) for handle in handles.split(",")], arguments


def _start_python(
    command: list[str], handles: list[int], variables: dict[str, str], own_session: bool
) -> subprocess.Popen[bytes]:
    if sys.platform == "win32":
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        # A virtual environment's python.exe only starts the real one, and we must measure and kill that.
        python = getattr(sys, "_base_executable", sys.executable)
        if python != sys.executable:
            variables = variables | {"__PYVENV_LAUNCHER__": sys.executable}
        return subprocess.Popen(
            [python, *command],
            stdin=subprocess.DEVNULL,
            env=variables,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )
    return subprocess.Popen(
        [sys.executable, *command],
        stdin=subprocess.DEVNULL,
        env=variables,
        pass_fds=handles,
        start_new_session=own_session,
    )
