"""Eviction policies: what an entry is worth. The entry worth least goes first."""

from collections.abc import Callable
from typing import Protocol

from warmstate.cache.allocator import CacheSpec
from warmstate.cache.policy.placement import Kind
from warmstate.cache.policy.reuse import Lineage, ReuseModel
from warmstate.cache.tokens import PrefixKey
from warmstate.cache.tree import Node

MAX_ANCESTORS = 256  # bounds the cost of one valuation
CHAIN_ENDS = (Kind.TURN, Kind.REPLY, Kind.PREWARM, Kind.INTERRUPTION)
LOAD_COST = 0.05  # of reading a token from disk, against computing it

IsStored = Callable[[PrefixKey], bool]


class Policy(Protocol):
    drifts: bool  # an entry's worth changes while nothing touches it

    def worth(self, node: Node) -> float:
        """Of the checkpoint on `node`, with the KV that would go with it."""

    def worth_of_save(self, kind: Kind, lineage: Lineage, position: int, above: Node) -> float:
        """Of a checkpoint that does not exist yet, somewhere below the node `above`."""


class ValuePolicy:
    """Tokens saved by a reuse, times the learned rate of reuse, over the bytes held."""

    drifts = True

    def __init__(self, spec: CacheSpec, reuse: ReuseModel, is_stored: IsStored) -> None:
        self._kv_bytes, self._state_bytes, self._reuse = spec.kv_bytes_per_token, spec.state_bytes, reuse
        self._is_stored = is_stored

    def worth(self, node: Node) -> float:
        assert node.parent is not None
        rate = self._rate(node)
        fallback, fork, stored = self._look_up(node.parent, rate)
        if node.stored and self._is_stored(node.stored):
            stored = node.end
        is_leaf = not node.live_children and not node.lock_ref
        freed = self._state_bytes + (self._kv_bytes * (node.end - fork) if is_leaf else 0)
        return rate * _saved(fallback if self._state_bytes else fork, stored, node.end) / freed

    def worth_of_save(self, kind: Kind, lineage: Lineage, position: int, above: Node) -> float:
        rate = self._reuse.expect(self._reuse.unwatched_mark(kind, lineage), position)
        fallback, _, stored = self._look_up(above, rate)
        kv_bytes = self._kv_bytes * (position - fallback) if kind in CHAIN_ENDS else 0
        return rate * _saved(fallback, stored, position) / max(1, self._state_bytes + kv_bytes)

    def _rate(self, node: Node) -> float:
        assert node.mark is not None
        return self._reuse.expect(node.mark, node.end, is_leaf=not node.live_children)

    def _look_up(self, node: Node, rate: float) -> tuple[int, int, int]:
        """For the entry below `node`: where a reuse would restart without it, where its own KV begins, and
        how far the disk would go.

        Checkpoints that are wanted less often do not count: they would be evicted next.
        """
        fork = stored = 0
        for _ in range(MAX_ANCESTORS):
            if node.parent is None:
                break
            if not fork and (node.live_children > 1 or node.lock_ref):
                fork = node.end
            if not stored and node.stored and self._is_stored(node.stored):
                stored = node.end
            if node.checkpoint and self._rate(node) >= rate:
                return node.end, fork or node.end, stored
            node = node.parent
        return 0, fork, stored


def _saved(start: int, stored: int, end: int) -> float:
    return end - start - (1 - LOAD_COST) * max(0, stored - start)


class LruPolicy:
    """The entry that was saved or reused longest ago goes first."""

    drifts = False

    def __init__(self, spec: CacheSpec, reuse: ReuseModel, is_stored: IsStored) -> None:
        self._reuse = reuse

    def worth(self, node: Node) -> float:
        assert node.mark is not None
        return node.mark.born + 1.0

    def worth_of_save(self, kind: Kind, lineage: Lineage, position: int, above: Node) -> float:
        return self._reuse.now + 1.0


POLICIES: dict[str, Callable[[CacheSpec, ReuseModel, IsStored], Policy]] = {
    "value": ValuePolicy,
    "lru": LruPolicy,
}
