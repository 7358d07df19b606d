"""The radix tree of token prefixes records who shares which KV pages, and which of them are locked.

Live nodes own pages and hang together from the root. Below them hang ghost entries, as in ARC: nodes whose KV
was evicted, and which keep only their tokens so that branch points and reuse are still seen.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from warmstate.cache.forgotten import ForgottenPrefixes
from warmstate.cache.policy.placement import Kind
from warmstate.cache.policy.reuse import ReuseRecord
from warmstate.cache.tokens import TOKEN_BYTES, Ids, PrefixKey, common_length
from warmstate.cache.windows import Window
from warmstate.core.scores import Scores

GHOST_NODE_BYTES = 800  # A node takes this much of the interpreter's memory, apart from its tokens.


@dataclass(slots=True, eq=False)
class Checkpoint:
    """A checkpoint is a frozen slot and a window. In a model with neither, it still scores its prefix."""

    key: PrefixKey
    slot: int
    node: "Node"
    window: Window
    pins: int = 0

    @property
    def valid(self) -> bool:
        return self.node.checkpoint is self


@dataclass(slots=True, eq=False)
class Node:
    """A node covers the tokens [end - length, end). Its reuse record and its checkpoint stand at `end`."""

    parent: "Node | None"
    tokens: bytes
    end: int
    pages: Ids | None  # A ghost has none.
    salt: str
    children: dict[bytes, "Node"] = field(default_factory=dict)
    live_children: int = 0
    lock_ref: int = 0  # This counts the node's holders and its locked children.
    keep_ref: int = 0  # This counts clients' hints in the same way.
    checkpoint: Checkpoint | None = None
    record: ReuseRecord | None = None
    stored: PrefixKey | None = None  # The disk tier took its checkpoint under this key.
    prewarm: Kind | None = None  # A prewarm of this kind computed its KV, and no request has used that.
    scores: Scores | None = None  # These are its tokens' log-probabilities. See scores.py.

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def prewarmed(self) -> bool:
        """Tells whether the node's KV was computed ahead of time, and is still waiting to be used."""
        return self.prewarm is not None and self.pages is not None

    @property
    def is_unlocked_leaf(self) -> bool:
        return not (self.live_children or self.lock_ref)

    def ancestry(self) -> Iterator["Node"]:
        """Yields this node and those above it, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def descendants(self) -> Iterator["Node"]:
        pending = list(self.children.values())
        while pending:
            node = pending.pop()
            pending += node.children.values()
            yield node

    def path_pages(self) -> Ids:
        parts = [node.pages for node in self.ancestry() if node.pages is not None]
        return np.concatenate([np.empty(0, np.int32), *reversed(parts)])

    def path_tokens(self) -> Ids:
        return np.frombuffer(b"".join(reversed([node.tokens for node in self.ancestry()])), np.int32)


@dataclass(frozen=True)
class Match:
    """A match says how much of a prompt the cache knows: restored <= matched <= seen <= limit."""

    restored: int = 0  # These tokens have KV and, at their end, a checkpoint.
    matched: int = 0  # These tokens have KV.
    seen: int = 0  # Some earlier sequence began with these tokens, whether or not it is still cached.
    diverged: bool = False  # That sequence went on differently.
    at_turn: bool = False  # The two differ just where the template was expected to render the turn anew.
    proposed: int = 0  # The deepest checkpoint within `matched` was proposed here.
    limit: int = 0  # No more could be restored, since the page with the last token always runs.
    forgotten: int = 0  # If this exceeds `seen`, at least so many were seen, but the tree has lost them.
    is_unsure: bool = False  # Still more may have been seen.
    is_bypassed: bool = False  # The prompt was not looked up.
    # If the prompt diverged, these are the tokens with which that sequence went on after `seen`.
    earlier: bytes = field(default=b"", compare=False, repr=False)

    @property
    def checkpoint_evicted(self) -> bool:
        return self.proposed > self.restored


class MatchResult(NamedTuple):
    match: Match
    last_node: Node | None  # The usable prefix ends in this node.
    deepest_record: ReuseRecord | None


class RadixTree:
    def __init__(self, page_size: int, ghost_limit: int, on_forget: Callable[[ReuseRecord], None]) -> None:
        self.page_size = page_size
        self.roots: dict[str, Node] = {}
        self.evictable_size = 0  # Both sizes count tokens.
        self.protected_size = 0
        self.ghost_bytes = 0
        self.forgotten = ForgottenPrefixes(ghost_limit // 4)
        self._max_ghost_bytes = ghost_limit
        self._ghosts: OrderedDict[Node, None] = OrderedDict()
        self._on_forget = on_forget
        self._page_bytes = page_size * TOKEN_BYTES

    def root(self, salt: str) -> Node:
        if salt not in self.roots:
            self.roots[salt] = Node(None, b"", 0, np.empty(0, np.int32), salt)
        return self.roots[salt]

    def roots_under(self, salt_prefix: str) -> list[Node]:
        return [root for salt, root in self.roots.items() if salt.startswith(salt_prefix)]

    def match_prefix(self, tokens: Ids, salt: str, needs_state: bool) -> MatchResult:
        """Looks a prompt up, and changes nothing. Its last token always runs, and so is never matched."""
        limit = max(0, len(tokens) - 1) // self.page_size * self.page_size
        if salt not in self.roots:
            return MatchResult(Match(limit=limit), None, None)
        restored = matched = seen = proposed = 0
        node, usable, deepest = self.roots[salt], None, None
        for node, seen in self.walk(self.roots[salt], tokens[:-1]):
            whole = seen == node.end
            if whole and node.record:
                deepest = node.record
            if node.pages is not None:
                matched = seen
                if whole and node.record:
                    proposed = seen
                if not needs_state or (whole and node.checkpoint):
                    restored, usable = seen, node
        diverged = seen < limit and (seen < node.end or bool(node.children))
        at_turn = diverged and seen == node.end and node.record is not None and node.record.kind == Kind.TURN
        return MatchResult(
            Match(restored, matched, seen, diverged, at_turn, proposed, limit), usable, deepest
        )

    def continuation(self, salt: str, prefix: Ids, count: int) -> bytes:
        """Returns up to `count` tokens that follow a known prefix. A fork gives its newest branch."""
        node = [self.roots[salt], *self.nodes_along(prefix, salt)][-1]
        start, size = (len(prefix) - node.end + node.length) * TOKEN_BYTES, count * TOKEN_BYTES
        tokens = node.tokens[start : start + size]
        while len(tokens) < size and node.children:
            node = next(reversed(node.children.values()))
            tokens += node.tokens[: size - len(tokens)]
        return tokens

    def nodes_along(self, tokens: Ids, salt: str) -> list[Node]:
        """Returns the nodes that the tokens reach, ghosts included."""
        return [node for node, _ in self.walk(self.roots[salt], tokens)] if salt in self.roots else []

    def walk(self, node: Node, tokens: Ids) -> Iterator[tuple[Node, int]]:
        """Yields the nodes below `node` that `tokens` runs through, each with the position matched in it."""
        base = node.end
        data = tokens[base:].tobytes()
        while True:
            offset = (node.end - base) * TOKEN_BYTES
            child = node.children.get(data[offset : offset + self._page_bytes])
            if child is None:
                return
            if not data.startswith(child.tokens, offset):
                shared = common_length(np.frombuffer(child.tokens, np.int32), tokens[node.end :])
                yield child, node.end + shared - shared % self.page_size
                return
            yield child, child.end
            node = child

    def split(self, node: Node, position: int) -> Node:
        """Returns a node that ends at `position`, at or above `node`. `node` itself keeps its end."""
        while node.parent is not None and node.parent.end >= position:
            node = node.parent
        parent = node.parent
        if node.end == position or parent is None:
            return node
        length = position - parent.end
        upper = Node(parent, node.tokens[: length * TOKEN_BYTES], position, None, node.salt)
        upper.lock_ref, upper.keep_ref = min(node.lock_ref, 1), min(node.keep_ref, 1)
        upper.prewarm = node.prewarm
        if node.scores is not None:
            upper.scores, node.scores = node.scores[:length].copy(), node.scores[length:].copy()
        node.parent, node.tokens = upper, node.tokens[length * TOKEN_BYTES :]
        parent.children[upper.tokens[: self._page_bytes]] = upper
        upper.children[node.tokens[: self._page_bytes]] = node
        if node.pages is None:
            self._ghosts[upper] = None
            self.ghost_bytes += GHOST_NODE_BYTES
        else:
            cut = length // self.page_size
            upper.pages, node.pages = node.pages[:cut].copy(), node.pages[cut:].copy()
            upper.live_children = 1
        return upper

    def split_all(self, node: Node, positions: list[int]) -> list[Node]:
        """Splits at rising positions. Halving them keeps a long node from being copied once for each."""
        if not positions:
            return []
        middle = len(positions) // 2
        upper = self.split(node, positions[middle])
        above = self.split_all(upper, positions[:middle])
        return [*above, upper, *self.split_all(node, positions[middle + 1 :])]

    def merge_into_child(self, node: Node) -> None:
        """Undoes a split at which nothing stands any more."""
        if len(node.children) != 1 or node.record or node.checkpoint or node.parent is None:
            return
        (child,) = node.children.values()
        held = (node.lock_ref, node.keep_ref) != (min(child.lock_ref, 1), min(child.keep_ref, 1))
        if held or node.pages is None or child.pages is None or node.prewarm != child.prewarm:
            return
        if node.scores is not None:
            if child.scores is None:
                return
            child.scores = np.concatenate([node.scores, child.scores])
        child.parent, child.tokens = node.parent, node.tokens + child.tokens
        child.pages = np.concatenate([node.pages, child.pages])
        node.parent.children[node.tokens[: self._page_bytes]] = child
        node.pages = None

    def insert(self, node: Node, tokens: Ids, pages: Ids, prewarm: Kind | None) -> tuple[Node, list[Ids]]:
        """Extends the path below `node` to cover `tokens`, taking over pages from the table `pages`.

        Returns the last node, and the pages that the tree did not take because it had their KV already.
        """
        duplicates = []
        for child, matched in list(self.walk(node, tokens)):
            child = self.split(child, matched)
            own = pages[node.end // self.page_size : matched // self.page_size]
            if child.pages is None:
                self._leave_ghosts(child)
                self._give_pages(node, child, own, prewarm)
            else:
                duplicates.append(own.copy())
            node = child
        if node.end < len(tokens):
            leaf = Node(node, tokens[node.end :].tobytes(), len(tokens), None, node.salt)
            node.children[leaf.tokens[: self._page_bytes]] = leaf
            own = pages[node.end // self.page_size : leaf.end // self.page_size]
            self._give_pages(node, leaf, own, prewarm)
            node = leaf
        return node, duplicates

    def inc_lock_ref(self, node: Node) -> None:
        """Moves the path to `node` from `evictable_size` to `protected_size`."""
        node.lock_ref += 1
        while node.lock_ref == 1 and node.parent is not None:
            self.evictable_size -= node.length
            self.protected_size += node.length
            node = node.parent
            node.lock_ref += 1

    def dec_lock_ref(self, node: Node) -> None:
        assert node.lock_ref > 0, "a node was unlocked twice"
        node.lock_ref -= 1
        while node.lock_ref == 0 and node.parent is not None:
            self.evictable_size += node.length
            self.protected_size -= node.length
            node = node.parent
            node.lock_ref -= 1
        self._drop_if_bare(node)

    def take_pages(self, leaf: Node) -> Ids:
        """Turns an unlocked live leaf into a ghost, and returns its pages."""
        pages, leaf.pages = leaf.pages, None
        assert pages is not None and leaf.parent is not None and leaf.is_unlocked_leaf
        leaf.scores = None
        leaf.parent.live_children -= 1
        self.evictable_size -= leaf.length
        self._ghosts[leaf] = None
        self.ghost_bytes += len(leaf.tokens) + GHOST_NODE_BYTES
        return pages

    def trim_ghosts(self) -> None:
        while self.ghost_bytes > self._max_ghost_bytes:
            self.forget(next(iter(self._ghosts)))

    def forget(self, ghost: Node) -> None:
        """Removes a ghost, and those below it."""
        assert ghost.parent is not None
        del ghost.parent.children[ghost.tokens[: self._page_bytes]]
        sums = {ghost.parent: self.forgotten.sum_of(ghost.salt, ghost.parent.path_tokens())}
        for node in [ghost, *ghost.descendants()]:
            assert node.parent is not None
            tokens = np.frombuffer(node.tokens, np.int32)
            sums[node] = self.forgotten.add(node.salt, tokens, node.parent.end, sums[node.parent])
            self._leave_ghosts(node)
            if node.record:
                self._on_forget(node.record)
            node.children.clear()  # This leaves no cycle for the garbage collector to find.
        self._drop_if_bare(ghost.parent)

    def _give_pages(self, parent: Node, node: Node, pages: Ids, prewarm: Kind | None) -> None:
        node.pages, node.prewarm = pages.copy(), prewarm
        parent.live_children += 1
        self.evictable_size += node.length

    def _leave_ghosts(self, node: Node) -> None:
        del self._ghosts[node]
        self.ghost_bytes -= len(node.tokens) + GHOST_NODE_BYTES

    def _drop_if_bare(self, node: Node) -> None:
        if node.parent is None and not node.children and not node.lock_ref:
            del self.roots[node.salt]
