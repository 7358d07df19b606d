"""Makes room, least worth first, without scanning the tree.

Worth changes with age and with a node's neighbours. So the heaps hold estimates: the lowest is checked
again before it is evicted, and a few of the stalest are refreshed with every request.
"""

import heapq
import math
from collections import Counter, OrderedDict
from itertools import chain, count, islice

from warmstate.cache.allocator import Allocator
from warmstate.cache.checkpoints import CheckpointTable
from warmstate.cache.policy.eviction_score import Policy
from warmstate.cache.policy.hints import Hints
from warmstate.cache.policy.reuse import awaiting
from warmstate.cache.tree import Node, RadixTree

REFRESHED_PER_REQUEST = 24
REFRESHED_ANCESTORS = 8

Entry = tuple[float, int, Node]


class Evictor:
    def __init__(
        self,
        allocator: Allocator,
        tree: RadixTree,
        table: CheckpointTable,
        policy: Policy,
        counts: Counter[str],
    ) -> None:
        self.policy = policy
        self.hints = Hints(allocator.spec, on_lapse=self.consider)
        self._allocator, self._tree, self._table, self._counts = allocator, tree, table, counts
        self._speculative: list[Entry] = []  # and KV that no checkpoint can use
        self._proven: list[Entry] = []
        self._current: OrderedDict[Node, int] = OrderedDict()  # each candidate's latest entry, stalest first
        self._awaited: OrderedDict[Node, None] = OrderedDict()  # of those, the ends of open conversations
        self._serial = count()

    def consider(self, node: Node) -> None:
        """Call after anything that may have made `node` evictable, or worth less."""
        self._push(node, next(self._serial))

    def consider_path(self, node: Node) -> None:
        self.consider(node)
        holders = (above for above in node.ancestry() if above.checkpoint and above is not node)
        for above in islice(holders, REFRESHED_ANCESTORS):
            self.consider(above)

    def refresh_stalest(self) -> None:
        for candidates in (self._current, self._awaited):  # the worth of the second changes faster
            for node in list(islice(candidates, REFRESHED_PER_REQUEST)):
                self.consider(node)

    def next_victims(self, limit: int) -> list[tuple[float, int]]:
        """The cheapest leaves, each with its unbranched chain: their worth, and the bytes that they hold."""
        spec, entries = self._allocator.spec, chain(self._speculative, self._proven)
        worths = {
            node: max(0.0, worth) for worth, serial, node in entries if self._current.get(node) == serial
        }
        victims = []
        for leaf in heapq.nsmallest(
            limit, (n for n in worths if not n.live_children), key=worths.__getitem__
        ):
            node, loss, size, worth = leaf, 0.0, 0, worths[leaf]
            while node.parent is not None and node.live_children <= 1 and not node.lock_ref:
                if node.checkpoint and node is not leaf:  # its own worth stands for the KV above it too
                    loss, worth = loss + worths.get(node, 0.0) * spec.state_bytes, 0.0
                held = spec.kv_bytes_per_token * node.length + spec.state_bytes * bool(node.checkpoint)
                node, loss, size = node.parent, loss + worth * held, size + held
            victims.append((loss / max(1, size), size))
        return sorted(victims)

    def make_room(
        self,
        pages: int,
        slots: int,
        worth: float = math.inf,
        speculative: bool = False,
        override_hints: bool = False,
    ) -> bool:
        """Evict entries worth at most `worth` until the pages and slots fit. Says whether they do."""
        if self._allocator.fits(pages, slots):
            return True
        # An admission is large and is tried again, so it would keep emptying the cache around the hints.
        kept = self.hints.held_alone() if pages and slots and not override_hints else (0, 0)
        if not self._could_fit(pages, slots, *kept):
            return False
        while not self._allocator.fits(pages, slots):
            if victim := self._cheapest(worth, speculative):
                self.evict(victim)
            elif override_hints and self.hints.expiry:
                self.hints.drop_oldest()
            else:
                return False
        return True

    def evict(self, node: Node) -> None:
        """Drop a node's checkpoint, then the KV that only it could use."""
        self._drop(node)
        if node.checkpoint:
            self._table.remove(node.checkpoint)
            self._counts["evicted_checkpoints"] += bool(self._allocator.spec.state_bytes)
        while node.parent is not None and not (node.live_children or node.lock_ref or node.checkpoint):
            self._drop(node)
            self._counts["evicted_tokens"] += node.length
            self._counts["prewarm_wasted_tokens"] += node.length * node.prewarmed
            self._allocator.free_pages(self._tree.take_pages(node))
            node = node.parent
        self.consider(node)
        self._tree.trim_ghosts()

    def evict_below(self, root: Node) -> None:
        nodes = list(root.descendants())
        for node in nodes:
            self.hints.drop(node)
        for node in reversed(nodes):
            if self._worth(node) is not None:
                self.evict(node)
        for node in [root, *root.descendants()]:
            for child in list(node.children.values()):
                if child.pages is None:
                    self._tree.forget(child)

    def _push(self, node: Node, serial: int) -> None:
        """Values the node afresh. Among entries of equal worth, the lowest serial number goes first."""
        self._drop(node)
        worth = self._worth(node)
        if worth is None:
            return
        if node.mark and awaiting(node.mark.kind, node.mark.lineage, node.end):
            self._awaited[node] = None
        proven = node.checkpoint and node.mark and not node.mark.speculative
        self._current[node] = serial
        heap = self._proven if proven else self._speculative
        heapq.heappush(heap, (worth, serial, node))
        if len(heap) > 2 * len(self._current) + 64:
            heap[:] = [entry for entry in heap if self._current.get(entry[2]) == entry[1]]
            heapq.heapify(heap)

    def _drop(self, node: Node) -> None:
        self._current.pop(node, None)
        self._awaited.pop(node, None)

    def _could_fit(self, pages: int, slots: int, kept_tokens: int, kept_checkpoints: int) -> bool:
        """This is asked first, so that nothing is evicted for what locks, pins and hints rule out anyway."""
        spec, allocator = self._allocator.spec, self._allocator
        tokens = (allocator.used_pages + pages) * spec.page_size - self._tree.evictable_size + kept_tokens
        slots += allocator.slots.used - self._table.unpinned + kept_checkpoints
        needed = tokens * spec.kv_bytes_per_token + slots * spec.state_bytes
        return tokens <= spec.max_tokens and needed <= spec.budget_bytes

    def _worth(self, node: Node) -> float | None:
        """None if evicting the node is not allowed, or would free nothing."""
        if node.pages is None or node.parent is None or node in self.hints.expiry:
            return None
        is_leaf = not node.live_children and not node.lock_ref
        if node.checkpoint is None:
            return -1.0 if is_leaf else None
        if node.checkpoint.pins or not (is_leaf or self._allocator.spec.state_bytes):
            return None
        return self.policy.worth(node)

    def _cheapest(self, limit: float, speculative: bool) -> Node | None:
        heaps = [self._speculative] if speculative else [self._speculative, self._proven]
        checked: set[Node] = set()
        while any(heaps):
            heap = min(filter(None, heaps), key=lambda heap: heap[0][:2])
            worth, serial, node = heap[0]
            if self._current.get(node) != serial:
                heapq.heappop(heap)
            elif node in checked or (not self.policy.drifts and self._worth(node) == worth):
                return node if worth <= limit else None
            else:
                # The entry keeps its serial number. Behind its ties, it would have them all checked too.
                heapq.heappop(heap)
                checked.add(node)
                self._push(node, serial)
        return None
