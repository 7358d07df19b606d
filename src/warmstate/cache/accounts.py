"""What the cache holds, in bytes and tokens by kind."""

from warmstate.cache.prefix_cache import PrefixCache


def accounts(cache: PrefixCache) -> dict[str, int]:
    """Cheap enough for every step."""
    spec = cache.spec
    allocator = cache.allocator
    checkpoints = len(cache.table.by_digest) if spec.state_bytes else 0
    tree_tokens = cache.tree.evictable_size + cache.tree.protected_size
    return {
        "budget_bytes": spec.budget_bytes,
        "used_bytes": allocator.used_bytes,
        "kv_bytes": allocator.extents.used * spec.extent_bytes,
        "checkpoint_bytes": checkpoints * spec.state_bytes,
        "live_state_bytes": (allocator.slots.used - checkpoints) * spec.state_bytes,
        "kept_bytes": cache.evictor.hints.kept_bytes,
        "evictable_tokens": cache.tree.evictable_size,
        "protected_tokens": cache.tree.protected_size,
        "private_tokens": allocator.used_pages * spec.page_size - tree_tokens,
        "checkpoints": checkpoints,
        "pinned_checkpoints": len(cache.table.by_digest) - cache.table.unpinned,
        "live_slots": allocator.slots.used - checkpoints,
        "leases": len(cache.leases),
    }


def accounts_under(cache: PrefixCache, salt_prefix: str) -> dict[str, int]:
    """The same for the salts with this prefix alone. KV counts by the token, since extents are shared."""
    spec = cache.spec
    roots = {root for salt, root in cache.tree.roots.items() if salt.startswith(salt_prefix)}
    nodes = [node for root in roots for node in root.descendants() if node.pages is not None]
    leases = [lease for lease in cache.leases if lease.salt.startswith(salt_prefix)]
    checkpoints = [node.checkpoint for node in nodes if node.checkpoint]
    states = len(checkpoints) if spec.state_bytes else 0
    live_slots = len(leases) if spec.state_bytes else 0
    protected_tokens = sum(node.length for node in nodes if node.lock_ref)
    evictable_tokens = sum(node.length for node in nodes if not node.lock_ref)
    private_tokens = sum(len(lease.pages) * spec.page_size - lease.cache_protected_len for lease in leases)
    kv_bytes = (protected_tokens + evictable_tokens + private_tokens) * spec.kv_bytes_per_token
    kept_tokens = sum(node.length for node in nodes if node.keep_ref)
    kept_states = sum(node in cache.evictor.hints.expiry for node in nodes)
    return {
        "budget_bytes": spec.budget_bytes,
        "used_bytes": kv_bytes + (states + live_slots) * spec.state_bytes,
        "kv_bytes": kv_bytes,
        "checkpoint_bytes": states * spec.state_bytes,
        "live_state_bytes": live_slots * spec.state_bytes,
        "kept_bytes": kept_tokens * spec.kv_bytes_per_token + kept_states * spec.state_bytes,
        "evictable_tokens": evictable_tokens,
        "protected_tokens": protected_tokens,
        "private_tokens": private_tokens,
        "checkpoints": states,
        "pinned_checkpoints": sum(checkpoint.pins > 0 for checkpoint in checkpoints),
        "live_slots": live_slots,
        "leases": len(leases),
    }
