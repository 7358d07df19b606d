"""The index knows which prefixes a cache folder holds, and which files depend on which. It does no I/O."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import islice, pairwise, takewhile

from warmstate.cache.disk.names import BLOCK_BYTES, FileKind, FileName, charged_bytes, owner_label
from warmstate.cache.tokens import Ids, KeyIndex, PrefixKey, anchors

DIRECTORIES_BYTES = 4 * BLOCK_BYTES  # This covers three folders, and the file of the write budget.


class DiskIndex:
    """End files are kept in order of use, whatever their model. Any other file goes with its last user."""

    def __init__(self, fingerprint: str, limit_bytes: int, files: Iterable[tuple[FileName, int]]) -> None:
        """`files` are names and sizes, least recently used first."""
        self.fingerprint = fingerprint
        self.limit_bytes = limit_bytes
        self.used_bytes = DIRECTORIES_BYTES
        self.ends: OrderedDict[FileName, float] = OrderedDict()  # Each has the time of its last use.
        self._sizes: dict[FileName, int] = {}
        self._parents: dict[tuple[str, bytes], FileName] = {}  # These are segments and owner labels.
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
        if not name.kind.is_label:
            self._users[name.fingerprint, name.parent] += 1
        if name.kind in (FileKind.SEGMENT, FileKind.OWNER):
            self._parents[name.fingerprint, name.digest] = name
        elif name.is_end:
            self.ends[name] = 0.0
            if name.fingerprint == self.fingerprint:
                self._keys.add(name.key)

    def use(self, end: FileName, now: float) -> None:
        self.ends[end] = now
        self.ends.move_to_end(end)

    def remove(self, name: FileName) -> list[FileName]:
        """Returns the files to delete: this one with its turn label, or none if the index lacks it."""
        if name not in self._sizes:
            return []
        self.used_bytes -= self._sizes.pop(name)
        if not name.kind.is_label:
            parent = (name.fingerprint, name.parent)
            self._users[parent] -= 1
            if not self._users[parent]:
                del self._users[parent]
        if name.kind in (FileKind.SEGMENT, FileKind.OWNER):
            self._parents.pop((name.fingerprint, name.digest), None)
        elif name.is_end:
            del self.ends[name]
            if name.fingerprint == self.fingerprint:
                self._keys.discard(name.key)
            return [name, *self.remove(name.turn_label)]
        return [name]

    def remove_with_unused_parents(self, name: FileName) -> list[FileName]:
        removed = self.remove(name)
        while (parent := (name.fingerprint, name.parent)) not in self._users and parent in self._parents:
            name = self._parents[parent]
            removed += self.remove(name)
        return removed

    def chain(self, end: FileName) -> list[FileName] | None:
        """Returns the files that make up a prefix, in order, or None if one is missing."""
        files = [end]
        while files[-1].start > 0:
            segment = self._parents.get((end.fingerprint, files[-1].parent))
            if segment is None or segment.length != files[-1].start:
                return None
            files.append(segment)
        return files[::-1]

    def ends_along(self, salt: str, tokens: Ids) -> list[FileName]:
        """Returns the end files of the prefixes of `tokens`, shortest first."""
        return [self.end_name(key) for key in self._keys.prefixes_of(salt, tokens)]

    def deepest(self, salt: str, tokens: Ids, page_size: int = 1) -> list[FileName]:
        """Returns the files of the longest prefix of `tokens` that is stored whole, if there is one."""
        for end in reversed(self.ends_along(salt, tokens)):
            if end.length % page_size == 0 and (files := self.chain(end)):
                return files
        return []

    def tokens_in_segments(self, salt: str, tokens: Ids) -> int:
        """Returns how many of the tokens have their KV in segment files."""
        keys = (key for key, _ in islice(anchors(salt, tokens), 1, None))
        stored = takewhile(lambda key: (self.fingerprint, key.digest) in self._parents, keys)
        return max((key.length for key in stored), default=0)

    def end_name(self, key: PrefixKey) -> FileName:
        return FileName(self.fingerprint, FileKind.END, key.length, key.anchor, key.digest)

    def names_for(self, salt: str, tokens: Ids, key: PrefixKey) -> list[FileName]:
        pairs = pairwise(anchor for anchor, _ in anchors(salt, tokens))
        segments = [
            FileName(self.fingerprint, FileKind.SEGMENT, b.length, a.digest, b.digest) for a, b in pairs
        ]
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

    def expire(self, used_before: float) -> list[FileName]:
        return self._remove_ends([end for end, last_use in self.ends.items() if last_use < used_before])

    def erase(self, salt_prefix: str, with_unlabelled: bool) -> list[FileName]:
        """Removes one API key's entries, of every model.

        Earlier releases wrote no owner labels, so their entries are recognised only if they have no salt.
        """
        own = owner_label(self.fingerprint, salt_prefix)

        def is_owned(end: FileName) -> bool:
            if (files := self.chain(end)) is None:
                return True  # The entry is useless, and may be anybody's.
            label = self._parents.get((end.fingerprint, files[0].parent))
            return label.parent == own.parent if label else with_unlabelled or files[0].parent == own.digest

        return self._remove_ends(list(filter(is_owned, self.ends))) + self.sweep()

    def sweep(self) -> list[FileName]:
        """Removes the end files that lack a segment, and all that no end file needs, as after a crash."""
        removed = self._remove_ends([end for end in self.ends if self.chain(end) is None])
        for key, parent in list(self._parents.items()):
            if key not in self._users:
                removed += self.remove_with_unused_parents(parent)
        labels = {name for name in self._sizes if name.kind is FileKind.TURN}
        for label in labels - {end.turn_label for end in self.ends}:
            removed += self.remove(label)
        return removed

    def _remove_ends(self, ends: list[FileName]) -> list[FileName]:
        return [name for end in ends for name in self.remove_with_unused_parents(end)]
