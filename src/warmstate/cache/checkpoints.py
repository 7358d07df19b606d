"""The checkpoint table finds a slot by its prefix's digest. A pin keeps its memory from reuse."""

from warmstate.cache.allocator import Allocator
from warmstate.cache.tokens import PrefixKey
from warmstate.cache.tree import Checkpoint, Node
from warmstate.cache.windows import Window


class CheckpointTable:
    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self.by_digest: dict[bytes, Checkpoint] = {}
        self.unpinned = 0

    def add(self, key: PrefixKey, slot: int, node: Node, window: Window) -> Checkpoint:
        node.checkpoint = self.by_digest[key.digest] = Checkpoint(key, slot, node, window)
        self.unpinned += 1
        if len(window.blocks):
            self.allocator.kept_blocks.add(window.blocks)
        return node.checkpoint

    def remove(self, checkpoint: Checkpoint) -> None:
        """Hides the checkpoint from now on. If it is pinned, the last unpin frees its memory."""
        del self.by_digest[checkpoint.key.digest]
        checkpoint.node.checkpoint = None
        self.allocator.drop_blocks(checkpoint.window.blocks, self.allocator.kept_blocks)
        if not checkpoint.pins:
            self.unpinned -= 1
            self.allocator.free_slot(checkpoint.slot)

    def pin(self, checkpoint: Checkpoint) -> None:
        self.unpinned -= not checkpoint.pins
        checkpoint.pins += 1
        if len(checkpoint.window.blocks):
            self.allocator.locked_blocks.add(checkpoint.window.blocks)

    def unpin(self, checkpoint: Checkpoint) -> None:
        checkpoint.pins -= 1
        self.allocator.drop_blocks(checkpoint.window.blocks, self.allocator.locked_blocks)
        if checkpoint.pins:
            return
        if checkpoint.valid:
            self.unpinned += 1
        else:
            self.allocator.free_slot(checkpoint.slot)

    def bytes_of(self, checkpoint: Checkpoint) -> float:
        """Returns the checkpoint's slot, and its share of the blocks that it has in common with others."""
        spec, blocks = self.allocator.spec, checkpoint.window.blocks
        shares = float((1 / self.allocator.kept_blocks.counts[blocks]).sum()) if len(blocks) else 0.0
        return spec.state_bytes + shares * spec.block_bytes
