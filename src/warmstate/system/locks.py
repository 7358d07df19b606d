"""These locks work between processes, and each is released when its process ends in any way.

Linux and macOS use `flock` on the file or folder itself, which every release must see. filelock can neither
lock a folder nor share a lock, so only Windows uses it, on a file inside the folder. Windows needs no lock to
keep an open file from deletion.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

LOCK_FILE = "warmstate.lock"  # Only Windows has this file.

if sys.platform == "win32":
    import filelock

    def locked_folder(folder: Path, wait: bool = True) -> contextlib.AbstractContextManager[object]:
        lock = filelock.FileLock(folder / LOCK_FILE, thread_local=False)  # Another thread may release it.
        try:
            return lock.acquire(blocking=wait)
        except filelock.Timeout:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None

    def mark_in_use(file: BinaryIO) -> None:
        """Windows already protects a file that is open."""

    def locked_for_removal(path: Path) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

else:
    import fcntl

    def locked_folder(folder: Path, wait: bool = True) -> contextlib.AbstractContextManager[None]:
        """If `wait` is false and another has the lock, this raises BlockingIOError."""
        return _locked(folder, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)

    def mark_in_use(file: BinaryIO) -> None:
        """Protects the file from `locked_for_removal` until it is closed."""
        fcntl.flock(file, fcntl.LOCK_SH)

    def locked_for_removal(path: Path) -> contextlib.AbstractContextManager[None]:
        """If the file is in use, either this or its removal raises OSError."""
        return _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB)

    @contextlib.contextmanager
    def _locked(path: Path, operation: int) -> Iterator[None]:
        handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)  # NFS needs write access.
        try:
            fcntl.flock(handle, operation)
            yield
        finally:
            os.close(handle)
