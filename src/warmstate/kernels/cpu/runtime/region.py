"""Address space for much, with real pages only where it has been written."""

import contextlib
import mmap
from collections.abc import Sequence

import numpy as np

HUGE_PAGE_BYTES = 2 << 20
# Older Pythons lack the name. Linux, known here by its huge pages, needs the flag.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MADV_HUGEPAGE") else 0)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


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
        self._start = -whole.ctypes.data % HUGE_PAGE_BYTES  # units begin on a huge page
        self.units = whole[self._start : self._start + size].reshape(count, unit_bytes)
        self.address: int = whole.ctypes.data + self._start

    def release(self, units: Sequence[int]) -> None:
        """Hands back the system pages that lie wholly within these units."""
        if not len(units):
            return
        ordered = np.sort(units)
        gaps = np.flatnonzero(np.diff(ordered) != 1) + 1
        for neighbours in np.split(ordered, gaps):
            start = round_up(int(neighbours[0]) * self.unit_bytes, mmap.PAGESIZE)
            stop = (int(neighbours[-1]) + 1) * self.unit_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            if stop > start:
                self._mapping.madvise(mmap.MADV_DONTNEED, self._start + start, stop - start)

    def release_all(self) -> None:
        """Frees the memory now, whoever still refers to it. The addresses stay valid while anyone does."""
        self._mapping.madvise(mmap.MADV_DONTNEED)
