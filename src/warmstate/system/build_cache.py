"""Derived files: what is kept between runs only to start sooner. All of it can be rebuilt."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash

from warmstate.errors import WarmstateError
from warmstate.system.files import user_cache_folder
from warmstate.system.locks import LOCK_FILE, locked_folder, locked_for_removal, mark_in_use
from warmstate.system.sizes import parse_size

LIMIT_VARIABLE, DEFAULT_LIMIT = "WARMSTATE_HOME_SIZE", "100GiB"
# By folder: what it holds, and the names that are ours. The home may be a folder with other things in it.
KINDS = {
    "weights": ("packed weights", r"[0-9a-f]{32}\.packed|(tmp\w+|[0-9a-f]{32})\.partial"),
    "kernels": ("compiled kernels", r"[0-9a-f]{16}"),
    "ngrams": ("n-gram digest", r"[0-9a-f]{32}\.digest"),
    "gguf": ("an older release's", r"[0-9a-f]{32}"),
}
SEAL = "checksum"


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    model: str
    size_bytes: int
    last_used: float


def home() -> Path:
    if chosen := os.environ.get("WARMSTATE_HOME"):
        return Path(chosen)
    return user_cache_folder("warmstate")


def limit_bytes() -> int:
    try:
        return parse_size(os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT)
    except ValueError as error:
        raise WarmstateError(f"{LIMIT_VARIABLE}: {error}") from None


def read_note(path: Path) -> dict[str, str]:
    """What is written beside a file. The note's time is the file's last use."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(note := json.loads(path.with_suffix(".json").read_bytes()), dict):
            return note
    return {}


def write_note(path: Path, **note: str) -> None:
    with contextlib.suppress(OSError):  # without it, the next start only checks more
        path.with_suffix(".json").write_text(json.dumps(note))


def entries() -> list[Entry]:
    """Least recently used first."""
    found = []
    for folder, (kind, pattern) in KINDS.items():
        for path in (home() / folder).glob("*"):
            if re.fullmatch(pattern, path.name):
                with contextlib.suppress(OSError):  # another process has just removed it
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
    """Unless a running engine uses it."""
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
    """`shrink` leaves the file alone while it is open."""
    file = path.open("rb")
    mark_in_use(file)
    return file


@contextlib.contextmanager
def sealed(folder: Path) -> Iterator[None]:
    """For files with no checksum of their own. If they are not as they were left, the folder is emptied."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked_folder(folder):
        seal = folder / SEAL
        seal.touch()
        if seal.read_bytes() != _digest(folder):
            for path in _sealed_files(folder):
                path.unlink()
        yield
        seal.write_bytes(_digest(folder))


def _sealed_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name not in (SEAL, LOCK_FILE))


def _digest(folder: Path) -> bytes:
    files = [(path.name, xxhash.xxh3_128_digest(path.read_bytes())) for path in _sealed_files(folder)]
    return xxhash.xxh3_128_hexdigest(repr(files).encode()).encode()
