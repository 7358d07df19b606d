"""A policy gives each entry an eviction score. The entry with the lowest score is evicted first."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from warmstate.cache.checkpoints import CheckpointTable
from warmstate.cache.policy.placement import Kind
from warmstate.cache.policy.reuse import Origin, ReuseModel
from warmstate.cache.tokens import PrefixKey
from warmstate.cache.tree import Node
from warmstate.cache.windows import blocks_for

MAX_ANCESTORS = 256  # This bounds the time that one score takes.
CHAIN_ENDS = (Kind.TURN, Kind.REPLY, Kind.PREWARM, Kind.INTERRUPTION)  # These also pay for the KV above them.
LOAD_COST = 0.05  # Reading a token from disk costs this share of computing it.
HELD_RATE = 1e30  # A held entry counts as reused this often, so that it outscores others of any size.


class Policy(ABC):
    drifts = False  # If this is set, an entry's score changes even while nothing touches the entry.

    def __init__(self, table: CheckpointTable, reuse: ReuseModel) -> None:
        self._table, self._spec, self.reuse = table, table.allocator.spec, reuse
        self.is_stored: Callable[[PrefixKey], bool] = lambda key: False  # A disk tier replaces this.

    def is_held(self, node: Node) -> bool:
        """Tells whether the node's score is multiplied by HELD_RATE."""
        return False

    @abstractmethod
    def score(self, node: Node) -> float:
        """Returns the score of the checkpoint on `node`, with the KV that would be evicted with it."""

    @abstractmethod
    def score_of_save(self, kind: Kind, origin: Origin, position: int, above: Node) -> float:
        """Returns the score of a checkpoint that does not exist yet, somewhere below the node `above`."""


class ValuePolicy(Policy):
    """The score is the tokens that a reuse saves, times the learned rate of reuse, over the bytes held."""

    drifts = True

    def is_held(self, node: Node) -> bool:
        return bool(node.checkpoint and node.record and self.reuse.hold_priority(node.record))

    def score(self, node: Node) -> float:
        assert node.parent is not None and node.checkpoint is not None
        rate = self._rate(node)
        fallback, fork, stored = self._search_ancestors(node.parent, rate)
        if node.stored and self.is_stored(node.stored):
            stored = node.end
        kv_bytes = self._spec.kv_bytes_per_token * (node.end - fork) if node.is_unlocked_leaf else 0
        freed = self._table.bytes_of(node.checkpoint) + kv_bytes
        start = fallback if self._spec.needs_checkpoints else fork
        return rate * _tokens_saved(start, stored, node.end) / freed

    def score_of_save(self, kind: Kind, origin: Origin, position: int, above: Node) -> float:
        rate, turn = self.reuse.expect(self.reuse.trial_record(kind, origin, position)), origin.turn
        if turn and position == turn.fallback and kind in (Kind.TURN, Kind.PROMPT):
            # Holds must not cost a conversation the checkpoint for its next turn. No other save evicts them.
            rate = rate if turn.is_side_request else HELD_RATE
        fallback, _, stored = self._search_ancestors(above, rate)
        blocks = min(self._spec.window_blocks, blocks_for(position - fallback))
        size = self._spec.bytes_of(position - fallback if kind in CHAIN_ENDS else 0, 1, blocks)
        return rate * _tokens_saved(fallback, stored, position) / max(1, size)

    def _rate(self, node: Node) -> float:
        assert node.record is not None
        if priority := self.reuse.hold_priority(node.record):
            return HELD_RATE * priority
        return self.reuse.expect(node.record, is_leaf=not node.live_children)

    def _search_ancestors(self, node: Node, rate: float) -> tuple[int, int, int]:
        """Finds where a reuse would restart without the entry, where its own KV begins, and the disk's reach.

        The entry lies below `node`. Checkpoints with a lower rate do not count: they would be evicted next.
        """
        fork = stored = 0
        for _ in range(MAX_ANCESTORS):
            if node.parent is None:
                break
            if not fork and (node.live_children > 1 or node.lock_ref):
                fork = node.end
            if not stored and node.stored and self.is_stored(node.stored):
                stored = node.end
            if node.checkpoint and self._rate(node) >= rate:
                return node.end, fork or node.end, stored
            node = node.parent
        return 0, fork, stored


def _tokens_saved(start: int, stored: int, end: int) -> float:
    return end - start - (1 - LOAD_COST) * max(0, stored - start)


class LruPolicy(Policy):
    """The entry that was saved or reused longest ago goes first."""

    def score(self, node: Node) -> float:
        assert node.record is not None
        return node.record.last_used + 1.0

    def score_of_save(self, kind: Kind, origin: Origin, position: int, above: Node) -> float:
        return self.reuse.now + 1.0


POLICIES: dict[str, type[Policy]] = {"value": ValuePolicy, "lru": LruPolicy}
