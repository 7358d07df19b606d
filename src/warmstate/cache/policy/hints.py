"""A hint keeps a prefix for a time because a client asked. All hints together get a share of the budget."""

from collections.abc import Callable
from itertools import takewhile

from warmstate.cache.allocator import Allocator
from warmstate.cache.tree import Node
from warmstate.cache.windows import blocks_in

KEPT_SHARE = 0.5
MAX_HINTS = 1024


class Hints:
    def __init__(self, allocator: Allocator, on_drop: Callable[[Node], None]) -> None:
        self._allocator, self._spec = allocator, allocator.spec
        self._on_drop = on_drop
        self._now = 0.0
        self._next_expiry = float("inf")
        self.expiry: dict[Node, float] = {}  # The oldest hint comes first.
        self.kept_tokens = 0

    @property
    def kept_bytes(self) -> int:
        return self._spec.bytes_at_most(self.kept_tokens, len(self.expiry))

    def held_alone(self) -> tuple[int, int, int]:
        """Counts the tokens, the checkpoints and the blocks that hints keep and that no lock or pin holds."""
        nodes: set[Node] = set()
        for node in self.expiry:
            nodes.update(takewhile(lambda above: not (above.lock_ref or above in nodes), node.ancestry()))
        checkpoints = [
            node.checkpoint for node in self.expiry if node.checkpoint and not node.checkpoint.pins
        ]
        locks = self._allocator.locked_blocks.counts[blocks_in(each.window for each in checkpoints)]
        return sum(node.length for node in nodes), len(checkpoints), int((locks == 0).sum())

    def keep(self, node: Node, seconds: float) -> None:
        """Keeps the checkpoint on `node`, and the KV above it. Older hints make way."""
        limit = KEPT_SHARE * self._spec.budget_bytes
        if self._spec.bytes_at_most(node.end, states=1) > limit:
            return
        if node not in self.expiry:
            self._count(node, +1)
        self.expiry[node] = max(self.expiry.pop(node, 0.0), self._now + seconds)
        self._next_expiry = min(self._next_expiry, self.expiry[node])
        while self.kept_bytes > limit or len(self.expiry) > MAX_HINTS:
            self.drop_oldest()

    def drop(self, node: Node) -> None:
        if self.expiry.pop(node, None) is not None:
            self._count(node, -1)
            self._on_drop(node)

    def drop_oldest(self) -> None:
        self.drop(next(iter(self.expiry)))

    def set_time(self, now: float) -> None:
        self._now = now
        if now >= self._next_expiry:
            for node in [node for node, expiry in self.expiry.items() if expiry <= now]:
                self.drop(node)
            self._next_expiry = min(self.expiry.values(), default=float("inf"))

    def _count(self, node: Node, change: int) -> None:
        for ancestor in node.ancestry():
            ancestor.keep_ref += change
            if ancestor.keep_ref != (1 if change > 0 else 0):  # Another hint keeps it, before and after.
                return
            self.kept_tokens += change * ancestor.length
