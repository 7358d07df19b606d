"""The memory behind KV pages and state slots.

An extent of KV is [layer][kv head][K, V][token][head_dim].
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.kernels.cpu.runtime.region import HUGE_PAGE_BYTES, Region, round_up
from warmstate.kernels.matrix import Bytes
from warmstate.kernels.ops import MemoryShape

MAX_SLOT_PADDING = 1.05


class KvLayer(NamedTuple):
    """Where a kernel finds one layer's keys and values."""

    address: int  # in the first extent
    extent_bytes: int
    extent_tokens: int
    page_size: int
    value_bytes: int


def slot_bytes(shape: MemoryShape) -> int:
    """Whole huge pages where that wastes little: a fresh slot then costs ten faults, not thousands."""
    padded = round_up(shape.state_bytes, HUGE_PAGE_BYTES)
    return padded if padded <= MAX_SLOT_PADDING * shape.state_bytes else shape.state_bytes


class Pools:
    def __init__(
        self, shape: MemoryShape, kv_dtype: str, page_size: int, extent_tokens: int, extents: int, slots: int
    ) -> None:
        self.shape = shape
        self._page_size = page_size
        self._extent_tokens = extent_tokens
        self._value_bytes = 4 if kv_dtype == "float32" else 2
        self.kv = Region(extents, extent_tokens * shape.kv_bytes_per_token(kv_dtype), huge_pages=False)
        self.states = Region(slots, slot_bytes(shape), huge_pages=slot_bytes(shape) % HUGE_PAGE_BYTES == 0)
        row_bytes = shape.attention.head_dim * self._value_bytes
        self.kv_rows = self.kv.units.reshape(extents, -1, extent_tokens, row_bytes)

    def kv_layer(self, layer: int) -> KvLayer:
        return KvLayer(
            address=self.kv.address + layer * (self.kv.unit_bytes // self.shape.attention_layers),
            extent_bytes=self.kv.unit_bytes,
            extent_tokens=self._extent_tokens,
            page_size=self._page_size,
            value_bytes=self._value_bytes,
        )

    def state_address(self, layer: int) -> int:
        """In the first slot."""
        return self.states.address + 4 * layer * self.shape.layer_state_floats

    def read_kv(self, indices: NDArray[np.int64]) -> Bytes:
        extents, tokens = np.divmod(indices, self._extent_tokens)
        rows = self.kv_rows[extents, :, tokens]
        return rows.reshape(len(indices), self.kv.unit_bytes // self._extent_tokens)

    def write_kv(self, indices: NDArray[np.int64], data: Bytes) -> None:
        extents, tokens = np.divmod(indices, self._extent_tokens)
        rows = data.reshape(len(indices), self.kv_rows.shape[1], self.kv_rows.shape[3])
        self.kv_rows[extents, :, tokens] = rows

    def state(self, slot: int) -> Bytes:
        state: Bytes = self.states.units[slot, : self.shape.state_bytes]
        return state

    def release_all(self) -> None:
        self.kv.release_all()
        self.states.release_all()
