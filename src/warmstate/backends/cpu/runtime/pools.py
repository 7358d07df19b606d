"""Holds the memory behind KV pages, state slots and the blocks of sliding windows.

An extent holds each group of paged layers in turn: first [layer][kv head][K, V][token][row], and then its
indexer's [layer][token][row]. A block holds the groups of window layers in the same way.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.matrix import Bytes
from warmstate.backends.memory import MemoryShape, float_bytes
from warmstate.cache.allocator import Units
from warmstate.cache.windows import BLOCK_TOKENS, Window
from warmstate.errors import ModelError
from warmstate.system.region import HUGE_PAGE_BYTES, Region, round_up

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
        self,
        memory: MemoryShape,
        kv_dtype: str,
        page_size: int,
        extent_tokens: int,
        extents: int,
        slots: int,
        blocks: int,
    ) -> None:
        self.memory = memory
        self.float_bytes = float_bytes(kv_dtype)
        self._extent_tokens = extent_tokens
        self._state_ranges = memory.state_ranges(kv_dtype)
        self._state_bytes = memory.state_bytes(kv_dtype)
        self._recent_start = self._state_bytes - memory.recent.state_bytes(kv_dtype)
        size = slot_bytes(memory, kv_dtype)
        try:
            self.kv = Region(extents, extent_tokens * memory.kv_bytes_per_token(kv_dtype), huge_pages=False)
            self.states = Region(slots, size, huge_pages=size % HUGE_PAGE_BYTES == 0)
            self.windows = Region(
                blocks, BLOCK_TOKENS * memory.window_bytes_per_token(kv_dtype), huge_pages=False
            )
        except OSError as error:
            problem = f"cannot reserve the cache's memory ({error.strerror})"
            raise ModelError(f"{problem}: lower --cache-memory") from error
        # These views of the regions are [extents or blocks, rows of a token, tokens, bytes].
        self.parts: list[Bytes] = []
        self._window_parts: list[Bytes] = []
        self.kv_layers: dict[str, KvLayer] = {}
        self.index_layers: dict[str, KvLayer] = {}
        add_paged = partial(_add_part, self.kv, self.parts, extent_tokens, page_size)
        add_window = partial(_add_part, self.windows, self._window_parts, BLOCK_TOKENS, BLOCK_TOKENS)
        for shape, layers in memory.attention_groups.items():
            value_bytes = 1 if kv_dtype == "int8" and not shape.window else self.float_bytes
            add = add_window if shape.window else add_paged
            self.kv_layers |= add(layers, 2 * shape.kv_heads, shape.row_bytes(kv_dtype), value_bytes)
            if row_bytes := shape.index_values * self.float_bytes:
                self.index_layers |= add(layers, 1, row_bytes, self.float_bytes)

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

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            self.windows.units[target] = self.windows.units[source]

    def read_windows(self, window: Window, stop: int) -> Bytes:
        data = np.zeros(sum(math.prod(shape) for shape in self._ring_shapes()), np.uint8)
        for rows, ring in self._ring_runs(window, stop, data):
            ring[:] = rows
        return data

    def write_windows(self, window: Window, stop: int, data: Bytes) -> None:
        for rows, ring in self._ring_runs(window, stop, data):
            rows[:] = ring

    def _ring_shapes(self) -> list[tuple[int, int, int]]:
        """A group's ring is [layer][kv head][K, V][token % window][row]."""
        groups = zip(self.memory.window_groups, self._window_parts, strict=True)
        return [(part.shape[1], shape.window, part.shape[3]) for shape, part in groups]

    def _ring_runs(self, window: Window, stop: int, data: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        """Yields views of a block and of a ring in `data`, for each run of tokens that is whole in both."""
        for part, shape in zip(self._window_parts, self._ring_shapes(), strict=True):
            ring, data = data[: math.prod(shape)].reshape(shape), data[math.prod(shape) :]
            size = shape[1]
            token = max(stop - size, window.first * BLOCK_TOKENS)
            while token < stop:
                number, place = divmod(token, BLOCK_TOKENS)
                count = min(stop - token, BLOCK_TOKENS - place, size - token % size)
                block = part[window.blocks[number - window.first]]
                yield block[:, place:][:, :count], ring[:, token % size :][:, :count]
                token += count

    def release(self, units: Units) -> None:
        self.kv.release(units.extents)
        self.states.release(units.slots)
        self.windows.release(units.blocks)

    def release_all(self) -> None:
        for region in (self.kv, self.states, self.windows):
            region.release_all()


def _add_part(
    region: Region,
    parts: list[Bytes],
    tokens: int,
    page_size: int,
    layers: tuple[str, ...],
    rows: int,
    row_bytes: int,
    value_bytes: int,
) -> dict[str, KvLayer]:
    """Takes the next bytes of each of a region's units for these layers, which keep `rows` rows a token."""
    start = sum(part[0].nbytes for part in parts)
    layer_bytes = rows * tokens * row_bytes
    part = region.units[:, start : start + len(layers) * layer_bytes]
    parts.append(part.reshape(len(part), -1, tokens, row_bytes))
    sizes = region.unit_bytes, tokens, page_size, value_bytes, row_bytes
    return {name: KvLayer(region.address + start + n * layer_bytes, *sizes) for n, name in enumerate(layers)}
