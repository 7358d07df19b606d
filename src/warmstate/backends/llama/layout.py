"""Cuts a sequence that llama.cpp has saved into one row for each token, and joins rows into such a sequence.

A saved sequence is a header, and then a section for each KV cache, with the state somewhere among them. A
section is stored by columns: a record for each cell, then each layer's keys, then each layer's values.
`state_write` in llama.cpp's src/llama-kv-cache.cpp writes it.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from warmstate.backends.matrix import Bytes

HEADER_BYTES = 8
COUNTS = struct.Struct("<II")  # A section begins with its numbers of streams and of cells.
# After the records it says whether values are transposed, how many layers it has, and how it rotates them.
TENSORS = struct.Struct("<IIII")
TENSOR = struct.Struct("<iQ")  # Each tensor begins with its type and the size of a row.
RECORD_BYTES = (12, 24)  # A record begins with the position, and may have a token and two more axes.
UNKNOWN = "it is saved in a form that is not known"


class LayoutError(Exception):
    """A model's memory is not just rows and a state."""


class Column(NamedTuple):
    label: bytes  # These bytes come before the column, whatever the number of cells.
    width: int


Section = list[Column]


@dataclass(frozen=True)
class Layout:
    header: bytes
    before_state: list[Section]
    after_state: list[Section]

    @classmethod
    def find(cls, whole: bytes, state: bytes, tokens: int) -> Self:
        """Takes a sequence of an odd number of tokens, saved whole and as its state alone."""
        state = state[HEADER_BYTES:]
        groups: list[list[Section]] = [[]]
        offset = HEADER_BYTES
        try:
            while offset < len(whole):
                if state and whole.startswith(state, offset):
                    offset += len(state)
                    groups.append([])
                else:
                    groups[-1].append(_read_section(whole, offset, state, tokens))
                    offset += _size([groups[-1][-1]], tokens)
        except struct.error:
            raise LayoutError(UNKNOWN) from None
        if offset != len(whole) or len(groups) != 1 + bool(state):
            raise LayoutError(UNKNOWN)
        return cls(whole[:HEADER_BYTES], groups[0], groups[1] if state else [])

    @property
    def row_bytes(self) -> int:
        return sum(column.width for section in self.before_state + self.after_state for column in section)

    def cut(self, saved: Bytes, start: int, stop: int) -> Bytes:
        """Returns the rows of a saved sequence that has just these tokens, in their order."""
        rows = np.empty((stop - start, self.row_bytes), np.uint8)
        offset = 0
        for columns in self._columns(saved, len(rows)):
            positions = columns[0][:, :4].copy().view(np.int32)[:, 0]
            if not np.array_equal(np.sort(positions), np.arange(start, stop)):
                raise LayoutError("it does not keep one row for each token")
            for column in columns:
                rows[positions - start, offset : offset + column.shape[1]] = column
                offset += column.shape[1]
        return rows

    def join(self, rows: Bytes, state: Bytes) -> Bytes:
        """Returns the saved sequence that has these rows and this state."""
        sections = self.before_state + self.after_state
        saved = np.empty(len(state) + _size(sections, len(rows)), np.uint8)
        saved[:HEADER_BYTES] = np.frombuffer(self.header, np.uint8)
        state_start = HEADER_BYTES + _size(self.before_state, len(rows))
        saved[state_start : state_start + len(state) - HEADER_BYTES] = state[HEADER_BYTES:]
        offset = 0
        for columns in self._columns(saved, len(rows), writes_labels=True):
            for column in columns:
                column[:] = rows[:, offset : offset + column.shape[1]]
                offset += column.shape[1]
        return saved

    def _columns(self, saved: Bytes, cells: int, writes_labels: bool = False) -> list[list[Bytes]]:
        """Returns a view of each column of each section."""
        views = []
        last_start = len(saved) - _size(self.after_state, cells)
        for offset, sections in ((HEADER_BYTES, self.before_state), (last_start, self.after_state)):
            for records, *tensors in sections:
                columns = []
                for label, width in (records._replace(label=COUNTS.pack(1, cells)), *tensors):
                    start = offset + len(label)
                    if writes_labels:
                        saved[offset:start] = np.frombuffer(label, np.uint8)
                    offset = start + cells * width
                    columns.append(saved[start:offset].reshape(cells, width))
                views.append(columns)
        return views


def _size(sections: list[Section], cells: int) -> int:
    return sum(len(label) + cells * width for section in sections for label, width in section)


def _read_section(whole: bytes, offset: int, state: bytes, tokens: int) -> Section:
    if COUNTS.unpack_from(whole, offset) != (1, tokens):
        raise LayoutError(UNKNOWN)
    section = [Column(COUNTS.pack(1, tokens), _record_bytes(whole, offset + COUNTS.size, tokens))]
    offset += _size([section], tokens)
    are_values_transposed, layers, _, _ = TENSORS.unpack_from(whole, offset)
    if are_values_transposed:
        raise LayoutError("it runs without flash attention, so its values are not stored by token")
    section.append(Column(whole[offset : offset + TENSORS.size], 0))
    offset += TENSORS.size
    for _ in range(2 * layers):
        # Latent attention keeps no values, so the section may end early. No row is an odd number of bytes,
        # so the next section's count of cells cannot pass for the size of one.
        is_state = state and whole.startswith(state, offset)
        if offset == len(whole) or is_state or whole.startswith(section[0].label, offset):
            break
        section.append(Column(whole[offset : offset + TENSOR.size], TENSOR.unpack_from(whole, offset)[1]))
        offset += _size([section[-1:]], tokens)
    return section


def _record_bytes(whole: bytes, offset: int, tokens: int) -> int:
    """Returns the size at which the records' positions count the tokens."""
    for size in RECORD_BYTES:
        if all(struct.unpack_from("<i", whole, offset + size * cell) == (cell,) for cell in range(tokens)):
            return size
    raise LayoutError(UNKNOWN)
