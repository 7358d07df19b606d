"""Sends a batch to the device as the tables that kernels read, and runs small steps as CUDA graphs.

The tables go in one copy. There is a graph for each kind of step and each power of two of rows.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from warmstate.backends.batch import Batch
from warmstate.backends.rotation import Rotation
from warmstate.backends.triton.pool import NO_LINE, Lines, upload

ALIGNMENT = 4  # Triton compiles other code, which may round differently, for a table that is not so aligned.
Table = NDArray[Any]


class Step(NamedTuple):
    tokens: Tensor
    positions: Tensor  # These count tokens in the sequence, and are not rotary positions.
    kv_lines: Tensor
    angles: Tensor  # The shape is [rows, (cosines, sines), pairs].
    inputs: Tensor
    output_rows: Tensor
    draft_rows: Tensor
    journal_rows: Tensor  # Only a replay has these.
    sequences: Tensor  # The shape is [sequences, (first span, end span)].
    spans: Tensor  # The shape is [spans, (first row, end row, slot)].
    query_tiles: Tensor  # The shape is [tiles, (sequence, first row, rows)].


# A padded entry holds these values, or else 0. Such a row belongs to no span or tile, and stores no KV.
PADDING = {"positions": -1, "kv_lines": NO_LINE}
FLOATS = ("angles", "inputs")


def step_tables(
    batch: Batch, kv_lines: Lines, rotation: Rotation, tile_rows: int, journal_rows: Sequence[int] = ()
) -> dict[str, Table]:
    spans = [span[:3] for each in batch.sequences for span in each.spans]
    span_ends = np.cumsum([len(each.spans) for each in batch.sequences])
    tiles = [
        (number, each.first_row + first, min(tile_rows, each.rows - first))
        for number, each in enumerate(batch.sequences)
        for first in range(0, each.rows, tile_rows)
    ]
    tables = {
        "tokens": batch.tokens,
        "positions": np.concatenate([np.arange(each.start, each.stop) for each in batch.sequences]),
        "kv_lines": kv_lines,
        "angles": rotation.angles(batch.positions),
        "inputs": () if batch.inputs is None else batch.inputs,
        "output_rows": batch.output_rows,
        "draft_rows": batch.draft_rows,
        "journal_rows": journal_rows,
        "sequences": np.stack([[0, *span_ends[:-1]], span_ends], axis=1),
        "spans": spans,
        "query_tiles": tiles,
    }
    return {
        name: np.asarray(each, np.float32 if name in FLOATS else np.int32) for name, each in tables.items()
    }


def padded(tables: Mapping[str, Table], length: int) -> dict[str, Table]:
    """Pads every table that is not empty. None is longer than the step has rows."""
    longer = {}
    for name, table in tables.items():
        longer[name] = np.full(
            (length if len(table) else 0, *table.shape[1:]), PADDING.get(name, 0), table.dtype
        )
        longer[name][: len(table)] = table
    return longer


def packed(tables: Mapping[str, Table]) -> NDArray[np.int32]:
    parts = []
    for table in tables.values():
        parts += [table.ravel().view(np.int32), np.zeros(-table.size % ALIGNMENT, np.int32)]
    return np.concatenate(parts)


def unpacked(buffer: Tensor, tables: Mapping[str, Table]) -> Step:
    views, start = {}, 0
    for name, table in tables.items():
        view = buffer[start : start + table.size].view(table.shape)
        views[name] = view.view(torch.float32) if name in FLOATS else view
        start += table.size + -table.size % ALIGNMENT
    return Step(**views)


MOST_ROWS = 128

T = TypeVar("T")


class _Captured(NamedTuple):
    replay: Callable[[], None]
    tables: Tensor
    result: Any


class Graphs:
    """All graphs share their working memory, so a result is valid only until the next run."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.are_used = device.type == "cuda"
        self.last_key: Hashable = None  # This names the graph that ran last, or is None if the step had none.
        self._captured: dict[Hashable, _Captured] = {}
        self._shared: tuple[Any, torch.cuda.Stream] | None = None
        self._has_compiled = False
        self._held: Tensor | None = None

    def clear(self) -> None:
        self._captured.clear()
        self._shared = self.last_key = None

    def held(self, rows: Tensor) -> Tensor:
        """Returns a tensor that begins with these rows, the same for every step that may get a graph."""
        if len(rows) > MOST_ROWS:
            return rows
        if self._held is None:
            self._held = rows.new_zeros(MOST_ROWS, rows.shape[1])
        self._held[: len(rows)] = rows
        return self._held

    def run(self, kind: Hashable, tables: Mapping[str, Table], launch: Callable[[Step], T]) -> T:
        """Steps of one `kind` launch the same kernels on the same tensors. A kind of None gets no graph."""
        rows = triton.next_power_of_2(len(tables["tokens"]))
        if kind is None or rows > MOST_ROWS or not (self.are_used and self._has_compiled):
            self.last_key = None
            self._has_compiled = True  # The first step compiles its kernels, which a capture should not.
            return launch(unpacked(upload(packed(tables), self._device), tables))
        tables = padded(tables, rows)
        key = self.last_key = kind, tuple(table.shape for table in tables.values())
        fresh = upload(packed(tables), self._device)
        if key in self._captured:
            self._captured[key].tables.copy_(fresh)
        else:
            replay, result = self._capture(lambda: launch(unpacked(fresh, tables)))
            self._captured[key] = _Captured(replay, fresh, result)
        self._captured[key].replay()
        outcome: T = self._captured[key].result
        return outcome

    def _capture(self, launch: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Records the launches, without running any."""
        graph = torch.cuda.CUDAGraph()
        # Torch lends freed memory only to the stream that it was taken on.
        self._shared = self._shared or (torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device))
        memory, stream = self._shared
        # The disk tier's threads go on copying meanwhile.
        with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            result = launch()
        return graph.replay, result
