"""A running sequence takes window blocks ahead of its tokens, and lets go of those behind its window."""

from warmstate.cache.allocator import Allocator
from warmstate.cache.lease import Lease
from warmstate.cache.windows import BLOCK_TOKENS, Window, blocks_for


class SlidingWindows:
    """In a model without windows, no block is ever missing, and nothing here has any effect."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._size = allocator.spec.window_tokens

    def begin(self, lease: Lease, saved: Window) -> None:
        """Shares a checkpoint's full blocks. `grow` then provides a block for a copy of the partial one."""
        full_blocks = lease.computed // BLOCK_TOKENS - saved.first
        self.move(lease, Window(saved.first, saved.blocks[:full_blocks]))

    def missing(self, lease: Lease, length: int) -> int:
        return max(0, blocks_for(length - lease.window.stop)) if self._size else 0

    def reach(self, lease: Lease, length: int) -> int:
        """Returns how many of the first `length` tokens need no further block."""
        return min(length, lease.window.stop) if self._size else length

    def grow(self, lease: Lease, count: int) -> None:
        blocks = self._allocator.take_blocks(count)
        if lease.pinned and lease.window.stop < lease.computed:
            lease.block_copy = int(lease.pinned.window.blocks[-1]), int(blocks[0])
        lease.window = lease.window.extended(blocks)

    def slide(self, lease: Lease) -> None:
        """This must follow a step's saves, since they share the blocks that are let go here."""
        lease.block_copy = None
        start = lease.computed - self._size
        if self._size and start // BLOCK_TOKENS > lease.window.first:
            self.move(lease, lease.window.cut(start, lease.window.stop))

    def after_jump(self, lease: Lease, length: int) -> Window:
        """Admission takes a window's worth of blocks ahead, which can hold any later window instead."""
        if self.reach(lease, length) == length:
            return lease.window
        ahead = lease.window.cut(lease.computed, lease.window.stop).blocks
        return Window(blocks_for(length) - len(ahead), ahead)

    def move(self, lease: Lease, window: Window) -> None:
        if self._size:
            self._allocator.locked_blocks.add(window.blocks)
            self._allocator.drop_blocks(lease.window.blocks, self._allocator.locked_blocks)
            lease.window = window
