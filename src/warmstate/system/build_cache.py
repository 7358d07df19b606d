"""The build cache keeps files that only make a start faster. All of them can be rebuilt."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import platformdirs
import xxhash

from warmstate.errors import WarmstateError
from warmstate.system.locks import LOCK_FILE, locked_folder, locked_for_removal, mark_in_use
from warmstate.system.sizes import parse_size

LIMIT_VARIABLE, DEFAULT_LIMIT = "WARMSTATE_HOME_SIZE", "100GiB"
# Each subfolder has a label, and a pattern for our names, since the home may hold other people's files.
KINDS = {
    "weights": ("packed weights", r"[0-9a-f]{32}\.(packed|partial)"),
    "kernels": ("compiled kernels", r"[0-9a-f]{16}"),
    "ngrams": ("n-gram digest", r"[0-9a-f]{32}\.digest"),
    "digests": ("file digest", r"[0-9a-f]{32}\.digest"),
}
CHECKSUM_FILE = "checksum"


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    model: str
    size_bytes: int
    last_used: float


def home() -> Path:
    """Returns the cache's folder. Linux's default, if it exists, is used on every system."""
    if chosen := os.environ.get("WARMSTATE_HOME"):
        return Path(chosen)
    chosen = os.environ.get("XDG_CACHE_HOME")
    as_on_linux = Path(chosen or Path.home() / ".cache") / "warmstate"
    if chosen or os.path.isdir(as_on_linux):
        return as_on_linux
    return platformdirs.user_cache_path("warmstate", appauthor=False)


def limit_bytes() -> int:
    try:
        return parse_size(os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT)
    except ValueError as error:
        raise WarmstateError(f"{LIMIT_VARIABLE}: {error}") from None


def read_note(path: Path) -> dict[str, str]:
    """Returns the JSON note beside a file. The note's modification time is the file's last use."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(note := json.loads(path.with_suffix(".json").read_bytes()), dict):
            return note
    return {}


def write_note(path: Path, **note: str) -> None:
    with contextlib.suppress(OSError):  # A missing note only makes the next start check more.
        path.with_suffix(".json").write_text(json.dumps(note))


def entries() -> list[Entry]:
    """Returns all that the cache holds, least recently used first."""
    found = []
    for folder, (kind, pattern) in KINDS.items():
        for path in (home() / folder).glob("*"):
            if re.fullmatch(pattern, path.name):
                with contextlib.suppress(OSError):  # Another process may have just removed it.
                    files = [path, *path.rglob("*"), path.with_suffix(".json")]
                    size = sum(file.stat().st_size for file in files if file.is_file())
                    used = (files[-1] if files[-1].exists() else path).stat().st_mtime
                    found.append(Entry(path, kind, str(read_note(path).get("model", "")), size, used))
    return sorted(found, key=lambda entry: entry.last_used)


def shrink(size_bytes: int) -> int:
    """Removes what killed runs left, and what was used longest ago. Returns the bytes that stay."""
    found = entries()
    total = sum(entry.size_bytes for entry in found)
    for entry in sorted(found, key=lambda entry: entry.path.suffix != ".partial"):
        if (total > size_bytes or entry.path.suffix == ".partial") and _remove(entry.path):
            total -= entry.size_bytes
    return total


def _remove(path: Path) -> bool:
    """Removes an entry unless a running engine uses it, and says whether it did."""
    try:
        with locked_for_removal(path):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
            path.with_suffix(".json").unlink(missing_ok=True)
    except OSError:
        return False
    return True


def open_in_use(path: Path) -> BinaryIO:
    """Opens a file, which `shrink` then leaves alone until it is closed."""
    file = path.open("rb")
    mark_in_use(file)
    return file


@contextlib.contextmanager
def checksummed(folder: Path) -> Iterator[None]:
    """Locks a folder of files without checksums of their own, and empties it if they were changed."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked_folder(folder):
        checksum = folder / CHECKSUM_FILE
        checksum.touch()
        if checksum.read_bytes() != _digest(folder):
            for path in _checked_files(folder):
                path.unlink()
        yield
        checksum.write_bytes(_digest(folder))


def _checked_files(folder: Path) -> list[Path]:
    files = filter(Path.is_file, folder.rglob("*"))
    return sorted(path for path in files if path.name not in (CHECKSUM_FILE, LOCK_FILE))


def _digest(folder: Path) -> bytes:
    files = [(path.name, xxhash.xxh3_128_digest(path.read_bytes())) for path in _checked_files(folder)]
    return xxhash.xxh3_128_hexdigest(repr(files).encode()).encode()
