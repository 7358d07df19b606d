"""Adds attention's stages to a program, and keeps the tables that they read."""

from collections.abc import Iterator, Sequence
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
from warmstate.backends.memory import AttentionShape, IndexerShape, MemoryKind, MemoryShape
from warmstate.backends.recent import RecentTokens

KV_FORMATS = {1: "INT8", 2: "BF16", 4: "F32"}  # by a value's bytes


class Cut(NamedTuple):
    """These counts are all that a program needs to know of one group's attention in a step."""

    group: int  # This is the group's place in `MemoryShape.attention_groups`.
    only_outputs: bool  # The queries are only the rows that need logits.
    attention: AttentionCut
    score_tasks: int = 0
    scores: int = 0  # Each row has room to score so many groups of tokens.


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
            cut, tasks = plan_attention(shape, batch, threads, only_outputs)
            yield Plan(Cut(group, only_outputs, cut, len(scoring), scores), tasks, scoring)


def _sparse_rows(shape: IndexerShape, batch: Batch) -> Iterator[tuple[int, int]]:
    """Runs of those that see only some keys: the first row of each, and its length."""
    most = MAX_QUERIES // shape.heads
    for sequence in batch.sequences:
        for row in range(max(0, shape.first_sparse - sequence.start), sequence.rows, most):
            yield sequence.first_row + row, min(most, sequence.rows - row)


class _Tables:
    """One group's stages read these tables."""

    def __init__(self, shape: AttentionShape, cut: Cut, rows: int) -> None:
        self.shape = shape
        self.cut = cut
        self.tasks = AttentionTasks(cut.attention)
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
        self._rows = np.arange(rows, dtype=np.int64)
        self._kv_indices = np.zeros(rows, np.int64)
        self._page_tables: list[NDArray[np.int32]] = []  # Tasks point to these, so they must stay alive.
        self._tokens = new_table(indexer.Token, rows)

    def fill(self, batch: Batch, plans: Sequence[Plan], recent: RecentTokens | None) -> None:
        self._page_tables = [np.ascontiguousarray(sequence.pages) for sequence in batch.sequences]
        addresses = np.array([pages.ctypes.data for pages in self._page_tables])
        self._kv_indices[:] = batch.kv_indices
        for plan, tables in zip(plans, self._tables.values(), strict=True):
            rotation = tables.shape.rotation
            positions = batch.positions[batch.output_rows] if plan.cut.only_outputs else batch.positions
            tables.angles[: len(positions)] = rotation.angles(positions)
            tables.tasks.fill(plan.tasks, addresses)
            if index := tables.shape.indexer:
                assert recent is not None
                tables.group_angles[:] = rotation.angles(recent.positions(back=index.group - 1))
                self._tokens["pages"] = np.repeat(addresses, [sequence.rows for sequence in batch.sequences])
                self._tokens["number"] = np.concatenate([np.arange(s.start, s.stop) for s in batch.sequences])
            if plan.scoring:
                tables.score_tasks[:] = plan.scoring

    def store(self, q: Buffer, k: Buffer, v: Buffer, layer: str) -> None:
        """Rotates q and k, and stores k and v. Either q, or both k and v, may have no columns."""
        self._rotate_and_store(self._tables_of(q, layer), q, k, v, self._pools.kv_layers[layer])

    def attend(self, q: Buffer, layer: str, sinks: Floats | None, picks: Buffer) -> Buffer:
        return self._attend(
            self._tables_of(q, layer), q, self._pools.kv_layers[layer], sinks, picks, Window()
        )

    def window_keys(self, k: Buffer, v: Buffer, layer: str) -> Buffer:
        tables = self._tables_of(k, layer)
        keys = self._program.buffer(k.rows, tables.shape.kv_values * self._pools.float_bytes // 4)
        self._rotate_and_store(tables, k._replace(width=0), k, v, self._as_layer(keys, tables.shape))
        return keys

    def attend_in_window(self, q: Buffer, keys: Buffer, layer: str, sinks: Floats | None) -> Buffer:
        tables, pools = self._tables_of(q, layer), self._pools
        kv = self._as_layer(keys, tables.shape)
        self._rotate_and_store(tables, q, NO_BUFFER, NO_BUFFER, kv)
        window = Window(tables.shape.window, pools.state_address(layer), pools.states.unit_bytes, keys)
        return self._attend(tables, q, kv, sinks, NO_BUFFER, window)

    def pick_keys(self, q: Buffer, k: Buffer, norm: Floats, eps: float, layer: str) -> Buffer:
        program, tables = self._program, self._tables_of(q, layer)
        shape, cut, keys = tables.shape.indexer, tables.cut, self._pools.index_layers[layer]
        assert shape is not None
        index = indexer.Index(keys, self._tokens.ctypes.data, shape.head_dim, shape.group, shape.budget)
        for closing, angles in ((False, tables.angles), (True, tables.group_angles)):
            pairs = angles.shape[2]
            args = indexer.StoreIndexArgs(
                index, q, k, closing, address_of(norm), eps, address_of(angles), pairs
            )
            program.add(indexer.store_index, row_tasks(k.rows), args)
        picks = program.buffer(q.rows if cut.score_tasks else 0, shape.first_sparse)
        with program.scope():
            scores = program.buffer(picks.rows, cut.scores)
            scoring = indexer.ScoreGroupsArgs(index, q, scores, tables.score_tasks.ctypes.data)
            program.add(indexer.score_groups, cut.score_tasks, scoring, KV_FORMATS[keys.value_bytes])
            program.add(indexer.pick, row_tasks(picks.rows), indexer.PickArgs(index, scores, picks))
        return picks

    def _tables_of(self, x: Buffer, layer: str) -> _Tables:
        only_outputs = x.rows < len(self._rows)
        return self._tables[self._pools.memory.attention(layer), only_outputs]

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
        shape, tasks = tables.shape, tables.tasks
        out = self._program.buffer(q.rows, q.width)
        args = AttendArgs(
            q, out, kv, shape.head_dim, shape.scale, tasks.address, address_of(sinks), picks, window
        )
        tasks.add_stages(self._program, args, KV_FORMATS[kv.value_bytes])
        return out

    def _rotate_and_store(self, tables: _Tables, q: Buffer, k: Buffer, v: Buffer, kv: KvLayer) -> None:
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
            kv_indices=(self._rows if shape.window else self._kv_indices).ctypes.data,
        )
        self._program.add(rotate_and_store, row_tasks(q.rows), args, KV_FORMATS[kv.value_bytes])
