"""This module opens a cache folder: it checks the format version, takes the lock and lists the files."""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from warmstate.cache.disk.files import FORMAT_VERSION, PARTIAL_SUFFIX
from warmstate.cache.disk.index import DiskIndex
from warmstate.cache.disk.names import FileName, parse_name
from warmstate.errors import StorageError
from warmstate.system.locks import locked_folder

log = logging.getLogger("warmstate")

LABEL_PREFIX = "ngrams-"  # An empty file with this prefix and a table's digest labels the table's subfolder.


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
        """Returns the files' names and sizes, least recently used first."""
        found = []
        for path in self.files.glob("*/*.safetensors"):
            if name := parse_name(f"{path.parent.name}/{path.name}"):
                with contextlib.suppress(OSError):
                    status = path.stat()
                    found.append((status.st_mtime_ns, name, status.st_size))
        return [(name, size) for _, name, size in sorted(found, key=lambda entry: entry[0])]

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

    def tidy(self, fingerprint: str, limit_bytes: int) -> DiskIndex:
        """Deletes what is useless or over the limit, and indexes the rest."""
        index = DiskIndex(fingerprint, limit_bytes, self.listing())
        partial = (str(path.relative_to(self.files)) for path in self.files.glob(f"*/*{PARTIAL_SUFFIX}"))
        delete_files(self.files, [*partial, *(name.path for name in index.sweep() + index.shrink())])
        return index

    def close(self) -> None:
        self._lock.close()


def delete_files(folder: Path, paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            (folder / path).unlink()
            (folder / path).parent.rmdir()  # This succeeds only after a model's last file.
