"""Locks between processes. Each goes with its process, however that ends.

On Linux and macOS they are `flock` on the file or folder itself, which every release has used and must see.
Windows cannot lock a folder, so it locks a file inside. It needs no lock to keep an open file from deletion.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

LOCK_FILE = "warmstate.lock"  # only on Windows

if sys.platform == "win32":
    import filelock

    @contextlib.contextmanager
    def locked_folder(folder: Path, wait: bool = True) -> Iterator[None]:
        lock = filelock.FileLock(folder / LOCK_FILE, thread_local=False)  # another thread may let go
        try:
            lock.acquire(blocking=wait)
        except filelock.Timeout:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
        try:
            yield
        finally:
            lock.release()

    def mark_in_use(file: BinaryIO) -> None:
        """Being open is enough."""

    def locked_for_removal(path: Path) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

else:
    import fcntl

    def locked_folder(folder: Path, wait: bool = True) -> contextlib.AbstractContextManager[None]:
        """Without `wait`, it raises BlockingIOError if another has the lock."""
        return _locked(folder, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)

    def mark_in_use(file: BinaryIO) -> None:
        """Until it is closed."""
        fcntl.flock(file, fcntl.LOCK_SH)

    def locked_for_removal(path: Path) -> contextlib.AbstractContextManager[None]:
        """If the file is in use, either this or its removal raises OSError."""
        return _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB)

    @contextlib.contextmanager
    def _locked(path: Path, operation: int) -> Iterator[None]:
        handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)  # NFS wants that for this lock
        try:
            fcntl.flock(handle, operation)
            yield
        finally:
            os.close(handle)
