"""The checkpoints that wait for the disk: which goes next, and when."""

import math
from collections import OrderedDict

from warmstate.cache import Kind, PrefixCache
from warmstate.cache.policy.hazard_table import Outlook
from warmstate.cache.tree import Checkpoint, Node

STORED_KINDS = (Kind.TURN, Kind.PREWARM, Kind.SYSTEM, Kind.BRANCH, Kind.REPLY, Kind.RESUME)
SHARED_KINDS = (Kind.SYSTEM, Kind.BRANCH)
REPLY_KINDS = (Kind.REPLY, Kind.PREWARM)
SETTLE_SECONDS = 0.5  # lets a quick next turn supersede an entry before it is written
CROWDED_SHARE = 0.25  # of the budget; above it, entries are written without that delay
MIN_GAIN_TOKENS = 16  # over the deepest stored prefix
MIN_UNLIKELY_GAIN_TOKENS = 1024
UNLIKELY_CHANCE = 0.05
MAX_QUEUED = 256
LATE_SECONDS = 5.0
BURST_BYTES = 1 << 30


class WriteQueue:
    def __init__(self, cache: PrefixCache, bytes_per_second: float) -> None:
        self._cache = cache
        self._bytes_per_second = bytes_per_second
        self._due: OrderedDict[Checkpoint, float] = OrderedDict()
        self._paid_until = -math.inf  # the time by which the rate allows all that has been written

    def __len__(self) -> int:
        return len(self._due)

    def add(self, checkpoint: Checkpoint, now: float) -> None:
        if _is_wanted(checkpoint):
            self._due[checkpoint] = now + SETTLE_SECONDS
            if len(self._due) > MAX_QUEUED:
                self._due.popitem(last=False)

    def clear(self) -> None:
        self._due.clear()

    def next_time(self) -> float:
        """When the next write may begin. The queue must not be empty."""
        may_be_evicted = self._cache.allocator.used_bytes > CROWDED_SHARE * self._cache.spec.budget_bytes
        return self._paid_until if may_be_evicted else max(self._paid_until, next(iter(self._due.values())))

    def take(self, now: float) -> Checkpoint | None:
        """The oldest. But if there is no time for them all, the one that promises most for its bytes."""
        for checkpoint in [each for each in self._due if not _is_wanted(each)]:
            del self._due[checkpoint]
        if not self._due:
            return None
        checkpoint, due = next(iter(self._due.items()))
        if now > due + LATE_SECONDS or self._paid_until > now - BURST_BYTES / 2 / self._bytes_per_second:
            checkpoint = max(self._due, key=self._worth)
        del self._due[checkpoint]
        return checkpoint

    def least_gain(self, node: Node) -> int:
        """The tokens that it must add to a stored prefix, to be worth another state on disk."""
        mark = node.mark
        assert mark is not None
        is_superseded = mark.kind not in SHARED_KINDS and any(
            later.node.mark
            and later.node.mark.lineage.turn > mark.lineage.turn
            and node in later.node.ancestry()
            for later in self._due
        )
        is_unlikely = mark.kind in REPLY_KINDS and self._chance(node) < UNLIKELY_CHANCE
        return MIN_UNLIKELY_GAIN_TOKENS if is_superseded or is_unlikely else MIN_GAIN_TOKENS

    def charge(self, size_bytes: int, now: float) -> None:
        saved_up = now - BURST_BYTES / self._bytes_per_second
        self._paid_until = max(self._paid_until, saved_up) + size_bytes / self._bytes_per_second

    def _chance(self, node: Node) -> float:
        assert node.mark is not None
        return self._cache.reuse.expect(node.mark, node.end, Outlook.chance)

    def _worth(self, checkpoint: Checkpoint) -> float:
        node, spec = checkpoint.node, self._cache.spec
        stored = (
            above.end for above in node.ancestry() if above.stored and self._cache.is_stored(above.stored)
        )
        gain = node.end - next(stored, 0)
        return self._chance(node) * gain / max(1, gain * spec.kv_bytes_per_token + spec.state_bytes)


def _is_wanted(checkpoint: Checkpoint) -> bool:
    mark = checkpoint.node.mark
    return checkpoint.valid and mark is not None and mark.kind in STORED_KINDS
