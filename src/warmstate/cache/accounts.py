"""The accounts say what the cache holds, in bytes and tokens by kind."""

from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.windows import blocks_in


def accounts(cache: PrefixCache) -> dict[str, int]:
    """Reads the running totals, so it is cheap enough to call at every step."""
    spec, allocator, tree = cache.spec, cache.allocator, cache.tree
    checkpoints = len(cache.table.by_digest) if spec.needs_checkpoints else 0
    live_slots = allocator.slots.used - checkpoints if spec.state_bytes else 0
    blocks = allocator.kept_blocks.used, allocator.blocks.used
    return _memory(cache, allocator.extents.used * spec.extent_tokens, checkpoints, live_slots, *blocks) | {
        "kept_bytes": cache.evictor.hints.kept_bytes,
        "evictable_tokens": tree.evictable_size,
        "protected_tokens": tree.protected_size,
        "private_tokens": allocator.used_pages * spec.page_size - tree.evictable_size - tree.protected_size,
        "pinned_checkpoints": len(cache.table.by_digest) - cache.table.unpinned,
        "leases": len(cache.leases),
    }


def accounts_under(cache: PrefixCache, salt_prefix: str) -> dict[str, int]:
    """Counts only the salts with this prefix. KV counts by the token here, since salts share extents."""
    spec = cache.spec
    roots = cache.tree.roots_under(salt_prefix)
    nodes = [node for root in roots for node in root.descendants() if node.pages is not None]
    leases = [lease for lease in cache.leases if lease.salt.startswith(salt_prefix)]
    checkpoints = [node.checkpoint for node in nodes if node.checkpoint]
    states, live_slots = len(checkpoints) * spec.needs_checkpoints, len(leases) * bool(spec.state_bytes)
    windows = [checkpoint.window for checkpoint in checkpoints]
    blocks = len(blocks_in(windows)), len(blocks_in(windows + [lease.window for lease in leases]))
    tokens = {
        "evictable_tokens": sum(node.length for node in nodes if not node.lock_ref),
        "protected_tokens": sum(node.length for node in nodes if node.lock_ref),
        "private_tokens": sum(lease.capacity - lease.cache_protected_len for lease in leases),
    }
    kept_states = sum(node in cache.evictor.hints.expiry for node in nodes)
    return _memory(cache, sum(tokens.values()), states, live_slots, *blocks) | {
        "kept_bytes": spec.bytes_at_most(sum(node.length for node in nodes if node.keep_ref), kept_states),
        **tokens,
        "pinned_checkpoints": sum(checkpoint.pins > 0 for checkpoint in checkpoints),
        "leases": len(leases),
    }


def _memory(
    cache: PrefixCache, tokens: int, checkpoints: int, live_slots: int, kept_blocks: int, blocks: int
) -> dict[str, int]:
    return {
        "budget_bytes": cache.spec.budget_bytes,
        "used_bytes": cache.spec.bytes_of(tokens, checkpoints + live_slots, blocks),
        "kv_bytes": tokens * cache.spec.kv_bytes_per_token,
        "checkpoint_bytes": cache.spec.bytes_of(0, checkpoints, kept_blocks),
        "live_state_bytes": cache.spec.bytes_of(0, live_slots, blocks - kept_blocks),
        "checkpoints": checkpoints,
        "live_slots": live_slots,
    }
