"""The allocator draws KV pages, state slots and the blocks of sliding windows from one byte budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warmstate.cache.spans import NO_SLOT
from warmstate.cache.tokens import Ids
from warmstate.cache.windows import BLOCK_TOKENS, BlockReferences, blocks_for

MIN_EXTENT_TOKENS = 16
MAX_TOKENS = 2**31 - 1  # Token indices are int32.
SPARE_SLOTS, SPARE_BYTES = 16, 512 << 20
SLOTS_PER_REQUEST = 4  # Even a short request takes a live slot, two checkpoints in its prompt and one after.


@dataclass(frozen=True)
class CacheSpec:
    """A spec gives the sizes of a model's entries, and the budget. `state_bytes` is 0 without state."""

    kv_bytes_per_token: int
    state_bytes: int
    budget_bytes: int
    page_size: int = 1
    window_tokens: int = 0  # The longest sliding window has this length.
    window_bytes_per_token: int = 0  # All layers with a window keep this much of a token.

    def __post_init__(self) -> None:
        if self.page_size < 1 or self.kv_bytes_per_token < 1 or self.state_bytes < 0:
            raise ValueError("page_size and kv_bytes_per_token must be positive, and state_bytes at least 0")
        if self.max_tokens < 1:
            raise ValueError(
                f"a cache budget of {self.budget_bytes:,} bytes cannot hold one request: "
                f"this model needs at least {self.least_budget_bytes:,}"
            )

    @property
    def extent_tokens(self) -> int:
        """KV is charged and released in extents, since one token's row is less than a system page."""
        return math.ceil(MIN_EXTENT_TOKENS / self.page_size) * self.page_size

    @property
    def extent_bytes(self) -> int:
        return self.extent_tokens * self.kv_bytes_per_token

    @property
    def needs_checkpoints(self) -> bool:
        """Tells whether a prefix can be resumed only at a checkpoint, and not wherever its KV ends."""
        return bool(self.state_bytes or self.window_tokens)

    @property
    def block_bytes(self) -> int:
        return BLOCK_TOKENS * self.window_bytes_per_token

    @property
    def window_blocks(self) -> int:
        """Returns the most blocks that one window can touch."""
        return blocks_for(self.window_tokens) + 1 if self.window_tokens else 0

    @property
    def least_budget_bytes(self) -> int:
        return self._reserved_bytes + self.extent_bytes

    @property
    def _reserved_bytes(self) -> int:
        """KV leaves room for two states, so that a lone request can run however its pages are scattered."""
        return 2 * (self.state_bytes + self.window_blocks * self.block_bytes)

    @property
    def max_extents(self) -> int:
        return min(
            (self.budget_bytes - self._reserved_bytes) // self.extent_bytes, MAX_TOKENS // self.extent_tokens
        )

    @property
    def max_tokens(self) -> int:
        """Returns the length of the longest sequence that can run. Token indices stay below this too."""
        return self.max_extents * self.extent_tokens

    @property
    def max_slots(self) -> int:
        return self.budget_bytes // self.state_bytes if self.state_bytes else 0

    @property
    def max_blocks(self) -> int:
        return (
            min(self.budget_bytes // self.block_bytes, MAX_TOKENS // BLOCK_TOKENS)
            if self.window_tokens
            else 0
        )

    def bytes_of(self, tokens: int, states: int, blocks: int | None = None) -> int:
        """Returns the size of some KV and states. Unless `blocks` is given, each state has a whole window."""
        window_tokens = states * self.window_tokens if blocks is None else blocks * BLOCK_TOKENS
        windows = window_tokens * self.window_bytes_per_token
        return tokens * self.kv_bytes_per_token + states * self.state_bytes + windows

    def bytes_at_most(self, tokens: int, states: int) -> int:
        """Bounds the memory of some tokens with checkpoints among them, whose windows may overlap."""
        return self.bytes_of(tokens, states, min(states * self.window_blocks, blocks_for(tokens) + states))


class Units(NamedTuple):
    """These are the numbers of some pieces of memory in each pool."""

    extents: Sequence[int] = ()
    slots: Sequence[int] = ()
    blocks: Sequence[int] = ()


class UnitPool:
    """Numbers equal pieces of memory. A free one stays resident, for cheap reuse, until it is released."""

    def __init__(self, unit_bytes: int) -> None:
        self.unit_bytes = unit_bytes
        self.used = 0
        self.idle: list[int] = []
        self._released: list[int] = []
        self._never_used = 0

    @property
    def resident_bytes(self) -> int:
        return (self.used + len(self.idle)) * self.unit_bytes

    def take(self, count: int) -> list[int]:
        taken = _pop(self.idle, count)
        taken += _pop(self._released, count - len(taken))
        fresh = range(self._never_used, self._never_used + count - len(taken))
        self._never_used = fresh.stop
        self.used += count
        return [*taken, *fresh]

    def give(self, units: list[int]) -> None:
        self.idle += units
        self.used -= len(units)

    def release(self, excess_bytes: int) -> list[int]:
        if excess_bytes <= 0 or not self.unit_bytes:
            return []
        units = _pop(self.idle, -(-excess_bytes // self.unit_bytes))
        self._released += units
        return units


def _pop(stack: list[int], count: int) -> list[int]:
    start = max(0, len(stack) - count)
    popped = stack[start:]
    del stack[start:]
    return popped


def _without_repeats(values: Ids) -> Ids:
    """Returns the values with consecutive repeats removed."""
    return np.append(values[:-1][values[:-1] != values[1:]], values[-1])


class Allocator:
    """The allocator never evicts: callers make room first, until `fits` says yes."""

    def __init__(self, spec: CacheSpec) -> None:
        self.spec = spec
        self.extents = UnitPool(spec.extent_bytes)
        self.slots = UnitPool(spec.state_bytes)
        self.blocks = UnitPool(spec.block_bytes)
        self.kept_blocks = BlockReferences(spec.max_blocks)  # Checkpoints refer to these.
        self.locked_blocks = BlockReferences(spec.max_blocks)  # Leases and pinned checkpoints refer to these.
        self._pools = self.extents, self.slots, self.blocks
        self.used_pages = 0
        self._extent_pages = spec.extent_tokens // spec.page_size
        self._extent_tokens, self._max_extents = spec.extent_tokens, spec.max_extents
        self.taken = np.zeros((spec.max_extents, self._extent_pages), dtype=bool)
        self._partial: dict[int, None] = {}  # These extents have both taken and free pages.

    @property
    def used_bytes(self) -> int:
        return self.spec.bytes_of(self.extents.used * self._extent_tokens, self.slots.used, self.blocks.used)

    @property
    def resident_bytes(self) -> int:
        return sum(pool.resident_bytes for pool in self._pools)

    def fits(self, pages: int, slots: int, blocks: int = 0) -> bool:
        holes = self.extents.used * self._extent_pages - self.used_pages
        extents = max(0, -((holes - pages) // self._extent_pages))
        needed = self.used_bytes + self.spec.bytes_of(extents * self._extent_tokens, slots, blocks)
        return self.extents.used + extents <= self._max_extents and needed <= self.spec.budget_bytes

    def take_pages(self, count: int) -> Ids:
        self.used_pages += count
        parts, size = [np.empty(0, np.int64)], self._extent_pages
        while count and self._partial:
            extent = next(reversed(self._partial))
            holes = np.flatnonzero(~self.taken[extent])
            if len(holes) <= count:
                del self._partial[extent]
            parts.append(extent * size + holes[:count])
            count -= len(parts[-1])
        if count:
            extents = self.extents.take(-(-count // size))
            parts.append((np.array(extents)[:, None] * size + np.arange(size)).ravel()[:count])
            if count % size:
                self._partial[extents[-1]] = None
        pages = np.concatenate(parts).astype(np.int32)
        self.taken.ravel()[pages] = True
        return pages

    def free_pages(self, pages: Ids) -> None:
        if not len(pages):
            return
        taken = self.taken.ravel()
        indices = pages.astype(np.intp)  # Otherwise each use would convert them.
        assert taken[indices].all(), "a page was freed twice"
        taken[indices] = False
        self.used_pages -= len(pages)
        # Pages come in runs, so this is faster than np.unique.
        extents = _without_repeats(np.sort(_without_repeats(pages // self._extent_pages)))
        in_use = self.taken[extents].any(axis=1)
        emptied = extents[~in_use].tolist()
        for extent in self._partial.keys() & emptied:
            del self._partial[extent]
        self._partial.update(dict.fromkeys(extents[in_use].tolist()))
        self.extents.give(emptied)

    def take_slot(self) -> int:
        return self.slots.take(1)[0] if self.spec.state_bytes else NO_SLOT

    def free_slot(self, slot: int) -> None:
        if slot != NO_SLOT:
            self.slots.give([slot])

    def take_blocks(self, count: int) -> Ids:
        """Returns blocks that are locked once."""
        blocks = np.array(self.blocks.take(count), np.int32)
        self.locked_blocks.add(blocks)
        return blocks

    def drop_blocks(self, blocks: Ids, references: BlockReferences) -> None:
        """Removes one reference from each block, and frees those that have none of either kind."""
        if len(blocks):
            blocks = references.remove(blocks)
            is_free = self.kept_blocks.counts[blocks] + self.locked_blocks.counts[blocks] == 0
            self.blocks.give(blocks[is_free].tolist())

    def add_spare_slot(self, requests: int = 1) -> list[int]:
        """Returns a free slot to make resident, if too few are for so many requests at once.

        A step that is the first to touch a slot waits for the system, and so do all the requests in it.
        """
        slots, size = self.slots, self.spec.state_bytes
        room = self.spec.budget_bytes - self.resident_bytes
        if not 0 < size <= room:
            return []
        if len(slots.idle) >= min(SPARE_SLOTS, SPARE_BYTES // size) + SLOTS_PER_REQUEST * (requests - 1):
            return []
        taken = slots.take(len(slots.idle) + 1)
        slots.give(taken)
        return taken[-1:]

    def trim(self, limit_bytes: int) -> Units:
        """Returns free memory for the system, so that at most the limit stays resident."""
        return Units(*(pool.release(self.resident_bytes - limit_bytes) for pool in self._pools))
