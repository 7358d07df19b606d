"""Keeps KV and states in one tensor, so that they share one budget.

The tensor is the torch backend's KV pool, and a *line* of it is one token's KV. An extent or a slot is given
free lines when it is first used, and keeps them until the cache releases it. So a state is scattered, and
kernels find it through a table.
"""

import threading
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from warmstate.backends.batch import SequenceRows, token_indices
from warmstate.backends.triton.tiles import ELEMENTS, options
from warmstate.cache.spans import NO_SLOT

NO_LINE = -1
Lines = NDArray[np.int32]


def upload(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copies an array to the device. On CUDA the host does not wait for the copy."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device, copy=True)


def lines_needed(extents: int, extent_tokens: int, slots: int, slot_lines: int) -> int:
    """Returns enough for any mix in a budget that holds so many extents and two slots, or so many slots."""
    return max((extents + 1) * extent_tokens + 2 * slot_lines, (slots + 1) * slot_lines)


class Pool:
    """The disk tier's threads use the pool while steps run."""

    def __init__(self, kv: Tensor, extents: int, extent_tokens: int, slots: int, slot_lines: int) -> None:
        self.floats = kv.flatten(1).view(torch.float32)
        self.slot_table = torch.zeros(slots, slot_lines, dtype=torch.int32, device=kv.device)
        self._extents = np.full((extents, extent_tokens), NO_LINE, np.int32)
        self._slots = np.full((slots, slot_lines), NO_LINE, np.int32)
        self._free = np.arange(len(kv), dtype=np.int32)
        self._free_count = len(kv)
        self._lock = threading.Lock()

    def token_lines(self, indices: NDArray[np.int64]) -> Lines:
        extents, tokens = np.divmod(indices, self._extents.shape[1])
        with self._lock:
            fresh = np.unique(extents[self._extents[extents, 0] == NO_LINE])
            self._extents[fresh] = self._take(len(fresh), self._extents.shape[1])
            lines: Lines = self._extents[extents, tokens]
        return lines

    def slot_lines(self, slot: int) -> Tensor:
        with self._lock:
            if self._slots[slot, 0] == NO_LINE:
                self._slots[slot] = self._take(1, self._slots.shape[1])
                self.slot_table[slot].copy_(upload(self._slots[slot], self.slot_table.device))
        return self.slot_table[slot]

    def release(self, extents: Sequence[int], slots: Sequence[int]) -> None:
        with self._lock:
            for table, units in ((self._extents, list(extents)), (self._slots, list(slots))):
                lines = table[units]
                lines = lines[lines != NO_LINE]
                self._free[self._free_count : self._free_count + len(lines)] = lines
                self._free_count += len(lines)
                table[units] = NO_LINE

    def copy_state(self, slot: int, source: int) -> None:
        """Copies a state into a slot, or zeroes the slot if the source is NO_SLOT."""
        slot_lines, line_floats = self.slot_table.shape[1], self.floats.shape[1]
        launch = _copy_state[(triton.cdiv(slot_lines * line_floats, ELEMENTS),)]
        launch(
            self.floats,
            self.slot_table,
            slot,
            source,
            slot_lines,
            line_floats,
            NO_SLOT,
            ELEMENTS,
            **options(),
        )

    def _take(self, units: int, lines_each: int) -> Lines:
        first = self._free_count - units * lines_each
        assert first >= 0, "the cache keeps more resident than its budget"
        self._free_count = first
        return self._free[first : first + units * lines_each].reshape(units, lines_each)


@triton.jit
def state_places(
    slot_table: tl.tensor, slot: tl.tensor, offsets: tl.tensor, SLOT_LINES: tl.constexpr, LINE: tl.constexpr
) -> tl.tensor:
    """Returns the places of a state's floats in the pool. Offsets past its end must be masked."""
    numbers = offsets // LINE
    lines = tl.load(slot_table + slot.to(tl.int64) * SLOT_LINES + numbers, numbers < SLOT_LINES, 0)
    return lines.to(tl.int64) * LINE + offsets % LINE


@triton.jit(do_not_specialize=["slot", "source"])
def _copy_state(
    pool: tl.tensor,
    slot_table: tl.tensor,
    slot: tl.tensor,
    source: tl.tensor,
    SLOT_LINES: tl.constexpr,
    LINE: tl.constexpr,
    NO_SLOT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wanted = offsets < SLOT_LINES * LINE
    values = tl.full((BLOCK,), 0.0, tl.float32)
    if source != NO_SLOT:
        values = tl.load(pool + state_places(slot_table, source, offsets, SLOT_LINES, LINE), wanted)
    tl.store(pool + state_places(slot_table, slot, offsets, SLOT_LINES, LINE), values, wanted)


LEAST_SEQUENCES = 32
LEAST_TOKENS = 4096


class PageTables:
    """The page tables stay on the device, and a step sends only the entries that have changed."""

    def __init__(self, pool: Pool, page_size: int) -> None:
        self._pool = pool
        self._page_size = page_size
        # This gives the line of the pool for [a sequence's place in the batch, token].
        self.lines = pool.slot_table.new_zeros(LEAST_SEQUENCES, LEAST_TOKENS)
        self._sent: dict[int, NDArray[np.int32]] = {}  # Each place was last sent these pages.

    def forget(self) -> None:
        """Forgets what was sent, since after a release the same page may have other lines."""
        self._sent.clear()

    def update(self, sequences: Sequence[SequenceRows]) -> bool:
        """Returns whether `lines` has become another tensor."""
        tables = [each.pages[: triton.cdiv(each.stop, self._page_size)] for each in sequences]
        needed = len(tables), max(map(len, tables)) * self._page_size
        shape = [
            max(old, triton.next_power_of_2(new)) for old, new in zip(self.lines.shape, needed, strict=True)
        ]
        has_grown = shape != list(self.lines.shape)
        if has_grown:
            self.lines = self.lines.new_zeros(shape)
            self.forget()
        places, indices = [], []
        for number, pages in enumerate(tables):
            sent = self._sent.get(number, pages[:0])[: len(pages)]
            differs = np.append(sent != pages[: len(sent)], True)
            start, stop = int(differs.argmax()) * self._page_size, len(pages) * self._page_size
            places.append(number * shape[1] + np.arange(start, stop))
            indices.append(token_indices(pages, self._page_size, start, stop))
            self._sent[number] = pages.copy()
        lines = self._pool.token_lines(np.concatenate(indices))
        if len(lines):
            changes = upload(np.stack([np.concatenate(places), lines]), self.lines.device)
            self.lines.view(-1).index_copy_(0, changes[0], changes[1].to(torch.int32))
        return has_grown
