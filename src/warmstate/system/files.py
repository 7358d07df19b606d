"""Opening, reading and replacing files, and where a user's are kept."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

from warmstate.system.locks import mark_in_use

if sys.platform == "win32":
    from warmstate.system import win32

MAX_READ_BYTES = 1 << 30  # no system takes much more in one call
REPLACE_PAUSES_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0)


def user_cache_folder(name: str) -> Path:
    """The system's usual place, unless one is chosen or exists where Linux has it."""
    chosen = os.environ.get("XDG_CACHE_HOME")
    as_on_linux = Path(chosen or Path.home() / ".cache") / name
    if chosen or os.path.isdir(as_on_linux):
        return as_on_linux
    return platformdirs.user_cache_path(name, appauthor=False)


def open_binary(path: Path, flags: int) -> int:
    """`os.open`, with no changes to line ends. A new file is private to its user."""
    if sys.platform == "win32":
        flags |= os.O_BINARY
    return os.open(path, flags, 0o600)


def read_at(file: int, buffer: memoryview, offset: int) -> int:
    """Several threads may call it at once. Returns the bytes read: too few only at the file's end."""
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
    """When anything about it last changed. Unlike the time of writing, no copy sets it back."""
    if sys.platform == "win32":  # where st_ctime is the time of creation
        return win32.change_time(file)
    return os.fstat(file).st_ctime_ns


def replace_file(source: Path, target: Path) -> None:
    """Atomic. Windows refuses while either is open, as in a virus scanner, so there it waits a little."""
    if sys.platform == "win32":
        for pause in REPLACE_PAUSES_SECONDS:
            with contextlib.suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(pause)
    return os.replace(source, target)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """It gets its name only once it is whole. Until then it has none on Linux, or ends in .partial.

    There is no fsync, so the content needs a checksum.
    """
    partial = path.with_suffix(".partial")
    handle = _open_nameless(path.parent)
    is_nameless = handle is not None
    if handle is None:
        handle = open_binary(partial, os.O_CREAT | os.O_TRUNC | os.O_RDWR)
    try:
        with open(handle, "wb") as file:
            mark_in_use(file)
            yield file
            file.flush()
            if is_nameless:
                # Only with a folder's descriptor does Python follow the link. An absolute path ignores it.
                os.link(f"/proc/self/fd/{handle}", path, src_dir_fd=handle)
            else:
                if sys.platform == "win32":
                    file.close()
                replace_file(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> int | None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # not every file system can
            return open_binary(folder, os.O_TMPFILE | os.O_RDWR)
    return None
