"""An audit slowly recounts everything in a cache, and raises AssertionError if an account is off."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.spans import NO_SLOT
from warmstate.cache.tree import Checkpoint, Node


def audit(cache: PrefixCache, held: Sequence[Checkpoint] = ()) -> None:
    """`held` are the checkpoints that are under `PrefixCache.hold`."""
    nodes = (node for root in cache.tree.roots.values() for node in root.descendants())
    live = [node for node in nodes if node.pages is not None]
    _audit_tree(cache, live, held)
    _audit_pages(cache, live)
    _audit_slots(cache, live, held)
    if cache.spec.window_tokens:
        _audit_blocks(cache, held)
    assert cache.allocator.used_bytes <= cache.spec.budget_bytes, "over budget"


def _audit_tree(cache: PrefixCache, live: list[Node], held: Sequence[Checkpoint]) -> None:
    holders = Counter(lease.last_node for lease in cache.leases)
    holders.update(checkpoint.node for checkpoint in held)
    for node in live:
        assert node.parent is not None and node.parent.pages is not None, "KV below a ghost"
        assert node.pages is not None and len(node.pages) * cache.spec.page_size == node.length
        if node.scores is not None:
            assert len(node.scores) == node.length and (node.parent.scores is not None or not node.parent.end)
        children = node.children.values()
        assert node.live_children == sum(child.pages is not None for child in children)
        assert node.lock_ref == holders[node] + sum(child.lock_ref > 0 for child in children), "lock count"
    assert cache.tree.protected_size == sum(node.length for node in live if node.lock_ref)
    assert cache.tree.evictable_size == sum(node.length for node in live if not node.lock_ref)
    assert cache.evictor.hints.kept_tokens == sum(node.length for node in live if node.keep_ref)


def _audit_pages(cache: PrefixCache, live: list[Node]) -> None:
    allocator = cache.allocator
    pages = [node.pages for node in live if node.pages is not None]
    for lease in cache.leases:
        shared = lease.cache_protected_len // cache.spec.page_size
        assert np.array_equal(lease.pages[:shared], lease.last_node.path_pages()), "stale page table"
        pages.append(lease.pages[shared:])
    owned = np.sort(np.concatenate([np.empty(0, np.int32), *pages]))
    assert np.array_equal(owned, np.flatnonzero(allocator.taken)), "a page has no owner, or two"
    assert allocator.extents.used == allocator.taken.any(axis=1).sum()


def _audit_blocks(cache: PrefixCache, held: Sequence[Checkpoint]) -> None:
    allocator = cache.allocator
    lockers = [*cache.leases, *(lease.pinned for lease in cache.leases if lease.pinned), *held]
    owned = set()
    for owners, references in (
        (cache.table.by_digest.values(), allocator.kept_blocks),
        (lockers, allocator.locked_blocks),
    ):
        blocks = np.concatenate([np.empty(0, np.int32), *(owner.window.blocks for owner in owners)])
        assert np.array_equal(np.bincount(blocks, minlength=len(references.counts)), references.counts)
        assert references.used == np.count_nonzero(references.counts)
        owned.update(blocks.tolist())
    assert len(owned) == allocator.blocks.used and owned.isdisjoint(allocator.blocks.idle), "a block is lost"


def _audit_slots(cache: PrefixCache, live: list[Node], held: Sequence[Checkpoint]) -> None:
    allocator = cache.allocator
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
    assert len(set(slots)) == len(slots) == allocator.slots.used, "a slot has no owner, or two"
    assert set(slots).isdisjoint(allocator.slots.idle), "a slot is both free and owned"
