"""The memory behind KV pages and state slots.

An extent of KV is [layer][kv head][K, V][token][row], and then an indexer's [layer][token][row].
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.cpu.runtime.region import HUGE_PAGE_BYTES, Region, round_up
from warmstate.backends.matrix import Bytes
from warmstate.backends.memory import MemoryShape, float_bytes
from warmstate.errors import ModelError

MAX_SLOT_PADDING = 1.05


class KvLayer(NamedTuple):
    """Where a kernel finds one layer's keys and values."""

    address: int  # in the first extent
    extent_bytes: int
    extent_tokens: int
    page_size: int
    value_bytes: int  # 1 for int8, whose rows also hold scales
    row_bytes: int


def slot_bytes(shape: MemoryShape, kv_dtype: str) -> int:
    """Whole huge pages where that wastes little: a fresh slot then costs ten faults, not thousands."""
    size = shape.state_bytes(kv_dtype)
    padded = round_up(size, HUGE_PAGE_BYTES)
    return padded if padded <= MAX_SLOT_PADDING * size else size


class Pools:
    def __init__(
        self, shape: MemoryShape, kv_dtype: str, page_size: int, extent_tokens: int, extents: int, slots: int
    ) -> None:
        self.shape = shape
        self.float_bytes = float_bytes(kv_dtype)
        self._value_bytes = 1 if kv_dtype == "int8" else self.float_bytes
        self._row_bytes = shape.kv_row_bytes(kv_dtype)
        self._page_size = page_size
        self._extent_tokens = extent_tokens
        self._layout = shape.state_layout(kv_dtype)
        size = slot_bytes(shape, kv_dtype)
        try:
            self.kv = Region(extents, extent_tokens * shape.kv_bytes_per_token(kv_dtype), huge_pages=False)
            self.states = Region(slots, size, huge_pages=size % HUGE_PAGE_BYTES == 0)
        except OSError as error:
            problem = f"cannot reserve the cache's memory ({error.strerror})"
            raise ModelError(f"{problem}: lower --cache-memory") from error
        layers = shape.attention_layers
        self._layer_bytes = extent_tokens * 2 * shape.attention.kv_heads * self._row_bytes
        own, indexed = np.split(self.kv.units, [layers * self._layer_bytes], axis=1)
        self.kv_rows = own.reshape(extents, -1, extent_tokens, self._row_bytes)
        self.index_rows = indexed.reshape(
            extents, layers, extent_tokens, shape.index_values * self.float_bytes
        )

    def kv_layer(self, layer: int) -> KvLayer:
        return KvLayer(
            address=self.kv.address + layer * self._layer_bytes,
            extent_bytes=self.kv.unit_bytes,
            extent_tokens=self._extent_tokens,
            page_size=self._page_size,
            value_bytes=self._value_bytes,
            row_bytes=self._row_bytes,
        )

    def index_layer(self, layer: int) -> KvLayer:
        rows = self.index_rows[0, layer]
        return self.kv_layer(0)._replace(
            address=rows.ctypes.data, value_bytes=self.float_bytes, row_bytes=rows.shape[1]
        )

    def state_address(self, layer: int) -> int:
        """In the first slot, as are the next two."""
        return self.states.address + 4 * layer * self.shape.layer_state_floats

    def history_address(self, layer: int) -> int:
        return self.states.address + self._layout.convolutions + 4 * layer * self.shape.history_floats

    def ring_address(self, layer: int) -> int:
        return self.states.address + self._layout.windows + layer * self.shape.ring_values * self.float_bytes

    def recent_tokens(self, slot: int) -> NDArray[np.int32]:
        return self.state(slot)[self._layout.recent_tokens :].view(np.int32)

    def read_kv(self, indices: NDArray[np.int64]) -> Bytes:
        extents, tokens = np.divmod(indices, self._extent_tokens)
        own, indexed = (
            rows[extents, :, tokens].reshape(len(indices), rows.shape[1] * rows.shape[3])
            for rows in (self.kv_rows, self.index_rows)
        )
        return np.concatenate([own, indexed], axis=1) if self.shape.index_values else own

    def write_kv(self, indices: NDArray[np.int64], data: Bytes) -> None:
        extents, tokens = np.divmod(indices, self._extent_tokens)
        start = 0
        for rows in (self.kv_rows, self.index_rows):
            _, count, _, width = rows.shape
            rows[extents, :, tokens] = data[:, start : start + count * width].reshape(
                len(indices), count, width
            )
            start += count * width

    def state(self, slot: int) -> Bytes:
        state: Bytes = self.states.units[slot, : self._layout.end]
        return state

    def release_all(self) -> None:
        self.kv.release_all()
        self.states.release_all()
