"""Cuts a step's attention into tasks, and adds its stages to a program. No cut changes a result."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.batch import Batch, RecentTokens
from warmstate.backends.cpu.ops import attention, indexer
from warmstate.backends.cpu.ops.attention import (
    MAX_QUERIES,
    MAX_SHARED_QUERIES,
    AttendArgs,
    AttentionTask,
    Bias,
)
from warmstate.backends.cpu.ops.indexer import ScoreTask
from warmstate.backends.cpu.ops.kv_rows import KEYS
from warmstate.backends.cpu.ops.rowwise import row_tasks
from warmstate.backends.cpu.ops.store_kv import RotateAndStoreArgs, rotate_and_store
from warmstate.backends.cpu.runtime.pools import Pools
from warmstate.backends.cpu.runtime.program import Buffer, Program, address_of
from warmstate.backends.cpu.runtime.structs import new_table
from warmstate.backends.matrix import Floats
from warmstate.backends.memory import AttentionShape, IndexerShape, MemoryKind, MemoryShape

MIN_SHARED_BLOCKS = 3  # Fewer blocks do not repay the two extra passes.
ENOUGH_TASKS_PER_THREAD = 4


class _Run(NamedTuple):
    """A run is consecutive rows of a sequence, which read the same list of keys."""

    number: int
    first_row: int
    start: int  # This is the first row's place in that list.
    rows: int
    is_picked: bool = False

    def blocks(self, window: int) -> int:
        hidden = max(0, self.start + 1 - window) if window else 0
        return -(-(self.start + self.rows) // KEYS) - hidden // KEYS

    def task(self, skipped: int, tokens: int, kv_head: int, heads: int) -> AttentionTask:
        first = (self.number, self.first_row + skipped, self.start + skipped)
        return AttentionTask(*first, tokens, kv_head, heads, 0, 1, 0, self.is_picked)


def plan_attention(
    shape: AttentionShape, batch: Batch, threads: int, only_outputs: bool
) -> tuple[list[AttentionTask], int]:
    """Returns the tasks, and how many records they need: none if each task takes all of its keys.

    In place of its page table's address, a task has its sequence's number.
    """
    runs = list(_output_runs(batch) if only_outputs else _runs(shape, batch))
    if not _splits_keys(shape, runs, threads):
        # The longest come first, so that no thread begins one when the others are about to finish.
        return sorted(_by_queries(shape, runs, threads), key=_cost, reverse=True), 0
    tasks = []
    records = 0
    group = shape.heads // shape.kv_heads
    parts = -(-2 * threads // (len(runs) * shape.kv_heads))
    for run in runs:
        for kv_head in range(shape.kv_heads):
            whole = run.task(0, run.rows, kv_head, group)
            tasks += [whole._replace(part=part, parts=parts, first_record=records) for part in range(parts)]
            records += run.blocks(shape.window) * run.rows * group
    # A power of two lets a program last while the context grows.
    return tasks, 1 << records.bit_length()


def _runs(shape: AttentionShape, batch: Batch) -> Iterator[_Run]:
    for number, sequence in enumerate(batch.sequences):
        dense_rows = sequence.rows
        if indexer := shape.indexer:
            dense_rows = min(sequence.rows, max(0, indexer.first_sparse - sequence.start))
            for row in range(dense_rows, sequence.rows):
                picks = indexer.budget + (sequence.start + row + 1) % indexer.group
                yield _Run(number, sequence.first_row + row, picks - 1, 1, is_picked=True)
        if dense_rows:
            yield _Run(number, sequence.first_row, sequence.start, dense_rows)


def _output_runs(batch: Batch) -> Iterator[_Run]:
    """Numbers the runs' rows among the output rows. A sequence's output rows are always its last."""
    for number, sequence in enumerate(batch.sequences):
        first = bisect_left(batch.output_rows, sequence.first_row)
        if rows := bisect_left(batch.output_rows, sequence.first_row + sequence.rows) - first:
            yield _Run(number, first, sequence.stop - rows, rows)


def _splits_keys(shape: AttentionShape, runs: list[_Run], threads: int) -> bool:
    """Returns whether queries are so few that one task for each run's KV head would leave threads idle."""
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


KV_FORMATS = {1: "INT8", 2: "BF16", 4: "F32"}  # The key is a value's size in bytes.


class Cut(NamedTuple):
    """These counts are all that a program needs to know of one group's attention in a step."""

    group: int  # This is the group's place in `MemoryShape.attention_groups`.
    only_outputs: bool  # The queries are only the rows that need logits.
    tasks: int
    records: int
    score_tasks: int
    scores: int  # Each row has room to score so many groups of tokens.


class Plan(NamedTuple):
    cut: Cut
    tasks: list[AttentionTask]
    scoring: list[ScoreTask]


def plan_groups(memory: MemoryShape, batch: Batch, threads: int) -> Iterator[Plan]:
    """Cuts a step into tasks, for each group of attention layers."""
    has_fewer_outputs = memory.of_kind(MemoryKind.SHARED_KV) and len(batch.output_rows) < len(batch.tokens)
    for group, shape in enumerate(memory.attention_groups):
        scoring, scores = [], 0
        if shape.indexer and (runs := list(_sparse_rows(shape.indexer, batch))):
            parts = -(-2 * threads // len(runs))
            scoring = [ScoreTask(*run, part, parts) for run in runs for part in range(parts)]
            longest = max(sequence.stop for sequence in batch.sequences)
            # A power of two lets a program last while the context grows.
            scores = max(KEYS, 1 << (longest // shape.indexer.group).bit_length())
        for only_outputs in (False, True) if has_fewer_outputs else (False,):
            tasks, records = plan_attention(shape, batch, threads, only_outputs)
            yield Plan(Cut(group, only_outputs, len(tasks), records, len(scoring), scores), tasks, scoring)


def _sparse_rows(shape: IndexerShape, batch: Batch) -> Iterator[tuple[int, int]]:
    """Yields the first row and the length of each run of rows that see only some keys."""
    most = MAX_QUERIES // shape.heads
    for sequence in batch.sequences:
        for row in range(max(0, shape.first_sparse - sequence.start), sequence.rows, most):
            yield sequence.first_row + row, min(most, sequence.rows - row)


class _Tables:
    def __init__(self, shape: AttentionShape, cut: Cut, rows: int) -> None:
        self.shape = shape
        self.cut = cut
        self.tasks = new_table(AttentionTask, cut.tasks)
        self.angles = np.zeros((rows, 2, len(shape.rotation.frequencies)), np.float32)
        self.score_tasks = new_table(ScoreTask, cut.score_tasks)
        self.group_angles = np.zeros(self.angles.shape, np.float32)  # Only an indexer reads these.


class Attending:
    """This object must live as long as its program, whose stages point into it."""

    def __init__(self, program: Program, pools: Pools, rows: int, cuts: Sequence[Cut]) -> None:
        self._program = program
        self._pools = pools
        shapes = list(pools.memory.attention_groups)
        self._tables = {
            (shapes[cut.group], cut.only_outputs): _Tables(shapes[cut.group], cut, rows) for cut in cuts
        }
        self._rows = rows
        self._kv_indices = np.zeros(rows, np.int64)
        self._window_indices = np.zeros(rows, np.int64)
        self._page_tables: list[NDArray[np.int32]] = []  # Tasks point to these, so they must stay alive.
        self._tokens = new_table(indexer.Token, rows)

    def fill(self, batch: Batch, plans: Sequence[Plan], recent: RecentTokens | None) -> None:
        self._page_tables = [np.ascontiguousarray(sequence.pages) for sequence in batch.sequences]
        paged = np.array([pages.ctypes.data for pages in self._page_tables])
        self._kv_indices[:] = batch.kv_indices
        windowed = self._fill_windows(batch) if self._pools.memory.window_tokens else paged
        for plan, tables in zip(plans, self._tables.values(), strict=True):
            rotation, addresses = tables.shape.rotation, windowed if tables.shape.window else paged
            positions = batch.positions[batch.output_rows] if plan.cut.only_outputs else batch.positions
            tables.angles[: len(positions)] = rotation.angles(positions)
            if plan.tasks:
                tables.tasks[:] = plan.tasks
                tables.tasks["pages"] = addresses[tables.tasks["pages"]]
            if index := tables.shape.indexer:
                assert recent is not None
                tables.group_angles[:] = rotation.angles(recent.positions(back=index.group - 1))
                self._tokens["pages"] = np.repeat(addresses, [sequence.rows for sequence in batch.sequences])
                self._tokens["number"] = np.concatenate([np.arange(s.start, s.stop) for s in batch.sequences])
            if plan.scoring:
                tables.score_tasks[:] = plan.scoring

    def _fill_windows(self, batch: Batch) -> NDArray[np.int64]:
        """Returns the address that each sequence's table of blocks would have if it began at token 0."""
        windows = [sequence.window for sequence in batch.sequences]
        self._page_tables += [window.blocks for window in windows]
        self._window_indices[:] = batch.window_indices()
        return np.array([each.blocks.ctypes.data - each.blocks.itemsize * each.first for each in windows])

    def store(self, q: Buffer, k: Buffer, v: Buffer, layer: str) -> None:
        """Rotates q and k, and stores k and v. Either q, or both k and v, may have no columns."""
        tables, kv = self._tables_of(q, layer), self._pools.kv_layers[layer]
        shape, angles = tables.shape, tables.angles
        args = RotateAndStoreArgs(
            q=q,
            k=k,
            v=v,
            kv=kv,
            heads=q.width // shape.head_dim,
            kv_heads=k.width // shape.head_dim,
            head_dim=shape.head_dim,
            angles=address_of(angles),
            pairs=angles.shape[2],
            kv_indices=(self._window_indices if shape.window else self._kv_indices).ctypes.data,
        )
        self._program.add(rotate_and_store, row_tasks(q.rows), args, KV_FORMATS[kv.value_bytes])

    def attend(self, q: Buffer, layer: str, sinks: Buffer, picks: Buffer, bias: Bias) -> Buffer:
        tables, kv = self._tables_of(q, layer), self._pools.kv_layers[layer]
        program, shape, cut, variant = self._program, tables.shape, tables.cut, KV_FORMATS[kv.value_bytes]
        out, tasks = program.buffer(q.rows, q.width), tables.tasks.ctypes.data
        args = AttendArgs(q, out, kv, shape.head_dim, shape.scale, tasks, sinks, picks, shape.window, bias)
        if not cut.records:
            program.add(attention.attend, cut.tasks, args, variant)
            return out
        with program.scope():
            records = program.reserve(4 * attention.record_floats(shape.head_dim) * cut.records)
            maxima = program.reserve(4 * attention.MAX_SHARED_QUERIES * cut.tasks)
            for passes in (attention.SCORE, attention.WEIGH, attention.MERGE):
                one_pass = args._replace(passes=passes, records=records, maxima=maxima)
                program.add(attention.attend, cut.tasks, one_pass, variant)
        return out

    def pick_keys(self, q: Buffer, k: Buffer, norm: Floats, eps: float, layer: str) -> Buffer:
        program, tables = self._program, self._tables_of(q, layer)
        shape, cut, keys = tables.shape.indexer, tables.cut, self._pools.index_layers[layer]
        assert shape is not None
        index = indexer.Index(keys, self._tokens.ctypes.data, shape.head_dim, shape.group, shape.budget)
        for closing, angles in ((False, tables.angles), (True, tables.group_angles)):
            table, pairs = address_of(angles), angles.shape[2]
            args = indexer.StoreIndexArgs(index, q, k, closing, address_of(norm), eps, table, pairs)
            program.add(indexer.store_index, row_tasks(k.rows), args)
        picks = program.buffer(q.rows if cut.score_tasks else 0, shape.first_sparse)
        with program.scope():
            scores = program.buffer(picks.rows, cut.scores)
            scoring = indexer.ScoreGroupsArgs(index, q, scores, tables.score_tasks.ctypes.data)
            program.add(indexer.score_groups, cut.score_tasks, scoring, KV_FORMATS[keys.value_bytes])
            program.add(indexer.pick, row_tasks(picks.rows), indexer.PickArgs(index, scores, picks))
        return picks

    def _tables_of(self, x: Buffer, layer: str) -> _Tables:
        only_outputs = x.rows < self._rows
        return self._tables[self._pools.memory.attention(layer), only_outputs]
