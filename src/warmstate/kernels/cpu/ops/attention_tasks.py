"""Cuts a step's attention into tasks. The cut depends only on the step's shape, and changes no result."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from warmstate.kernels.batch import Batch
from warmstate.kernels.cpu.ops.attention import MAX_QUERIES, AttentionTask
from warmstate.kernels.cpu.runtime.structs import new_table
from warmstate.kernels.ops import AttentionShape


class AttentionTasks:
    def __init__(self, count: int) -> None:
        self.count = count
        self._table = new_table(AttentionTask, count)
        self.address = self._table.ctypes.data
        self._page_tables: list[NDArray[np.int32]] = []  # kept alive, since the tasks point to them

    def fill(self, batch: Batch, planned: Sequence[AttentionTask]) -> None:
        table = self._table
        table[:] = planned
        self._page_tables = [np.ascontiguousarray(sequence.pages) for sequence in batch.sequences]
        addresses = np.array([pages.ctypes.data for pages in self._page_tables])
        first_rows = np.array([sequence.first_row for sequence in batch.sequences])
        starts = np.array([sequence.start for sequence in batch.sequences])
        sequences = first_rows.searchsorted(table["first_row"], side="right") - 1
        table["pages"] = addresses[sequences]
        table["first_position"] = table["first_row"] + (starts - first_rows)[sequences]


def plan_attention(shape: AttentionShape, batch: Batch, threads: int) -> list[AttentionTask]:
    """The longest come first, so that no thread begins one when the others are about to finish."""
    return sorted(_plan(shape, [each.rows for each in batch.sequences], threads), key=_cost, reverse=True)


def _cost(task: AttentionTask) -> tuple[int, int]:
    """Of two tasks with as many tokens, the later one sees more keys."""
    return task.tokens, task.first_row


def _plan(shape: AttentionShape, sequence_rows: Sequence[int], threads: int) -> Iterator[AttentionTask]:
    """Page tables and positions are left for `fill`."""
    group = shape.heads // shape.kv_heads
    # With few tokens, threads that would idle take some of a group's heads each.
    parts = min(group, max(1, threads // (sum(sequence_rows) * shape.kv_heads)))
    task_heads = -(-group // parts)
    head_ranges = [
        (kv_head, kv_head * group + head, min(task_heads, group - head))
        for kv_head in range(shape.kv_heads)
        for head in range(0, group, task_heads)
    ]
    first_row = 0
    for rows in sequence_rows:
        fair_share = -(-rows * shape.kv_heads // threads)
        task_tokens = max(1, min(MAX_QUERIES // task_heads, fair_share))
        for start in range(0, rows, task_tokens):
            tokens = min(task_tokens, rows - start)
            for kv_head, first_head, heads in head_ranges:
                yield AttentionTask(
                    pages=0,
                    first_row=first_row + start,
                    first_position=0,
                    tokens=tokens,
                    kv_head=kv_head,
                    first_head=first_head,
                    heads=heads,
                )
        first_row += rows
