"""Adds attention's stages to a program, and keeps the tables that they read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.batch import Batch
from warmstate.backends.cpu.ops import indexer
from warmstate.backends.cpu.ops.attention import MAX_QUERIES, AttendArgs, AttentionTask, Window
from warmstate.backends.cpu.ops.attention_tasks import AttentionCut, AttentionTasks, plan_attention
from warmstate.backends.cpu.ops.indexer import ScoreTask
from warmstate.backends.cpu.ops.key_blocks import KEYS
from warmstate.backends.cpu.ops.rotary import RotateAndStoreArgs, rotate_and_store
from warmstate.backends.cpu.ops.rowwise import row_tasks
from warmstate.backends.cpu.runtime.pools import KvLayer, Pools
from warmstate.backends.cpu.runtime.program import NO_BUFFER, Buffer, Program, address_of
from warmstate.backends.cpu.runtime.structs import new_table
from warmstate.backends.matrix import Floats
from warmstate.backends.memory import AttentionShape, IndexerShape, MemoryShape
from warmstate.backends.recent import RecentTokens

KV_FORMATS = {1: "INT8", 2: "BF16", 4: "F32"}  # by a value's bytes


class Kind(NamedTuple):
    """Of attention, with tasks and angles of its own."""

    slides: bool
    only_outputs: bool


class Cuts(NamedTuple):
    """All that a program needs to know of an `AttentionPlan`."""

    kinds: tuple[tuple[Kind, AttentionCut], ...]
    score_tasks: int
    groups: int  # room for each row to score so many


class AttentionPlan:
    """The tasks of one step, for each kind of attention that the model has."""

    def __init__(self, shape: MemoryShape, batch: Batch, threads: int) -> None:
        self.tasks: dict[Kind, list[AttentionTask]] = {}
        cuts = []
        has_fewer_outputs = shape.shares_keys and len(batch.output_rows) < len(batch.tokens)
        for heads in filter(None, (shape.attention, shape.window)):
            for only_outputs in (False, True) if has_fewer_outputs else (False,):
                kind = Kind(heads.window > 0, only_outputs)
                cut, self.tasks[kind] = plan_attention(heads, batch, threads, only_outputs)
                cuts.append((kind, cut))
        self.scoring: list[ScoreTask] = []
        groups = 0
        if (index := shape.attention.indexer) and (runs := list(_sparse_rows(index, batch))):
            parts = -(-2 * threads // len(runs))
            self.scoring = [ScoreTask(*run, part, parts) for run in runs for part in range(parts)]
            longest = max(sequence.stop for sequence in batch.sequences)
            groups = max(KEYS, 1 << (longest // index.group).bit_length())  # so that a program lasts
        self.cuts = Cuts(tuple(cuts), len(self.scoring), groups)


def _sparse_rows(shape: IndexerShape, batch: Batch) -> Iterator[tuple[int, int]]:
    """Runs of those that see only some keys: the first row of each, and its length."""
    most = MAX_QUERIES // shape.heads
    for sequence in batch.sequences:
        for row in range(max(0, shape.first_sparse - sequence.start), sequence.rows, most):
            yield sequence.first_row + row, min(most, sequence.rows - row)


class _Tables(NamedTuple):
    """What one kind's stages read."""

    shape: AttentionShape
    tasks: AttentionTasks
    angles: Floats


class Attending:
    """It must live as long as its program, whose stages point into it."""

    def __init__(self, program: Program, pools: Pools, rows: int, cuts: Cuts) -> None:
        self._program = program
        self._pools = pools
        self._cuts = cuts
        self._kinds: dict[Kind, _Tables] = {}
        for kind, cut in cuts.kinds:
            shape = pools.shape.window if kind.slides else pools.shape.attention
            assert shape is not None
            angles = np.zeros((rows, 2, len(shape.rotation.frequencies)), np.float32)
            self._kinds[kind] = _Tables(shape, AttentionTasks(cut), angles)
        self._rows = np.arange(rows, dtype=np.int64)
        self._kv_indices = np.zeros(rows, np.int64)
        self._page_tables: list[NDArray[np.int32]] = []  # kept alive, since tasks point to them
        # For the indexer:
        self._full, _, self._angles = self._kinds[Kind(slides=False, only_outputs=False)]
        self._tokens = new_table(indexer.Token, rows)
        self._score_tasks = new_table(ScoreTask, cuts.score_tasks)
        self._group_angles = np.zeros(self._angles.shape, np.float32)

    def fill(self, batch: Batch, plan: AttentionPlan, recent: RecentTokens | None) -> None:
        self._page_tables = [np.ascontiguousarray(sequence.pages) for sequence in batch.sequences]
        addresses = np.array([pages.ctypes.data for pages in self._page_tables])
        self._kv_indices[:] = batch.kv_indices
        for kind, tables in self._kinds.items():
            positions = batch.positions[batch.output_rows] if kind.only_outputs else batch.positions
            tables.angles[: len(positions)] = tables.shape.rotation.angles(positions)
            tables.tasks.fill(plan.tasks[kind], addresses)
        if index := self._full.indexer:
            assert recent is not None
            self._group_angles[:] = self._full.rotation.angles(recent.positions(back=index.group - 1))
            self._tokens["pages"] = np.repeat(addresses, [sequence.rows for sequence in batch.sequences])
            self._tokens["number"] = np.concatenate([np.arange(s.start, s.stop) for s in batch.sequences])
            if plan.scoring:
                self._score_tasks[:] = plan.scoring

    def store(self, q: Buffer, k: Buffer, v: Buffer, layer: int) -> None:
        """Also rotates q. Either that or the others may have no columns."""
        self._rotate_and_store(self._kind_of(q, slides=False), q, k, v, self._pools.kv_layer(layer))

    def attend(self, q: Buffer, layer: int, sinks: Floats | None, picks: Buffer) -> Buffer:
        tables = self._kind_of(q, slides=False)
        return self._attend(tables, q, self._pools.kv_layer(layer), sinks, picks, Window())

    def window_keys(self, k: Buffer, v: Buffer) -> Buffer:
        tables = self._kind_of(k, slides=True)
        keys = self._program.buffer(k.rows, tables.shape.kv_values * self._pools.float_bytes // 4)
        self._rotate_and_store(tables, k._replace(width=0), k, v, self._as_layer(keys, tables.shape))
        return keys

    def attend_in_window(self, q: Buffer, keys: Buffer, layer: int, sinks: Floats | None) -> Buffer:
        tables, pools = self._kind_of(q, slides=True), self._pools
        kv = self._as_layer(keys, tables.shape)
        self._rotate_and_store(tables, q, NO_BUFFER, NO_BUFFER, kv)
        window = Window(tables.shape.window, pools.ring_address(layer), pools.states.unit_bytes, keys)
        return self._attend(tables, q, kv, sinks, NO_BUFFER, window)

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
            program.add(indexer.score_groups, self._cuts.score_tasks, scoring, KV_FORMATS[keys.value_bytes])
            program.add(indexer.pick, row_tasks(picks.rows), indexer.PickArgs(index, scores, picks))
        return picks

    def _kind_of(self, x: Buffer, slides: bool) -> _Tables:
        return self._kinds[Kind(slides, only_outputs=x.rows < len(self._rows))]

    def _as_layer(self, keys: Buffer, shape: AttentionShape) -> KvLayer:
        """Each row of a window's keys is laid out as an extent of one token would be."""
        return KvLayer(
            address=keys.address,
            extent_bytes=4 * keys.stride,
            extent_tokens=1,
            page_size=1,
            value_bytes=self._pools.float_bytes,
            row_bytes=shape.head_dim * self._pools.float_bytes,
        )

    def _attend(
        self, tables: _Tables, q: Buffer, kv: KvLayer, sinks: Floats | None, picks: Buffer, window: Window
    ) -> Buffer:
        shape, tasks, _ = tables
        out = self._program.buffer(q.rows, q.width)
        args = AttendArgs(
            q, out, kv, shape.head_dim, shape.scale, tasks.address, address_of(sinks), picks, window
        )
        tasks.add_stages(self._program, args, KV_FORMATS[kv.value_bytes])
        return out

    def _rotate_and_store(self, tables: _Tables, q: Buffer, k: Buffer, v: Buffer, kv: KvLayer) -> None:
        shape, _, angles = tables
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
        self._program.add(rotate_and_store, row_tasks(q.rows), args, KV_FORMATS[kv.value_bytes])
