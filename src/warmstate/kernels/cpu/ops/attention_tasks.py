"""Cuts a step's attention into tasks. No cut changes a result."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.kernels.batch import Batch
from warmstate.kernels.cpu.ops.attention import (
    MAX_QUERIES,
    MAX_SHARED_QUERIES,
    MERGE,
    RECORD_FLOATS,
    SCORE,
    WEIGH,
    AttendArgs,
    AttentionTask,
    attend,
)
from warmstate.kernels.cpu.ops.key_blocks import KEYS
from warmstate.kernels.cpu.runtime.program import Program
from warmstate.kernels.cpu.runtime.structs import new_table
from warmstate.kernels.ops import AttentionShape

MIN_SHARED_BLOCKS = 3  # with fewer, two more phases cost more than they save
ENOUGH_TASKS_PER_THREAD = 4


class AttentionCut(NamedTuple):
    """All that a program needs to know of it."""

    tasks: int
    records: int  # room for so many, or 0 if each task takes all of its keys


class AttentionTasks:
    def __init__(self, cut: AttentionCut) -> None:
        self._cut = cut
        self._table = new_table(AttentionTask, cut.tasks)
        self.address = self._table.ctypes.data
        self._page_tables: list[NDArray[np.int32]] = []  # kept alive, since the tasks point to them

    def add_stages(self, program: Program, args: AttendArgs, variant: str) -> None:
        tasks, records = self._cut
        if not records:
            program.add(attend, tasks, args, variant)
            return
        with program.scope():
            args = args._replace(
                records=program.reserve(4 * RECORD_FLOATS * records),
                maxima=program.reserve(4 * MAX_SHARED_QUERIES * tasks),
            )
            for passes in (SCORE, WEIGH, MERGE):
                program.add(attend, tasks, args._replace(passes=passes), variant)

    def fill(self, batch: Batch, planned: list[AttentionTask]) -> None:
        self._page_tables = [np.ascontiguousarray(sequence.pages) for sequence in batch.sequences]
        self._table[:] = planned
        self._table["pages"] = np.array([pages.ctypes.data for pages in self._page_tables])[
            self._table["pages"]
        ]


def plan_attention(
    shape: AttentionShape, batch: Batch, threads: int
) -> tuple[AttentionCut, list[AttentionTask]]:
    """In place of its page table, a task has its sequence's number until `fill`."""
    if not _shares_keys(shape, batch, threads):
        # The longest come first, so that no thread begins one when the others are about to finish.
        tasks = sorted(_by_queries(shape, batch, threads), key=_cost, reverse=True)
        return AttentionCut(len(tasks), 0), tasks
    tasks = []
    records = 0
    group = shape.heads // shape.kv_heads
    parts = -(-2 * threads // (len(batch.sequences) * shape.kv_heads))
    for number, sequence in enumerate(batch.sequences):
        for kv_head in range(shape.kv_heads):
            whole = (number, sequence.first_row, sequence.start, sequence.rows, kv_head, group)
            tasks += [AttentionTask(*whole, part, parts, records) for part in range(parts)]
            records += -(-sequence.stop // KEYS) * sequence.rows * group
    # In powers of two, so that a program lasts while the context grows.
    return AttentionCut(len(tasks), 1 << records.bit_length()), tasks


def _shares_keys(shape: AttentionShape, batch: Batch, threads: int) -> bool:
    """Whether the queries are few, and one task for each sequence's KV head would leave threads idle."""
    tasks = len(batch.sequences) * shape.kv_heads
    most_queries = max(sequence.rows for sequence in batch.sequences) * shape.heads // shape.kv_heads
    return (
        most_queries <= MAX_SHARED_QUERIES
        and tasks % threads != 0
        and tasks < ENOUGH_TASKS_PER_THREAD * threads
        and max(sequence.stop for sequence in batch.sequences) > (MIN_SHARED_BLOCKS - 1) * KEYS
    )


def _cost(task: AttentionTask) -> int:
    return task.tokens * (task.first_position + task.tokens)


def _by_queries(shape: AttentionShape, batch: Batch, threads: int) -> Iterator[AttentionTask]:
    group = shape.heads // shape.kv_heads
    for number, sequence in enumerate(batch.sequences):
        fair_share = max(MAX_SHARED_QUERIES // group, -(-sequence.rows * shape.kv_heads // threads))
        task_tokens = max(1, min(MAX_QUERIES // group, fair_share))
        for start in range(0, sequence.rows, task_tokens):
            for kv_head in range(shape.kv_heads):
                yield AttentionTask(
                    pages=number,
                    first_row=sequence.first_row + start,
                    first_position=sequence.start + start,
                    tokens=min(task_tokens, sequence.rows - start),
                    kv_head=kv_head,
                    heads=group,
                    part=0,
                    parts=1,
                    first_record=0,
                )
