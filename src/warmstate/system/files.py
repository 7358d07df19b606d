"""This module opens, reads and replaces files in the same way on every system."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from warmstate.system.locks import mark_in_use

if sys.platform == "win32":
    from warmstate.system import win32

MAX_READ_BYTES = 1 << 30  # No system takes much more in one call.
REPLACE_PAUSES_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0)


def open_binary(path: Path, flags: int) -> int:
    """Calls `os.open` so that line ends are not translated, and a new file is private to its user."""
    if sys.platform == "win32":
        flags |= os.O_BINARY
    return os.open(path, flags, 0o600)


def read_at(file: int, buffer: memoryview, offset: int) -> int:
    """Fills the buffer, unless the file ends first, and returns the count. Threads may call it at once."""
    if not buffer.nbytes:
        return 0
    buffer = buffer.cast("B")
    done = 0
    while done < len(buffer):
        part = buffer[done : done + MAX_READ_BYTES]
        if sys.platform == "win32":
            count = win32.read_at(file, part, offset + done)
        else:
            count = os.preadv(file, [part], offset + done)
        if not count:
            break
        done += count
    return done


def change_time(file: int) -> int:
    """Returns when the file or its metadata last changed. Unlike the mtime, no copy can set this back."""
    if sys.platform == "win32":  # There, st_ctime is the time of creation.
        return win32.change_time(file)
    return os.fstat(file).st_ctime_ns


def replace_file(source: Path, target: Path) -> None:
    """Replaces atomically. Windows refuses while either is open, as in a virus scanner, so it retries."""
    if sys.platform == "win32":
        for pause in REPLACE_PAUSES_SECONDS:
            with contextlib.suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(pause)
    return os.replace(source, target)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that gets its name once it is whole. Until then it has none on Linux, or is .partial.

    There is no fsync, so the content needs a checksum.
    """
    partial = path.with_suffix(".partial")
    handle = None
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # Not every file system has nameless files.
            handle = open_binary(path.parent, os.O_TMPFILE | os.O_RDWR)
    is_nameless = handle is not None
    if handle is None:
        handle = open_binary(partial, os.O_CREAT | os.O_TRUNC | os.O_RDWR)
    try:
        with open(handle, "wb") as file:
            mark_in_use(file)
            yield file
            file.flush()
            if is_nameless:
                # Python follows the link only if given a folder's descriptor, which an absolute path ignores.
                os.link(f"/proc/self/fd/{handle}", path, src_dir_fd=handle)
            else:
                if sys.platform == "win32":
                    file.close()
                replace_file(partial, path)
    finally:
        partial.unlink(missing_ok=True)
