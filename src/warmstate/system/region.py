"""A region reserves much address space, but takes memory only where it has been written."""

from collections.abc import Sequence

import numpy as np

from warmstate.system.memory import PAGE_BYTES, Reservation

HUGE_PAGE_BYTES = 2 << 20


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Region:
    """A region has `count` units of `unit_bytes`, with some readable slack after them."""

    def __init__(self, count: int, unit_bytes: int, huge_pages: bool, grows: bool = False) -> None:
        """If the region `grows`, only as many bytes may be used as were passed to `grow`."""
        self.unit_bytes = unit_bytes
        size = count * unit_bytes
        self._memory = Reservation(size + 2 * HUGE_PAGE_BYTES, huge_pages)
        whole = self._memory.bytes
        self._start = -whole.ctypes.data % HUGE_PAGE_BYTES  # The units begin on a huge page.
        self.units = whole[self._start : self._start + size].reshape(count, unit_bytes)
        self.address: int = whole.ctypes.data + self._start
        self.grow(0 if grows else size)

    def grow(self, size_bytes: int) -> None:
        self._memory.commit(self._start + size_bytes + HUGE_PAGE_BYTES)

    def release(self, units: Sequence[int]) -> None:
        """Hands back the system pages that lie wholly within these units."""
        if not len(units):
            return
        ordered = np.sort(units)
        gaps = np.flatnonzero(np.diff(ordered) != 1) + 1
        for neighbours in np.split(ordered, gaps):
            start = round_up(int(neighbours[0]) * self.unit_bytes, PAGE_BYTES)
            stop = (int(neighbours[-1]) + 1) * self.unit_bytes // PAGE_BYTES * PAGE_BYTES
            if stop > start:
                self._memory.release(self._start + start, self._start + stop)

    def release_all(self) -> None:
        """Frees the memory now, whoever still refers to it. The addresses stay valid while anyone does."""
        self._memory.release(0, len(self._memory.bytes))
