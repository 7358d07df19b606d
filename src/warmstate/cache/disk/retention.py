"""Which prefixes a full cache folder keeps: of those unused longest, the likeliest to return."""

from collections.abc import Container
from itertools import islice

from warmstate.cache import PrefixCache
from warmstate.cache.disk.index import DiskIndex
from warmstate.cache.disk.names import FileName
from warmstate.cache.policy.reuse import Mark

CANDIDATES = 16


class Retention:
    def __init__(self, cache: PrefixCache, index: DiskIndex) -> None:
        self._cache, self._index = cache, index
        self._marks: dict[FileName, Mark] = {}  # entries of an earlier run have none until they are used

    def watch(self, end: FileName, mark: Mark) -> None:
        self._marks[end] = mark

    def forget(self, end: FileName) -> None:
        self._marks.pop(end, None)

    def admits(self, end: FileName, mark: Mark, in_use: Container[FileName]) -> bool:
        """Whether a new prefix is worth the room of another.

        If each took it, conversations that come by turns would all be gone just before theirs.
        """
        candidates = self._candidates(in_use)
        if not candidates or self._worth(end, mark) >= min(map(self._own_worth, candidates)):
            return True
        for other in candidates:  # so that the next one meets others
            self._index.ends.move_to_end(other)
        return False

    def shrink(self, newest: FileName, in_use: Container[FileName]) -> list[FileName]:
        """Evict down to the limit. Returns the files to delete."""
        removed: list[FileName] = []
        while self._index.used_bytes > self._index.limit_bytes:
            candidates = [each for each in self._candidates(in_use) if each != newest]
            if not candidates:
                removed += self._index.shrink(spare=newest)
                break
            self._index.ends.move_to_end(max(reversed(candidates), key=self._own_worth))
            removed += self._index.remove_with_unused_parents(min(candidates, key=self._own_worth))
        for name in removed:
            self.forget(name)
        return removed

    def _candidates(self, in_use: Container[FileName]) -> list[FileName]:
        return list(islice((end for end in self._index.ends if end not in in_use), CANDIDATES))

    def _own_worth(self, end: FileName) -> float:
        return self._worth(end, self._marks[end]) if end in self._marks else 0.0

    def _worth(self, end: FileName, mark: Mark) -> float:
        spec = self._cache.spec
        size_bytes = end.length * spec.kv_bytes_per_token + spec.state_bytes
        return self._cache.reuse.expect(mark, end.length) * end.length / size_bytes
