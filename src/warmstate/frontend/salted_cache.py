"""A salted cache keeps work from one request for the next, in a bounded number of bytes."""

import sys
import threading
from collections.abc import Hashable
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import LRUCache

ENTRY_BYTES = 768  # An entry's bookkeeping, a short key and a few object headers take at most this much.

T = TypeVar("T")


class SaltedCache(Generic[T]):
    """Each salt sees only its own entries, so a request's time reveals nothing of what others have sent.

    A salt of None finds nothing and keeps nothing. Any thread may call these methods.
    """

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[tuple[str, Hashable], tuple[T, int]] = LRUCache(max_bytes, itemgetter(1))
        self._lock = threading.Lock()

    def get(self, salt: str | None, key: Hashable) -> T | None:
        with self._lock:
            entry = None if salt is None else self._entries.get((salt, key))
        return entry[0] if entry else None

    def put(self, salt: str | None, key: Hashable, value: T, size: int) -> None:
        """Keeps a value, unless it is too large. `size` counts its bytes, and those of a long key."""
        size += ENTRY_BYTES + sys.getsizeof(salt)
        if salt is not None and size <= self._entries.maxsize:
            with self._lock:
                self._entries[salt, key] = value, size

    def pop(self, salt: str | None, key: Hashable) -> T | None:
        with self._lock:
            entry = None if salt is None else self._entries.pop((salt, key), None)
        return entry[0] if entry else None

    def forget(self, salt_prefix: str) -> None:
        with self._lock:
            for key in [key for key in self._entries if key[0].startswith(salt_prefix)]:
                del self._entries[key]
