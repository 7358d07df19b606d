"""The cache's pages and slots lie in main memory, so that a small GPU can serve a large cache."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.matrix import Bytes
from warmstate.backends.memory import EntrySizes
from warmstate.cache.allocator import Units
from warmstate.system.memory import PAGE_BYTES
from warmstate.system.region import Region


class HostPools:
    def __init__(self, sizes: EntrySizes, extent_tokens: int, extents: int, slots: int) -> None:
        self._kv = Region(extents, extent_tokens * sizes.kv_bytes_per_token, huge_pages=False)
        self._rows = self._kv.units.reshape(-1, sizes.kv_bytes_per_token)
        self._slots = Region(slots, sizes.state_bytes, huge_pages=False)
        # A state is shorter than its slot while a sliding window is not yet full.
        self._state_sizes: dict[int, int] = {}

    def read_kv(self, indices: NDArray[np.int64]) -> Bytes:
        return self._rows[indices]

    def write_kv(self, indices: NDArray[np.int64], rows: Bytes) -> None:
        self._rows[indices] = rows

    def read_state(self, slot: int) -> Bytes:
        return self._slots.units[slot, : self._state_sizes[slot]]

    def write_state(self, slot: int, state: Bytes) -> None:
        self._slots.units[slot, : len(state)] = state
        self._state_sizes[slot] = len(state)

    def fill_slot(self, slot: int, write: Callable[[Bytes], Bytes]) -> None:
        """Lets `write` put a state straight into the slot. It returns the part that it has used."""
        self._state_sizes[slot] = len(write(self._slots.units[slot]))

    def make_resident(self, slots: list[int]) -> None:
        for slot in slots:
            self._slots.units[slot, ::PAGE_BYTES] = 0

    def release(self, units: Units) -> None:
        self._kv.release(units.extents)
        self._slots.release(units.slots)
