"""Retention decides which prefixes a full folder keeps."""

from collections.abc import Container
from itertools import islice

from warmstate.cache import PrefixCache
from warmstate.cache.disk.index import DiskIndex
from warmstate.cache.disk.names import FileName
from warmstate.cache.policy.reuse import ReuseRecord

EVICTION_CANDIDATES = 16


class Retention:
    """Among the prefixes that have gone unused longest, a full folder evicts the one that scores lowest."""

    def __init__(self, cache: PrefixCache, index: DiskIndex) -> None:
        self.records: dict[FileName, ReuseRecord] = {}  # An earlier run's entry has none until it is used.
        self._cache, self._index = cache, index

    def admits(self, record: ReuseRecord, in_use: Container[FileName]) -> bool:
        """Tells whether a new prefix scores at least as high as the one that it would evict.

        If all were admitted, conversations that take turns would each be evicted just before their next turn.
        """
        candidates = self._candidates(in_use)
        if not candidates or self._score(record) >= min(map(self._score_of_file, candidates)):
            return True
        for other in candidates:  # The next new prefix is then compared with different ones.
            self._index.ends.move_to_end(other)
        return False

    def shrink(self, newest: FileName | None, in_use: Container[FileName]) -> list[FileName]:
        """Evicts down to the limit, and returns the files to delete."""
        removed: list[FileName] = []
        while self._index.used_bytes > self._index.limit_bytes:
            candidates = [each for each in self._candidates(in_use) if each != newest]
            if not candidates:
                removed += self._index.shrink(spare=newest)
                break
            self._index.ends.move_to_end(max(reversed(candidates), key=self._score_of_file))
            removed += self._index.remove_with_unused_parents(min(candidates, key=self._score_of_file))
        return removed

    def _candidates(self, in_use: Container[FileName]) -> list[FileName]:
        return list(islice((end for end in self._index.ends if end not in in_use), EVICTION_CANDIDATES))

    def _score_of_file(self, end: FileName) -> float:
        return self._score(self.records[end]) if end in self.records else 0.0

    def _score(self, record: ReuseRecord) -> float:
        size_bytes = self._cache.spec.bytes_of(record.position, states=1)
        return self._cache.reuse.expect(record) * record.position / size_bytes
