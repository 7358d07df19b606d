"""The memory behind KV pages and state slots: address space for all, and real pages only where written."""

import contextlib
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmstate.kernels.matrix import Bytes
from warmstate.kernels.ops import MemoryShape

HUGE_PAGE_BYTES = 2 << 20
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MADV_HUGEPAGE") else 0)


def advise_huge_pages(mapping: mmap.mmap, wanted: bool = True) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        mapping.madvise(mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE)


class Region:
    """`count` units of `unit_bytes`, with some readable slack after them."""

    def __init__(self, count: int, unit_bytes: int, huge_pages: bool) -> None:
        self.unit_bytes = unit_bytes
        size = count * unit_bytes
        self._mapping = mmap.mmap(-1, size + 2 * HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        advise_huge_pages(self._mapping, huge_pages)
        whole = np.frombuffer(self._mapping, np.uint8)
        self._start = -whole.ctypes.data % HUGE_PAGE_BYTES
        self.units = whole[self._start : self._start + size].reshape(count, unit_bytes)
        self.address: int = whole.ctypes.data + self._start

    def release(self, units: Sequence[int]) -> None:
        ordered = np.sort(units)
        for run in np.split(ordered, np.flatnonzero(np.diff(ordered) != 1) + 1) if len(units) else []:
            start = -(-int(run[0]) * self.unit_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            stop = (int(run[-1]) + 1) * self.unit_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            if stop > start:
                self._mapping.madvise(mmap.MADV_DONTNEED, self._start + start, stop - start)


def slot_bytes(shape: MemoryShape) -> int:
    """Whole huge pages where that wastes little: a fresh slot then costs ten faults, not thousands."""
    padded = -(-shape.state_bytes // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
    return padded if padded <= 1.05 * shape.state_bytes else shape.state_bytes


class Pools:
    def __init__(
        self, shape: MemoryShape, kv_dtype: str, page_size: int, extent_tokens: int, extents: int, slots: int
    ) -> None:
        self.shape, self.page_size, self.extent_tokens = shape, page_size, extent_tokens
        self.value_bytes = 4 if kv_dtype == "float32" else 2
        self.kv = Region(extents, extent_tokens * shape.kv_bytes_per_token(kv_dtype), huge_pages=False)
        self.states = Region(slots, slot_bytes(shape), huge_pages=slot_bytes(shape) % HUGE_PAGE_BYTES == 0)
        self.kv_rows = self.kv.units.reshape(
            extents, -1, extent_tokens, shape.attention.head_dim * self.value_bytes
        )

    def kv_address(self, layer: int) -> int:
        return self.kv.address + layer * (self.kv.unit_bytes // self.shape.attention_layers)

    def state_address(self, layer: int) -> int:
        return self.states.address + 4 * layer * self.shape.layer_state_floats

    def read_kv(self, indices: NDArray[np.int64]) -> Bytes:
        rows = self.kv_rows[indices // self.extent_tokens, :, indices % self.extent_tokens]
        return rows.reshape(len(indices), self.kv.unit_bytes // self.extent_tokens)

    def write_kv(self, indices: NDArray[np.int64], data: Bytes) -> None:
        rows = data.reshape(len(indices), self.kv_rows.shape[1], self.kv_rows.shape[3])
        self.kv_rows[indices // self.extent_tokens, :, indices % self.extent_tokens] = rows

    def state(self, slot: int) -> Bytes:
        state: Bytes = self.states.units[slot, : self.shape.state_bytes]
        return state
