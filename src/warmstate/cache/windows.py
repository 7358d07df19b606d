"""Sliding windows are kept in blocks, which checkpoints and running sequences share.

A window's rows are only ever appended. So a checkpoint just refers to the blocks that cover its window, even
while the sequence that saved it goes on filling the last one. Any other sequence copies that block first.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.tokens import Ids

BLOCK_TOKENS = 16


class Window(NamedTuple):
    """This is a page table for part of a sequence: the token p is in `blocks[p // BLOCK_TOKENS - first]`."""

    first: int
    blocks: Ids

    @property
    def stop(self) -> int:
        return (self.first + len(self.blocks)) * BLOCK_TOKENS

    def cut(self, start: int, stop: int) -> "Window":
        """Returns the part that covers the tokens [start, stop). It never starts before this table."""
        first = max(self.first, start // BLOCK_TOKENS)
        return Window(first, self.blocks[first - self.first : blocks_for(stop) - self.first])

    def extended(self, blocks: Ids) -> "Window":
        return Window(self.first, np.concatenate([self.blocks, blocks]))

    def indices(self, start: int, stop: int) -> NDArray[np.int64]:
        """Returns the places of the tokens [start, stop) in the pool of blocks."""
        numbers, places = np.divmod(np.arange(start, stop), BLOCK_TOKENS)
        return np.asarray(self.blocks[numbers - self.first].astype(np.int64) * BLOCK_TOKENS + places)


NO_WINDOW = Window(0, np.empty(0, np.int32))


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def blocks_in(windows: Iterable[Window]) -> Ids:
    """Returns each block that any of these windows has, once."""
    return np.unique(np.concatenate([NO_WINDOW.blocks, *(window.blocks for window in windows)]))


class BlockReferences:
    """Counts one kind of reference to each block, and the blocks that have any."""

    def __init__(self, blocks: int) -> None:
        self.counts = np.zeros(blocks, np.int32)
        self.used = 0

    def add(self, blocks: Ids) -> None:
        self.counts[blocks] += 1
        self.used += int(np.count_nonzero(self.counts[blocks] == 1))

    def remove(self, blocks: Ids) -> Ids:
        """Returns the blocks that have no such reference left."""
        self.counts[blocks] -= 1
        unreferenced: Ids = blocks[self.counts[blocks] == 0]
        self.used -= len(unreferenced)
        return unreferenced
