"""This module opens a cache folder: it checks the format version, takes the lock and lists the files."""

import contextlib
import hashlib
import logging
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from warmstate.cache.disk.budget import WriteBudget
from warmstate.cache.disk.files import FORMAT_VERSION, PARTIAL_SUFFIX
from warmstate.cache.disk.index import DiskIndex
from warmstate.cache.disk.names import FileName, parse_name
from warmstate.errors import StorageError
from warmstate.system.build_cache import home
from warmstate.system.files import open_binary
from warmstate.system.locks import locked_folder

log = logging.getLogger("warmstate")

LABEL_PREFIX = "ngrams-"  # An empty file with this prefix and a table's digest labels the table's subfolder.
BUDGET_FILE = "write-budget"  # This holds the budget's level in bytes, as of the file's modification time.
DEFAULT_EXPIRY_SECONDS = 14 * 86_400  # An unused entry lasts this long in the default folder.
FLOOR_SHARE, MAX_FLOOR_BYTES = 0.05, 5 << 30  # The cache leaves this share of its drive free.

Filter = Callable[[str], bool]


def default_folder() -> Path:
    return home() / "prefixes"


class CacheFolder:
    """One process at a time may change a folder. Its lock goes with the process, however that ends."""

    def __init__(self, root: Path, create: bool = True, lock: bool = True) -> None:
        self.files = root / f"format-{FORMAT_VERSION}"
        self._lock = contextlib.ExitStack()
        try:
            if create:
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
            found = (re.fullmatch(r"format-(\d+)", name) for name in os.listdir(root))
            newest = max((int(each[1]) for each in found if each), default=0)
            if newest > FORMAT_VERSION:
                raise StorageError(
                    f"{root} holds cache format {newest}, which is newer than this warmstate's "
                    f"format {FORMAT_VERSION}: upgrade, or choose another folder"
                )
            if lock:
                self._lock.enter_context(locked_folder(root, wait=False))
        except BlockingIOError:
            raise StorageError(f"the cache folder {root} is in use by another warmstate process") from None
        except OSError as error:
            raise StorageError(f"cannot use {root} as a cache folder: {error.strerror}") from error
        if create:
            with contextlib.suppress(OSError):  # The first write will say why, and turn writing off.
                self.files.mkdir(mode=0o700, exist_ok=True)

    def listing(self) -> list[tuple[FileName, int]]:
        """Returns the names and sizes of the files that hold data, least recently used first."""
        return [(name, status.st_size) for name, status in self._scan() if not name.kind.is_label]

    def _paths(self, pattern: str, only: Filter | None) -> Iterator[Path]:
        subfolders = (each for each in self.files.glob("*") if only is None or only(each.name))
        return (path for subfolder in subfolders for path in subfolder.glob(pattern))

    def _scan(self, only: Filter | None = None) -> list[tuple[FileName, os.stat_result]]:
        found = []
        for path in self._paths("*", only):
            if name := parse_name(f"{path.parent.name}/{path.name}"):
                with contextlib.suppress(OSError):
                    found.append((name, path.stat()))
        return sorted(found, key=lambda entry: entry[1].st_mtime_ns)

    def fingerprints(self) -> frozenset[str]:
        """Returns the fingerprints of the models that have entries, without listing all their files."""
        return frozenset(model.name for model in self.files.glob("*") if any(model.glob("*.safetensors")))

    def subfolder_for(self, fingerprint: str, ngram_digest: str | None) -> str:
        """Returns the name under which a model's entries are read and written.

        A fingerprint only samples an n-gram table. So the first table to use its subfolder labels it, and
        every other table gets a name that is made from its whole digest.
        """
        if ngram_digest is None:
            return fingerprint
        own = hashlib.sha256(f"{fingerprint} {ngram_digest}".encode()).hexdigest()[:32]
        stored, label = self.fingerprints(), self.files / fingerprint / f"{LABEL_PREFIX}{ngram_digest}"
        if labels := set(label.parent.glob(f"{LABEL_PREFIX}*")):
            return fingerprint if labels == {label} else own
        if own in stored:
            return own
        try:
            label.parent.mkdir(mode=0o700, exist_ok=True)
            label.touch(mode=0o600)
        except OSError as error:
            log.warning("%s is not used, since it cannot be labelled: %s", label.parent, error.strerror)
            return own
        if fingerprint in stored:
            log.warning(
                "%s did not say which n-gram table wrote it, and now belongs to this one; "
                "delete it if you have edited the table since",
                label.parent,
            )
        return fingerprint

    def tidy(
        self, fingerprint: str, limit_bytes: int, expiry_seconds: float = math.inf, only: Filter | None = None
    ) -> DiskIndex:
        """Deletes what is useless, expired or over the limit, and indexes the rest. `only` filters models."""
        found = self._scan(only)
        index = DiskIndex(fingerprint, limit_bytes, ((name, status.st_size) for name, status in found))
        index.ends.update((name, status.st_mtime) for name, status in found if name.is_end)
        removed = index.sweep() + index.expire(used_before=time.time() - expiry_seconds) + index.shrink()
        partial = (str(path.relative_to(self.files)) for path in self._paths(f"*{PARTIAL_SUFFIX}", only))
        delete_files(self.files, [*partial, *(name.path for name in removed)])
        return index

    def resume(self, budget: WriteBudget) -> WriteBudget:
        """Returns the budget with what earlier runs have spent of it."""
        path = self.files.with_name(BUDGET_FILE)
        try:
            level, written_at = int(path.read_bytes()), path.stat().st_mtime
        except (OSError, ValueError):
            return budget
        level_bytes = max(0, min(level, budget.burst_bytes))
        return replace(budget, level_bytes=level_bytes, measured_at=min(written_at, time.time()))

    def close(self) -> None:
        self._lock.close()


def expire_other_folders(replicas: int) -> None:
    """Expires what runs with another number of replicas left in the default folder. A plain run has 0."""
    root = default_folder()
    own = {root / f"replica-{rank}" for rank in range(replicas)} or {root}
    for other in {root, *root.glob("replica-*")} - own:
        with (
            contextlib.suppress(StorageError),
            contextlib.closing(CacheFolder(other, create=False)) as folder,
        ):
            folder.tidy("", sys.maxsize, DEFAULT_EXPIRY_SECONDS)


def spare_bytes(folder: Path) -> float:
    """Returns how much may be added to the folder's drive before its free space reaches the floor."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:  # The next write will say why.
        return math.inf
    return usage.free - min(FLOOR_SHARE * usage.total, MAX_FLOOR_BYTES)


def delete_files(folder: Path, paths: Iterable[str]) -> str | None:
    """Deletes all that it can, and returns why a file stays, if one does."""
    problem = None
    for path in paths:
        try:
            (folder / path).unlink(missing_ok=True)
        except OSError as error:
            problem = error.strerror
        with contextlib.suppress(OSError):
            (folder / path).parent.rmdir()  # This succeeds only after a model's last file.
    return problem


def write_budget_level(files: Path, level_bytes: int) -> None:
    """Overwrites the number in place, so that a kill at any moment leaves the old one or the new one."""
    with open(open_binary(files.with_name(BUDGET_FILE), os.O_CREAT | os.O_WRONLY), "wb") as file:
        file.write(b"%20d" % level_bytes)
