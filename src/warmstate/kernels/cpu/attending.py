"""Adds attention's stages to a program, and keeps the tables that they read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.kernels.batch import Batch
from warmstate.kernels.cpu.ops import indexer
from warmstate.kernels.cpu.ops.attention import MAX_QUERIES, AttendArgs, AttentionTask, Window
from warmstate.kernels.cpu.ops.attention_tasks import AttentionCut, AttentionTasks, plan_attention
from warmstate.kernels.cpu.ops.indexer import ScoreTask
from warmstate.kernels.cpu.ops.key_blocks import KEYS
from warmstate.kernels.cpu.ops.rotary import RotateAndStoreArgs, rotate_and_store
from warmstate.kernels.cpu.ops.rowwise import row_tasks
from warmstate.kernels.cpu.runtime.pools import KvLayer, Pools
from warmstate.kernels.cpu.runtime.program import NO_BUFFER, Buffer, Program, address_of
from warmstate.kernels.cpu.runtime.structs import new_table
from warmstate.kernels.matrix import Floats
from warmstate.kernels.ops import AttentionShape, IndexerShape, MemoryShape
from warmstate.kernels.recent import RecentTokens

NO_TASKS = AttentionCut(tasks=0, records=0)


class Cuts(NamedTuple):
    """All that a program needs to know of an `AttentionPlan`."""

    full: AttentionCut
    window: AttentionCut
    score_tasks: int
    groups: int  # room for each row to score so many


class AttentionPlan:
    """The tasks of one step, for each kind of attention that the model has."""

    def __init__(self, shape: MemoryShape, batch: Batch, threads: int) -> None:
        full, self.full = plan_attention(shape.attention, batch, threads)
        window = NO_TASKS
        self.window: list[AttentionTask] = []
        if shape.window:
            window, self.window = plan_attention(shape.window, batch, threads)
        self.scoring: list[ScoreTask] = []
        groups = 0
        if (index := shape.attention.indexer) and (runs := list(_sparse_rows(index, batch))):
            parts = -(-2 * threads // len(runs))
            self.scoring = [ScoreTask(*run, part, parts) for run in runs for part in range(parts)]
            longest = max(sequence.stop for sequence in batch.sequences)
            groups = max(KEYS, 1 << (longest // index.group).bit_length())  # so that a program lasts
        self.cuts = Cuts(full, window, len(self.scoring), groups)


def _sparse_rows(shape: IndexerShape, batch: Batch) -> Iterator[tuple[int, int]]:
    """Runs of those that see only some keys: the first row of each, and its length."""
    most = MAX_QUERIES // shape.heads
    for sequence in batch.sequences:
        for row in range(max(0, shape.first_sparse - sequence.start), sequence.rows, most):
            yield sequence.first_row + row, min(most, sequence.rows - row)


class Attending:
    """It must live as long as its program, whose stages point into it."""

    def __init__(self, program: Program, pools: Pools, rows: int, cuts: Cuts) -> None:
        def angles(shape: AttentionShape | None) -> Floats:
            return np.zeros((rows, 2, len(shape.rotation.frequencies) if shape else 0), np.float32)

        self._program = program
        self._pools = pools
        self._cuts = cuts
        self._variant = "F32" if pools.value_bytes == 4 else "BF16"
        self._full = pools.shape.attention
        self._full_tasks = AttentionTasks(cuts.full)
        self._angles = angles(self._full)
        self._kv_indices = np.zeros(rows, np.int64)
        self._page_tables: list[NDArray[np.int32]] = []  # kept alive, since tasks point to them
        self._window = pools.shape.window
        self._window_tasks = AttentionTasks(cuts.window)
        self._window_angles = angles(self._window)
        self._rows = np.arange(rows, dtype=np.int64)
        self._tokens = new_table(indexer.Token, rows)
        self._score_tasks = new_table(ScoreTask, cuts.score_tasks)
        self._group_angles = angles(self._full if self._full.indexer else None)

    def fill(self, batch: Batch, plan: AttentionPlan, recent: RecentTokens | None) -> None:
        self._page_tables = [np.ascontiguousarray(sequence.pages) for sequence in batch.sequences]
        addresses = np.array([pages.ctypes.data for pages in self._page_tables])
        self._kv_indices[:] = batch.kv_indices
        self._angles[:] = self._full.rotation.angles(batch.positions)
        self._full_tasks.fill(plan.full, addresses)
        if self._window:
            self._window_angles[:] = self._window.rotation.angles(batch.positions)
            self._window_tasks.fill(plan.window, addresses)
        if index := self._full.indexer:
            assert recent is not None
            self._group_angles[:] = self._full.rotation.angles(recent.positions(back=index.group - 1))
            self._tokens["pages"] = np.repeat(addresses, [sequence.rows for sequence in batch.sequences])
            self._tokens["number"] = np.concatenate([np.arange(s.start, s.stop) for s in batch.sequences])
            if plan.scoring:
                self._score_tasks[:] = plan.scoring

    def store(self, q: Buffer, k: Buffer, v: Buffer, layer: int) -> None:
        """Also rotates q. Either that or the others may have no columns."""
        self._rotate_and_store(self._full, q, k, v, self._pools.kv_layer(layer))

    def attend(self, q: Buffer, layer: int, sinks: Floats | None, picks: Buffer) -> Buffer:
        args = self._attend_args(self._full, self._full_tasks, q, layer, sinks)._replace(picks=picks)
        self._full_tasks.add_stages(self._program, args, self._variant)
        return args.out

    def window_keys(self, k: Buffer, v: Buffer) -> Buffer:
        assert self._window is not None
        size = self._pools.value_bytes
        keys = self._program.buffer(k.rows, self._window.kv_values * size // 4)
        # Each row is laid out as an extent of one token would be.
        rows = KvLayer(
            keys.address, extent_bytes=4 * keys.stride, extent_tokens=1, page_size=1, value_bytes=size
        )
        self._rotate_and_store(self._window, k._replace(width=0), k, v, rows)
        return keys

    def attend_in_window(self, q: Buffer, keys: Buffer, layer: int, sinks: Floats | None) -> Buffer:
        assert self._window is not None
        pools = self._pools
        self._rotate_and_store(self._window, q, NO_BUFFER, NO_BUFFER, pools.kv_layer(0))
        window = Window(self._window.window, pools.ring_address(layer), pools.states.unit_bytes, keys)
        args = self._attend_args(self._window, self._window_tasks, q, 0, sinks)._replace(window=window)
        self._window_tasks.add_stages(self._program, args, self._variant)
        return args.out

    def pick_keys(self, q: Buffer, k: Buffer, norm: Floats, eps: float, layer: int) -> Buffer:
        program, shape = self._program, self._full.indexer
        assert shape is not None
        keys = self._pools.index_layer(layer)
        index = indexer.Index(keys, self._tokens.ctypes.data, shape.head_dim, shape.group, shape.budget)
        for closing, angles in ((False, self._angles), (True, self._group_angles)):
            pairs = angles.shape[2]
            args = indexer.StoreIndexArgs(
                index, q, k, closing, address_of(norm), eps, address_of(angles), pairs
            )
            program.add(indexer.store_index, row_tasks(k.rows), args)
        picks = program.buffer(q.rows if self._cuts.score_tasks else 0, shape.first_sparse)
        with program.scope():
            scores = program.buffer(picks.rows, self._cuts.groups)
            scoring = indexer.ScoreGroupsArgs(index, q, scores, self._score_tasks.ctypes.data)
            program.add(indexer.score_groups, self._cuts.score_tasks, scoring, self._variant)
            program.add(indexer.pick, row_tasks(picks.rows), indexer.PickArgs(index, scores, picks))
        return picks

    def _attend_args(
        self, shape: AttentionShape, tasks: AttentionTasks, q: Buffer, layer: int, sinks: Floats | None
    ) -> AttendArgs:
        out = self._program.buffer(q.rows, q.width)
        kv = self._pools.kv_layer(layer)
        return AttendArgs(q, out, kv, shape.head_dim, shape.scale, tasks.address, address_of(sinks))

    def _rotate_and_store(self, shape: AttentionShape, q: Buffer, k: Buffer, v: Buffer, kv: KvLayer) -> None:
        angles = self._window_angles if shape.window else self._angles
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
            kv_indices=(self._rows if shape.window else self._kv_indices).ctypes.data,
        )
        self._program.add(rotate_and_store, row_tasks(q.rows), args)
