"""These classes decide which checkpoint is written to disk next, and which prefixes a full folder keeps."""

import math
from collections import OrderedDict
from collections.abc import Container
from itertools import islice

from warmstate.cache import Kind, PrefixCache
from warmstate.cache.disk.index import DiskIndex
from warmstate.cache.disk.names import FileName
from warmstate.cache.policy.hazard_table import SurvivalCurve
from warmstate.cache.policy.reuse import ReuseRecord
from warmstate.cache.tree import Checkpoint, Node

STORED_KINDS = (Kind.TURN, Kind.PREWARM, Kind.SYSTEM, Kind.BRANCH, Kind.REPLY, Kind.RESUME)
SHARED_KINDS = (Kind.SYSTEM, Kind.BRANCH)  # A later turn does not supersede these.
REPLY_KINDS = (Kind.REPLY, Kind.PREWARM)
SETTLE_SECONDS = 0.5  # This delay lets a quick next turn supersede an entry before it is written.
CROWDED_SHARE = 0.25  # Above this share of the budget, entries may soon be evicted and skip that delay.
MIN_GAIN_TOKENS = 16  # A write or a load must add this many tokens to the prefix that is there already.
MIN_UNLIKELY_GAIN_TOKENS = 1024  # A superseded entry, or a reply that is unlikely to be reused, needs more.
UNLIKELY_CHANCE = 0.05
MAX_QUEUED = 256
LATE_SECONDS = 5.0
BURST_BYTES = 1 << 30
EVICTION_CANDIDATES = 16


class WriteQueue:
    def __init__(self, cache: PrefixCache, index: DiskIndex, bytes_per_second: float) -> None:
        self.due: OrderedDict[Checkpoint, float] = OrderedDict()
        self._cache, self._index = cache, index
        self._bytes_per_second = bytes_per_second
        self._paid_until = -math.inf  # By this time the rate limit allows all that has been written.

    def add(self, checkpoint: Checkpoint, now: float) -> None:
        if _is_wanted(checkpoint):
            self.due[checkpoint] = now + SETTLE_SECONDS
            if len(self.due) > MAX_QUEUED:
                self.due.popitem(last=False)

    def next_time(self) -> float:
        """Returns when the next write may begin. The queue must not be empty."""
        may_be_evicted = self._cache.allocator.used_bytes > CROWDED_SHARE * self._cache.spec.budget_bytes
        return self._paid_until if may_be_evicted else max(self._paid_until, next(iter(self.due.values())))

    def take(self, now: float) -> Checkpoint | None:
        """Takes the oldest checkpoint, or, if writes are falling behind, the one that saves most per byte."""
        for checkpoint in [each for each in self.due if not _is_wanted(each)]:
            del self.due[checkpoint]
        if not self.due:
            return None
        checkpoint, due = next(iter(self.due.items()))
        if now > due + LATE_SECONDS or self._paid_until > now - BURST_BYTES / 2 / self._bytes_per_second:
            checkpoint = max(self.due, key=self._tokens_saved_per_byte)
        del self.due[checkpoint]
        return checkpoint

    def least_gain(self, node: Node) -> int:
        """Returns how many tokens the node must add to a stored prefix, to justify another state on disk."""
        record = node.record
        assert record is not None
        is_superseded = record.kind not in SHARED_KINDS and any(
            later.node.record
            and later.node.record.origin.earlier_turns > record.origin.earlier_turns
            and node in later.node.ancestry()
            for later in self.due
        )
        is_unlikely = record.kind in REPLY_KINDS and self._chance(node) < UNLIKELY_CHANCE
        return MIN_UNLIKELY_GAIN_TOKENS if is_superseded or is_unlikely else MIN_GAIN_TOKENS

    def charge(self, size_bytes: int, now: float) -> None:
        saved_up = now - BURST_BYTES / self._bytes_per_second
        self._paid_until = max(self._paid_until, saved_up) + size_bytes / self._bytes_per_second

    def _chance(self, node: Node) -> float:
        assert node.record is not None
        return self._cache.reuse.expect(node.record, SurvivalCurve.chance)

    def _tokens_saved_per_byte(self, checkpoint: Checkpoint) -> float:
        node = checkpoint.node
        stored = (above.end for above in node.ancestry() if above.stored and self._index.has(above.stored))
        gain = node.end - next(stored, 0)
        return self._chance(node) * gain / max(1, self._cache.spec.bytes_of(gain, states=1))


def _is_wanted(checkpoint: Checkpoint) -> bool:
    record = checkpoint.node.record
    return checkpoint.valid and record is not None and record.kind in STORED_KINDS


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

    def shrink(self, newest: FileName, in_use: Container[FileName]) -> list[FileName]:
        """Evicts down to the limit, and returns the files to delete."""
        removed: list[FileName] = []
        while self._index.used_bytes > self._index.limit_bytes:
            candidates = [each for each in self._candidates(in_use) if each != newest]
            if not candidates:
                removed += self._index.shrink(spare=newest)
                break
            self._index.ends.move_to_end(max(reversed(candidates), key=self._score_of_file))
            removed += self._index.remove_with_unused_parents(min(candidates, key=self._score_of_file))
        for name in removed:
            self.records.pop(name, None)
        return removed

    def _candidates(self, in_use: Container[FileName]) -> list[FileName]:
        return list(islice((end for end in self._index.ends if end not in in_use), EVICTION_CANDIDATES))

    def _score_of_file(self, end: FileName) -> float:
        return self._score(self.records[end]) if end in self.records else 0.0

    def _score(self, record: ReuseRecord) -> float:
        size_bytes = self._cache.spec.bytes_of(record.position, states=1)
        return self._cache.reuse.expect(record) * record.position / size_bytes
