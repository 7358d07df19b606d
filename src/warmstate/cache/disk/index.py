"""The index knows which prefixes a cache folder holds, and which files depend on which. It does no I/O."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import pairwise

from warmstate.cache.disk.names import BLOCK_BYTES, FileName, charged_bytes
from warmstate.cache.tokens import Ids, KeyIndex, PrefixKey, anchors

DIRECTORIES_BYTES = 3 * BLOCK_BYTES


class DiskIndex:
    """End files are kept in order of use, whatever their model. A segment goes with its last user."""

    def __init__(self, fingerprint: str, limit_bytes: int, files: Iterable[tuple[FileName, int]]) -> None:
        """`files` are names and sizes, least recently used first."""
        self.fingerprint = fingerprint
        self.limit_bytes = limit_bytes
        self.used_bytes = DIRECTORIES_BYTES
        self.ends: OrderedDict[FileName, None] = OrderedDict()
        self._sizes: dict[FileName, int] = {}
        self._segments: dict[tuple[str, bytes], FileName] = {}
        self._users: Counter[tuple[str, bytes]] = Counter()
        self._keys = KeyIndex()
        for name, size in files:
            self.add(name, size)

    def __contains__(self, name: FileName) -> bool:
        return name in self._sizes

    def has(self, key: PrefixKey) -> bool:
        return self.end_name(key) in self._sizes

    def add(self, name: FileName, file_bytes: int) -> None:
        self._sizes[name] = charged_bytes(file_bytes)
        self.used_bytes += self._sizes[name]
        self._users[name.fingerprint, name.parent] += 1
        if not name.is_end:
            self._segments[name.fingerprint, name.digest] = name
            return
        self.ends[name] = None
        if name.fingerprint == self.fingerprint:
            self._keys.add(name.key)

    def remove(self, name: FileName) -> None:
        if name not in self._sizes:
            return
        self.used_bytes -= self._sizes.pop(name)
        parent = (name.fingerprint, name.parent)
        self._users[parent] -= 1
        if not self._users[parent]:
            del self._users[parent]
        if not name.is_end:
            self._segments.pop((name.fingerprint, name.digest), None)
            return
        del self.ends[name]
        if name.fingerprint == self.fingerprint:
            self._keys.discard(name.key)

    def chain(self, end: FileName) -> list[FileName] | None:
        """Returns the files that make up a prefix, in order, or None if one is missing."""
        files = [end]
        while files[-1].start > 0:
            segment = self._segments.get((end.fingerprint, files[-1].parent))
            if segment is None or segment.length != files[-1].start:
                return None
            files.append(segment)
        return files[::-1]

    def deepest(self, salt: str, tokens: Ids, page_size: int = 1) -> list[FileName]:
        """Returns the files of the longest prefix of `tokens` that is stored whole, if there is one."""
        for key in reversed(self._keys.prefixes_of(salt, tokens)):
            if key.length % page_size == 0 and (files := self.chain(self.end_name(key))):
                return files
        return []

    def end_name(self, key: PrefixKey) -> FileName:
        return FileName(self.fingerprint, True, key.length, key.anchor, key.digest)

    def names_for(self, salt: str, tokens: Ids, key: PrefixKey) -> list[FileName]:
        pairs = pairwise(anchor for anchor, _ in anchors(salt, tokens))
        segments = [FileName(self.fingerprint, False, b.length, a.digest, b.digest) for a, b in pairs]
        return [*segments, self.end_name(key)]

    def shrink(self, spare: FileName | None = None) -> list[FileName]:
        """Evicts the least recently used prefixes down to the limit, and returns the files to delete."""
        removed: list[FileName] = []
        while self.used_bytes > self.limit_bytes:
            victim = next((end for end in self.ends if end != spare), None)
            if victim is None:
                return removed + self.sweep()
            removed += self.remove_with_unused_parents(victim)
        return removed

    def sweep(self) -> list[FileName]:
        """Removes the end files that lack a segment and the segments that lack an end, as after a crash."""
        removed: list[FileName] = []
        for end in [end for end in self.ends if self.chain(end) is None]:
            removed += self.remove_with_unused_parents(end)
        for key, segment in list(self._segments.items()):
            if key not in self._users and segment in self:
                removed += self.remove_with_unused_parents(segment)
        return removed

    def remove_with_unused_parents(self, name: FileName) -> list[FileName]:
        removed = [name]
        self.remove(name)
        while (parent := (name.fingerprint, name.parent)) not in self._users and parent in self._segments:
            name = self._segments[parent]
            self.remove(name)
            removed.append(name)
        return removed
