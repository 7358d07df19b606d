"""This module sets up a process's signals, its terminal and its threads' stacks."""

import io
import signal
import sys
import threading

STACK_BYTES = 8 << 20  # Linux has this. Python's threads get 16 MiB on macOS, but only 2 to 4 on Windows.
# While one thread renders a prompt, another that relays tokens waits so long for the GIL each time.
SWITCH_SECONDS = 0.0001

if sys.platform == "win32":
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
    END_OF_INPUT_KEY = "Ctrl-Z"
else:
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
    END_OF_INPUT_KEY = "Ctrl-D"


def prepare_for_command() -> None:
    """Changes settings of the whole process, which a command may do but the library must not."""
    sys.setswitchinterval(SWITCH_SECONDS)
    if sys.platform == "win32":
        threading.stack_size(STACK_BYTES)
        # A file or a pipe would get the local code page, which lacks most characters.
        for stream in (sys.__stdin__, sys.__stdout__, sys.__stderr__):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
