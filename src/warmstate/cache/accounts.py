"""What the cache holds, for people and for tests. Only `accounts` is cheap enough for every step."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.tokens import PrefixKey
from warmstate.cache.tree import Checkpoint, Node
from warmstate.plan import NO_SLOT

SUMMARY_KEYS = 2048
SUMMARY_VICTIMS = 256


class Summary(NamedTuple):
    """What a router needs to know of a cache."""

    keys: list[PrefixKey]  # of the latest checkpoints that are no mere guess
    room: list[float]  # rising numbers of new tokens
    losses: list[float]  # for each, what would be evicted for it, in tokens saved a request

    def loss(self, new_tokens: int) -> float:
        return float(np.interp(new_tokens, self.room, self.losses))


def summary(cache: PrefixCache) -> Summary:
    checkpoints = reversed(cache.table.by_digest.values())
    proven = (each.key for each in checkpoints if each.node.mark and not each.node.mark.speculative)
    spec = cache.spec
    free = spec.budget_bytes - cache.memory.used_bytes - 2 * spec.state_bytes
    worths, sizes = np.array([(0.0, free), *cache.evictor.next_victims(SUMMARY_VICTIMS)]).T
    room, losses = sizes.cumsum() / spec.kv_bytes_per_token, (worths * sizes).cumsum()
    return Summary(list(islice(proven, SUMMARY_KEYS)), room.tolist(), losses.tolist())


def accounts(cache: PrefixCache) -> dict[str, int]:
    spec, memory = cache.spec, cache.memory
    checkpoints = len(cache.table.by_digest) if spec.state_bytes else 0
    tree_tokens = cache.tree.evictable_size + cache.tree.protected_size
    return {
        "budget_bytes": spec.budget_bytes,
        "used_bytes": memory.used_bytes,
        "kv_bytes": memory.extents.used * spec.extent_bytes,
        "checkpoint_bytes": checkpoints * spec.state_bytes,
        "live_state_bytes": (memory.slots.used - checkpoints) * spec.state_bytes,
        "kept_bytes": cache.evictor.hints.kept_bytes,
        "evictable_tokens": cache.tree.evictable_size,
        "protected_tokens": cache.tree.protected_size,
        "private_tokens": memory.used_pages * spec.page_size - tree_tokens,
        "checkpoints": checkpoints,
        "pinned_checkpoints": len(cache.table.by_digest) - cache.table.unpinned,
        "live_slots": memory.slots.used - checkpoints,
        "leases": len(cache.leases),
    }


def outline(cache: PrefixCache, salt_prefix: str, max_branches: int = 200) -> list[dict[str, Any]]:
    """The live tree under some salts as unbranched runs, in depth-first order. It holds no tokens."""

    def live(node: Node) -> list[Node]:
        return [child for child in node.children.values() if child.pages is not None]

    roots = [root for salt, root in cache.tree.roots.items() if salt.startswith(salt_prefix)]
    pending = [(child, 0) for root in roots for child in live(root)]
    branches: list[dict[str, Any]] = []
    while pending and len(branches) < max_branches:
        node, depth = pending.pop()
        start, checkpoints = node.end - node.length, []
        while True:
            if node.checkpoint and node.mark and cache.spec.state_bytes:
                checkpoints.append({"position": node.end, "kind": node.mark.kind.name.lower()})
            if len(children := live(node)) != 1:
                break
            node = children[0]
        branches.append({"depth": depth, "start": start, "end": node.end, "checkpoints": checkpoints})
        pending += [(child, depth + 1) for child in children]
    return branches


def audit(cache: PrefixCache, held: Sequence[Checkpoint] = ()) -> None:
    """Recount everything, and raise AssertionError if an account is off. `held` are under `hold`."""
    spec, memory, tree = cache.spec, cache.memory, cache.tree
    live = [node for root in tree.roots.values() for node in root.descendants() if node.pages is not None]
    holders = Counter([*(lease.last_node for lease in cache.leases), *(each.node for each in held)])
    for node in live:
        assert node.parent is not None and node.parent.pages is not None, "KV below a ghost"
        assert node.pages is not None and len(node.pages) * spec.page_size == node.length
        children = node.children.values()
        assert node.live_children == sum(child.pages is not None for child in children)
        assert node.lock_ref == holders[node] + sum(child.lock_ref > 0 for child in children), "lock count"
    assert tree.protected_size == sum(node.length for node in live if node.lock_ref)
    assert tree.evictable_size == sum(node.length for node in live if not node.lock_ref)
    assert cache.evictor.hints.kept_tokens == sum(node.length for node in live if node.keep_ref)

    pages = [node.pages for node in live if node.pages is not None]
    for lease in cache.leases:
        shared = lease.cache_protected_len // spec.page_size
        assert np.array_equal(lease.pages[:shared], lease.last_node.path_pages()), "stale page table"
        pages.append(lease.pages[shared:])
    owned = np.sort(np.concatenate([np.empty(0, np.int32), *pages]))
    assert np.array_equal(owned, np.flatnonzero(memory.taken)), "a page has no owner, or two"
    assert memory.extents.used == memory.taken.any(axis=1).sum()

    checkpoints = {node.checkpoint for node in live if node.checkpoint}
    assert checkpoints == set(cache.table.by_digest.values()), "a checkpoint has no KV"
    assert cache.table.unpinned == sum(not checkpoint.pins for checkpoint in checkpoints)
    pins = Counter([*(lease.pinned for lease in cache.leases if lease.pinned), *held])
    for checkpoint in checkpoints:
        assert checkpoint.pins == pins[checkpoint], "pin count"
    slots = [checkpoint.slot for checkpoint in checkpoints | set(pins)]
    for lease in cache.leases:
        slots += [lease.slot, *(save.replacement for save in lease.step_saves)]
    slots = [slot for slot in slots if slot != NO_SLOT]
    assert len(set(slots)) == len(slots) == memory.slots.used, "a slot has no owner, or two"
    assert set(slots).isdisjoint(memory.slots.idle), "a slot is both free and owned"
    assert memory.used_bytes <= spec.budget_bytes, "over budget"
