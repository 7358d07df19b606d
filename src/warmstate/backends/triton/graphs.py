"""Runs small steps as CUDA graphs, one for each kind of step and power of two of rows."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor

from warmstate.backends.triton.pool import upload
from warmstate.backends.triton.step import Step, Table, packed, padded, unpacked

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
        self.last_key: Hashable = None  # of the graph that ran last, or None if the last step had none
        self._captured: dict[Hashable, _Captured] = {}
        self._shared: tuple[Any, torch.cuda.Stream] | None = None
        self._has_compiled = False
        self._held: Tensor | None = None

    def clear(self) -> None:
        self._captured.clear()
        self._shared = self.last_key = None

    def held(self, rows: Tensor) -> Tensor:
        """A tensor that begins with these rows, and is the same one for every step that may get a graph."""
        if len(rows) > MOST_ROWS:
            return rows
        if self._held is None:
            self._held = rows.new_zeros(MOST_ROWS, rows.shape[1])
        self._held[: len(rows)] = rows
        return self._held

    def run(self, kind: Hashable, tables: Mapping[str, Table], launch: Callable[[Step], T]) -> T:
        """Steps of one `kind` launch the same kernels on the same tensors. One of None gets no graph."""
        rows = triton.next_power_of_2(len(tables["tokens"]))
        if kind is None or rows > MOST_ROWS or not (self.are_used and self._has_compiled):
            self.last_key = None
            self._has_compiled = True  # the first step compiles its kernels, which a capture should not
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
        """Nothing runs yet."""
        graph = torch.cuda.CUDAGraph()
        # Torch lends freed memory only to the stream that it was taken on.
        self._shared = self._shared or (torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device))
        memory, stream = self._shared
        # The disk tier's threads go on copying meanwhile.
        with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            result = launch()
        return graph.replay, result
