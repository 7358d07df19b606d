"""The evictor frees memory, lowest eviction score first, without scanning the tree.

A score changes with age and with a node's neighbours, so the heaps hold only estimates. The lowest entry is
scored again before it is evicted, and a few of the stalest are scored again with every request.
"""

import heapq
from collections import Counter, OrderedDict
from itertools import chain, count, islice

from warmstate.cache.checkpoints import CheckpointTable
from warmstate.cache.policy.eviction_score import HELD_RATE, Policy
from warmstate.cache.policy.hints import Hints
from warmstate.cache.tree import Node, RadixTree

REFRESHED_PER_REQUEST = 24
REFRESHED_ANCESTORS = 8

Entry = tuple[float, int, Node]  # Among entries with equal scores, the lowest serial number goes first.


class Evictor:
    def __init__(self, tree: RadixTree, table: CheckpointTable, policy: Policy, counts: Counter[str]) -> None:
        self.policy = policy
        self.hints = Hints(table.allocator, on_drop=self.consider)
        self._allocator, self._tree, self._table, self._counts = table.allocator, tree, table, counts
        self._opportunistic: list[Entry] = []  # This heap also has the KV that no checkpoint can use.
        self._regular: list[Entry] = []
        self._valid: OrderedDict[Node, int] = OrderedDict()  # This has each node's serial, stalest first.
        self._open_turns: OrderedDict[Node, None] = OrderedDict()  # These candidates await a follow-up.
        self._held: set[Node] = set()  # These of them were held when they were last scored.
        self._serials = count()

    def set_time(self, seconds: float) -> None:
        self.hints.set_time(seconds)
        reuse = self.policy.reuse
        if reuse.follow_ups.calls.set_time(seconds, reuse.now):
            self._refresh_held()

    def consider(self, node: Node) -> None:
        """Call this after anything that may have made `node` evictable, or lowered its score."""
        self._push(node, next(self._serials))

    def consider_path(self, node: Node) -> None:
        self.consider(node)
        holders = (above for above in node.ancestry() if above.checkpoint and above is not node)
        for above in islice(holders, REFRESHED_ANCESTORS):
            self.consider(above)

    def refresh_stalest(self) -> None:
        for candidates in (self._valid, self._open_turns):  # The scores of open turns change faster.
            for node in list(islice(candidates, REFRESHED_PER_REQUEST)):
                self.consider(node)

    def next_victims(self, limit: int) -> list[tuple[float, int]]:
        """Returns the score and the bytes of the lowest leaves, each taken with its unbranched chain."""
        spec, entries = self._allocator.spec, chain(self._opportunistic, self._regular)
        scores = {node: max(0.0, score) for score, serial, node in entries if self._valid.get(node) == serial}
        scores |= {node: scores[node] / HELD_RATE for node in self._held}  # A loss is counted in tokens.
        leaves = (node for node in scores if not node.live_children)
        victims = []
        for leaf in heapq.nsmallest(limit, leaves, key=scores.__getitem__):
            node, loss, size, score = leaf, 0.0, 0, scores[leaf]
            while node.parent is not None and node.live_children <= 1 and not node.lock_ref:
                saved = self._table.bytes_of(node.checkpoint) if node.checkpoint else 0
                if node.checkpoint and node is not leaf:  # Its own score also stands for the KV above it.
                    loss, score = loss + scores.get(node, 0.0) * saved, 0.0
                held = round(node.length * spec.kv_bytes_per_token + saved)
                node, loss, size = node.parent, loss + score * held, size + held
            victims.append((loss / max(1, size), size))
        return sorted(victims)

    def make_room(
        self,
        pages: int,
        slots: int,
        max_score: float,
        blocks: int = 0,
        spare_only: bool = False,
        override_hints: bool = False,
    ) -> bool:
        """Evicts entries that score at most `max_score` until so much more fits. Tells whether it does.

        If `spare_only` is set, no regular checkpoint is evicted.
        """
        if self._allocator.fits(pages, slots, blocks):
            return True
        # An admission is large and is tried again, so it would keep emptying the cache around the hints.
        spares_hints = pages and slots and not override_hints
        kept_tokens, kept_slots, kept_blocks = self.hints.held_alone() if spares_hints else (0, 0, 0)
        tokens = pages * self._allocator.spec.page_size + kept_tokens
        if not self._could_fit(tokens, slots + kept_slots, blocks + kept_blocks):
            return False
        while not self._allocator.fits(pages, slots, blocks):
            victim = self._lowest(max_score, spare_only)
            if victim in self._held:  # Another's hold may have ended since it was scored.
                self._refresh_held()
                victim = self._lowest(max_score, spare_only)
            if victim:
                self.evict(victim)
            elif override_hints and self.hints.expiry:
                self.hints.drop_oldest()
            else:
                return False
        return True

    def evict(self, node: Node, is_counted: bool = True) -> None:
        """Drops a node's checkpoint, and then the KV that only this checkpoint could use."""
        self._drop(node)
        if node.checkpoint:
            self._table.remove(node.checkpoint)
            self._counts["evicted_checkpoints"] += is_counted and self._allocator.spec.needs_checkpoints
        while node.parent is not None and node.is_unlocked_leaf and not node.checkpoint:
            self._drop(node)
            self._counts["evicted_tokens"] += node.length * is_counted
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
            if self._score(node) is not None:
                self.evict(node, is_counted=False)  # It is deleted on request, not for room.
        for node in [root, *root.descendants()]:
            for child in list(node.children.values()):
                if child.pages is None:
                    self._tree.forget(child)

    def _refresh_held(self) -> None:
        for node in [node for node in self._open_turns if node in self._held]:
            self.consider(node)

    def _push(self, node: Node, serial: int) -> None:
        self._drop(node)
        score = self._score(node)
        if score is None:
            return
        if node.record and node.record.open_turn():
            self._open_turns[node] = None
        if self.policy.is_held(node):
            self._held.add(node)
        is_regular = node.checkpoint and node.record and not node.record.is_opportunistic
        self._valid[node] = serial
        heap = self._regular if is_regular else self._opportunistic
        heapq.heappush(heap, (score, serial, node))
        if len(heap) > 2 * len(self._valid) + 64:  # Most of its entries are out of date.
            heap[:] = [entry for entry in heap if self._valid.get(entry[2]) == entry[1]]
            heapq.heapify(heap)

    def _drop(self, node: Node) -> None:
        self._valid.pop(node, None)
        self._open_turns.pop(node, None)
        self._held.discard(node)

    def _could_fit(self, tokens: int, slots: int, blocks: int) -> bool:
        """This is asked first, so that nothing is evicted for what locks, pins and hints rule out anyway."""
        spec, allocator = self._allocator.spec, self._allocator
        tokens += allocator.used_pages * spec.page_size - self._tree.evictable_size
        slots += allocator.slots.used - self._table.unpinned
        blocks += allocator.locked_blocks.used
        return tokens <= spec.max_tokens and spec.bytes_of(tokens, slots, blocks) <= spec.budget_bytes

    def _score(self, node: Node) -> float | None:
        """Returns None if evicting the node is not allowed, or would free nothing."""
        if node.pages is None or node.parent is None or node in self.hints.expiry:
            return None
        if node.checkpoint is None:
            return -1.0 if node.is_unlocked_leaf else None
        if node.checkpoint.pins or not (self._allocator.spec.needs_checkpoints or node.is_unlocked_leaf):
            return None
        return self.policy.score(node)

    def _lowest(self, max_score: float, spare_only: bool) -> Node | None:
        heaps = [self._opportunistic] if spare_only else [self._opportunistic, self._regular]
        rescored: set[Node] = set()
        while any(heaps):
            heap = min(filter(None, heaps), key=lambda heap: heap[0][:2])
            score, serial, node = heap[0]
            if self._valid.get(node) != serial:
                heapq.heappop(heap)
            elif node in rescored or (not self.policy.drifts and self._score(node) == score):
                return node if score <= max_score else None
            else:
                # The entry keeps its serial number. If it went behind its ties, they would all be rescored.
                heapq.heappop(heap)
                rescored.add(node)
                self._push(node, serial)
        return None
