"""Several models of one server share a cache folder. Each core indexes and writes only its own subfolder.

The entries that no running core has, such as an unloaded model's, are trimmed and erased here.
"""

import hashlib
import threading
import time
from dataclasses import dataclass

from warmstate.cache.disk.budget import WriteBudget
from warmstate.cache.disk.folder import CacheFolder, delete_files
from warmstate.cache.disk.index import DiskIndex
from warmstate.errors import StorageError


@dataclass(eq=False)
class Share:
    """A share is one model's part of a folder's size and of its write budget."""

    owner: "SharedFolder"
    model_name: str
    limit_bytes: int
    write_budget: WriteBudget
    subfolder: str | None = None  # This is known once the model has been loaded.
    is_open: bool = False


class SharedFolder:
    """A shared folder hands each model its share of one cache folder. Any thread may call it."""

    def __init__(self, folder: CacheFolder, expiry_seconds: float) -> None:
        self.folder = folder
        self.expiry_seconds = expiry_seconds
        self._shares: list[Share] = []
        self._closed_bytes = 0  # The subfolders that no core has open took so much when last counted.
        self._lock = threading.Lock()

    def add_share(self, model_name: str, limit_bytes: int, write_budget: WriteBudget) -> Share:
        self._shares.append(Share(self, model_name, limit_bytes, self.folder.resume(write_budget)))
        return self._shares[-1]

    def open(self, share: Share, fingerprint: str, ngram_digest: str | None) -> DiskIndex:
        """Returns the index for a new core. A folder's only model also gets what others have left there."""
        with self._lock:
            own = share.subfolder = self._subfolder(
                share, self.folder.subfolder_for(fingerprint, ngram_digest)
            )
            share.is_open = True
            if len(self._shares) == 1:
                share.write_budget = self.folder.resume(share.write_budget)
                return self.folder.tidy(own, share.limit_bytes, self.expiry_seconds)
            self._tidy_closed(self._limit_bytes)
            return self.folder.tidy(own, share.limit_bytes, self.expiry_seconds, only=own.__eq__)

    def close(self, share: Share, used_bytes: int = 0, written_bytes: int = 0) -> None:
        """Notes that the share's core has ended, with how much it holds and has written."""
        with self._lock:
            share.is_open = False
            share.write_budget.charge(written_bytes, time.time())
            self._closed_bytes += used_bytes

    def is_over_limit(self, open_bytes: int) -> bool:
        """Tells whether `trim` is due. Each model keeps to its share, but older runs leave entries."""
        has_room = self._closed_bytes + open_bytes <= self._limit_bytes
        return len(self._shares) > 1 and self._closed_bytes > 0 and not has_room

    def trim(self, open_bytes: int) -> None:
        with self._lock:
            self._tidy_closed(self._limit_bytes - open_bytes)

    def erase(self, salt_prefix: str, with_unlabelled: bool) -> None:
        """Deletes those of one API key's entries that no running core knows of."""
        with self._lock:
            if len(self._shares) == 1 and self._shares[0].is_open:
                return
            erased = self._tidy_closed(self._limit_bytes).erase(salt_prefix, with_unlabelled)
            if problem := delete_files(self.folder.files, (name.path for name in erased)):
                raise StorageError(f"some files in the cache folder cannot be deleted: {problem}")

    @property
    def _limit_bytes(self) -> int:
        return sum(share.limit_bytes for share in self._shares)

    def _subfolder(self, share: Share, usual: str) -> str:
        """Two models may have the same weights and so the same fingerprint. The second takes another name."""
        own = hashlib.sha256(ascii((usual, share.model_name)).encode()).hexdigest()[:32]
        is_taken = any(other.subfolder == usual for other in self._shares if other is not share)
        return own if is_taken or (len(self._shares) > 1 and own in self.folder.fingerprints()) else usual

    def _tidy_closed(self, limit_bytes: int) -> DiskIndex:
        in_use = {share.subfolder for share in self._shares if share.is_open}
        index = self.folder.tidy("", limit_bytes, self.expiry_seconds, only=lambda name: name not in in_use)
        self._closed_bytes = index.used_bytes if index.ends else 0
        return index
