"""Cuts a step's attention into tasks. No cut changes a result."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.batch import Batch, SequenceRows
from warmstate.backends.cpu.ops.attention import (
    MAX_QUERIES,
    MAX_SHARED_QUERIES,
    MERGE,
    SCORE,
    WEIGH,
    AttendArgs,
    AttentionTask,
    attend,
    record_floats,
)
from warmstate.backends.cpu.ops.key_blocks import KEYS
from warmstate.backends.cpu.runtime.program import Program
from warmstate.backends.cpu.runtime.structs import new_table
from warmstate.backends.memory import AttentionShape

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

    def add_stages(self, program: Program, args: AttendArgs, variant: str) -> None:
        tasks, records = self._cut
        if not records:
            program.add(attend, tasks, args, variant)
            return
        with program.scope():
            args = args._replace(
                records=program.reserve(4 * record_floats(args.head_dim) * records),
                maxima=program.reserve(4 * MAX_SHARED_QUERIES * tasks),
            )
            for passes in (SCORE, WEIGH, MERGE):
                program.add(attend, tasks, args._replace(passes=passes), variant)

    def fill(self, planned: list[AttentionTask], page_tables: NDArray[np.int64]) -> None:
        if planned:
            self._table[:] = planned
        self._table["pages"] = page_tables[self._table["pages"]]


class _Run(NamedTuple):
    """Consecutive rows of a sequence, which read the same list of keys."""

    number: int
    sequence: SequenceRows
    first_row: int
    start: int  # the first one's place in that list
    rows: int
    is_picked: bool = False

    def blocks(self, window: int) -> int:
        hidden = max(0, self.start + 1 - window) if window else 0
        return -(-(self.start + self.rows) // KEYS) - hidden // KEYS

    def task(self, skipped: int, tokens: int, kv_head: int, heads: int) -> AttentionTask:
        first = (self.number, self.first_row + skipped, self.start + skipped)
        window = (self.sequence.start, self.sequence.first_row, self.sequence.spans[0].source)
        return AttentionTask(*first, tokens, kv_head, heads, 0, 1, 0, self.is_picked, *window)


def plan_attention(
    shape: AttentionShape, batch: Batch, threads: int, only_outputs: bool
) -> tuple[AttentionCut, list[AttentionTask]]:
    """In place of its page table, a task has its sequence's number until `fill`."""
    runs = list(_output_runs(batch) if only_outputs else _runs(shape, batch))
    if not _shares_keys(shape, runs, threads):
        # The longest come first, so that no thread begins one when the others are about to finish.
        tasks = sorted(_by_queries(shape, runs, threads), key=_cost, reverse=True)
        return AttentionCut(len(tasks), 0), tasks
    tasks = []
    records = 0
    group = shape.heads // shape.kv_heads
    parts = -(-2 * threads // (len(runs) * shape.kv_heads))
    for run in runs:
        for kv_head in range(shape.kv_heads):
            whole = run.task(0, run.rows, kv_head, group)
            tasks += [whole._replace(part=part, parts=parts, first_record=records) for part in range(parts)]
            records += run.blocks(shape.window) * run.rows * group
    # In powers of two, so that a program lasts while the context grows.
    return AttentionCut(len(tasks), 1 << records.bit_length()), tasks


def _runs(shape: AttentionShape, batch: Batch) -> Iterator[_Run]:
    for number, sequence in enumerate(batch.sequences):
        dense_rows = sequence.rows
        if indexer := shape.indexer:
            dense_rows = min(sequence.rows, max(0, indexer.first_sparse - sequence.start))
            for row in range(dense_rows, sequence.rows):
                picks = indexer.budget + (sequence.start + row + 1) % indexer.group
                yield _Run(number, sequence, sequence.first_row + row, picks - 1, 1, is_picked=True)
        if dense_rows:
            yield _Run(number, sequence, sequence.first_row, sequence.start, dense_rows)


def _output_runs(batch: Batch) -> Iterator[_Run]:
    """Their rows are numbered among the output rows. A sequence's are its last, if it has any."""
    for number, sequence in enumerate(batch.sequences):
        first = bisect_left(batch.output_rows, sequence.first_row)
        if rows := bisect_left(batch.output_rows, sequence.first_row + sequence.rows) - first:
            yield _Run(number, sequence, first, sequence.stop - rows, rows)


def _shares_keys(shape: AttentionShape, runs: list[_Run], threads: int) -> bool:
    """Whether the queries are few, and one task for each run's KV head would leave threads idle."""
    tasks = len(runs) * shape.kv_heads
    return (
        tasks % threads != 0
        and tasks < ENOUGH_TASKS_PER_THREAD * threads
        and max(run.rows for run in runs) * shape.heads // shape.kv_heads <= MAX_SHARED_QUERIES
        and max(run.blocks(shape.window) for run in runs) >= MIN_SHARED_BLOCKS
    )


def _cost(task: AttentionTask) -> int:
    return task.tokens * (task.first_position + task.tokens)


def _by_queries(shape: AttentionShape, runs: list[_Run], threads: int) -> Iterator[AttentionTask]:
    group = shape.heads // shape.kv_heads
    for run in runs:
        fair_share = max(MAX_SHARED_QUERIES // group, -(-run.rows * shape.kv_heads // threads))
        task_tokens = max(1, min(MAX_QUERIES // group, fair_share))
        for skipped in range(0, run.rows, task_tokens):
            for kv_head in range(shape.kv_heads):
                yield run.task(skipped, min(task_tokens, run.rows - skipped), kv_head, group)
