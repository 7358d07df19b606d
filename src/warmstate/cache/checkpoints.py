"""The checkpoint table finds a slot by its prefix's digest. A pin keeps a slot from being reused."""

from warmstate.cache.allocator import Allocator
from warmstate.cache.tokens import PrefixKey
from warmstate.cache.tree import Checkpoint, Node


class CheckpointTable:
    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self.by_digest: dict[bytes, Checkpoint] = {}
        self.unpinned = 0

    def add(self, key: PrefixKey, slot: int, node: Node) -> Checkpoint:
        node.checkpoint = self.by_digest[key.digest] = Checkpoint(key, slot, node)
        self.unpinned += 1
        return node.checkpoint

    def remove(self, checkpoint: Checkpoint) -> None:
        """Hides the checkpoint from now on. If it is pinned, the last unpin frees its slot."""
        del self.by_digest[checkpoint.key.digest]
        checkpoint.node.checkpoint = None
        if not checkpoint.pins:
            self.unpinned -= 1
            self.allocator.free_slot(checkpoint.slot)

    def pin(self, checkpoint: Checkpoint) -> None:
        self.unpinned -= not checkpoint.pins
        checkpoint.pins += 1

    def unpin(self, checkpoint: Checkpoint) -> None:
        checkpoint.pins -= 1
        if checkpoint.pins:
            return
        if checkpoint.valid:
            self.unpinned += 1
        else:
            self.allocator.free_slot(checkpoint.slot)
