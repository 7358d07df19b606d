"""Holds the memory behind KV pages and state slots.

An extent holds each group of paged layers in turn: first [layer][kv head][K, V][token][row], and then its
indexer's [layer][token][row].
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
    """This says where a kernel finds one layer's keys and values."""

    address: int  # This lies in the first extent.
    extent_bytes: int
    extent_tokens: int
    page_size: int
    value_bytes: int  # The value 1 means int8, whose rows also hold scales.
    row_bytes: int


def slot_bytes(memory: MemoryShape, kv_dtype: str) -> int:
    """Rounds up to huge pages if that wastes little. A fresh slot then costs ten faults, not thousands."""
    size = memory.state_bytes(kv_dtype)
    padded = round_up(size, HUGE_PAGE_BYTES)
    return padded if padded <= MAX_SLOT_PADDING * size else size


class Pools:
    def __init__(
        self, memory: MemoryShape, kv_dtype: str, page_size: int, extent_tokens: int, extents: int, slots: int
    ) -> None:
        self.memory = memory
        self.float_bytes = float_bytes(kv_dtype)
        self._page_size = page_size
        self._extent_tokens = extent_tokens
        self._state_ranges = memory.state_ranges(kv_dtype)
        self._state_bytes = memory.state_bytes(kv_dtype)
        self._recent_start = self._state_bytes - memory.recent.state_bytes(kv_dtype)
        size = slot_bytes(memory, kv_dtype)
        try:
            self.kv = Region(extents, extent_tokens * memory.kv_bytes_per_token(kv_dtype), huge_pages=False)
            self.states = Region(slots, size, huge_pages=size % HUGE_PAGE_BYTES == 0)
        except OSError as error:
            problem = f"cannot reserve the cache's memory ({error.strerror})"
            raise ModelError(f"{problem}: lower --cache-memory") from error
        self.parts: list[Bytes] = []  # These views of `kv` are [extents, rows of a token, tokens, bytes].
        self.kv_layers: dict[str, KvLayer] = {}
        self.index_layers: dict[str, KvLayer] = {}
        for shape, layers in memory.paged_groups.items():
            value_bytes = 1 if kv_dtype == "int8" else self.float_bytes
            self.kv_layers |= self._add_part(
                layers, 2 * shape.kv_heads, shape.row_bytes(kv_dtype), value_bytes
            )
            if row_bytes := shape.index_values * self.float_bytes:
                self.index_layers |= self._add_part(layers, 1, row_bytes, self.float_bytes)

    def _add_part(
        self, layers: tuple[str, ...], rows: int, row_bytes: int, value_bytes: int
    ) -> dict[str, KvLayer]:
        """Takes the next bytes of each extent for these layers, which each keep `rows` rows for a token."""
        start = sum(part[0].nbytes for part in self.parts)
        layer_bytes = rows * self._extent_tokens * row_bytes
        part = self.kv.units[:, start : start + len(layers) * layer_bytes]
        self.parts.append(part.reshape(len(part), -1, self._extent_tokens, row_bytes))
        sizes = self.kv.unit_bytes, self._extent_tokens, self._page_size, value_bytes, row_bytes
        return {
            name: KvLayer(self.kv.address + start + n * layer_bytes, *sizes) for n, name in enumerate(layers)
        }

    def state_address(self, layer: str) -> int:
        """Returns the address of the layer's state in the first slot."""
        return self.states.address + int(self._state_ranges[layer].start)

    def recent_tokens(self, slot: int) -> NDArray[np.int32]:
        return self.state(slot)[self._recent_start :].view(np.int32)

    def read_kv(self, indices: NDArray[np.int64]) -> Bytes:
        extents, tokens = np.divmod(indices, self._extent_tokens)
        pieces = [part[extents, :, tokens].reshape(len(indices), part[0, :, 0].size) for part in self.parts]
        return np.concatenate(pieces, axis=1) if len(pieces) > 1 else pieces[0]

    def write_kv(self, indices: NDArray[np.int64], data: Bytes) -> None:
        extents, tokens = np.divmod(indices, self._extent_tokens)
        ends = np.cumsum([part[0, :, 0].size for part in self.parts])
        for part, piece in zip(self.parts, np.split(data, ends, axis=1), strict=False):
            part[extents, :, tokens] = piece.reshape(len(indices), *part[0, :, 0].shape)

    def state(self, slot: int) -> Bytes:
        state: Bytes = self.states.units[slot, : self._state_bytes]
        return state

    def release_all(self) -> None:
        self.kv.release_all()
        self.states.release_all()
