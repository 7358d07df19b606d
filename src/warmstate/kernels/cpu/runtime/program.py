"""One step's jobs, with the buffers and tables that they point to.

A program depends only on the step's shape, so decode steps reuse one and refill its tables.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.kernels.batch import Batch
from warmstate.kernels.cpu.ops.attention import MAX_QUERIES
from warmstate.kernels.cpu.ops.recurrence import ROW_WORDS
from warmstate.kernels.cpu.runtime.pools import Pools, Region
from warmstate.kernels.cpu.runtime.threads import Jobs
from warmstate.kernels.cpu.weights.formats import BLOCK
from warmstate.kernels.matrix import Floats, Matrix

ARENA_BYTES = 8 << 30  # address space only


class Shape(NamedTuple):
    rows: tuple[int, ...]  # of each sequence
    runs: tuple[int, ...]  # of each sequence
    output_rows: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Buffer:
    """[rows, width] floats. Rows are `stride` floats apart, and readable up to a multiple of 64."""

    address: int
    rows: int
    width: int
    stride: int


def new_arena() -> Region:
    return Region(1, ARENA_BYTES, huge_pages=True)


def shape_of(batch: Batch) -> Shape:
    rows = tuple(sequence.rows for sequence in batch.sequences)
    runs = tuple(len(sequence.runs) for sequence in batch.sequences)
    return Shape(rows, runs, tuple(batch.output_rows))


class Program:
    def __init__(self, shape: Shape, pools: Pools, arena: Region, threads: int) -> None:
        self.jobs = Jobs()
        self.sequences = len(shape.rows)
        self.embedding: tuple[Matrix, float, Buffer] | None = None
        self.logits: Buffer | None = None
        self._pools, self._arena, self._top = pools, arena, 0
        self._constants: dict[Any, NDArray[np.int64]] = {}
        self.tokens = sum(shape.rows)
        self.output_rows = np.array(shape.output_rows, np.int64)
        self.first_rows = np.cumsum([0, *shape.runs])
        self.rows = np.zeros((self.first_rows[-1], ROW_WORDS), np.int64)
        self.indices = np.zeros(self.tokens, np.int64)
        self._frequencies = np.array(pools.shape.attention.rope_frequencies, np.float32)
        self.angles = np.zeros((self.tokens, 2, len(self._frequencies)), np.float32)
        self._task_plan = self._plan_attention(shape, threads)
        self.attention_tasks = self._task_plan.copy()
        self._page_tables: list[NDArray[np.int32]] = []

    def fill(self, batch: Batch) -> None:
        assert self.embedding is not None
        self.indices[:] = batch.kv_indices
        self.rows[:] = [run for sequence in batch.sequences for run in sequence.runs]

        angles = (batch.positions.astype(np.float32)[:, None] * self._frequencies).astype(np.float64)
        self.angles[:, 0], self.angles[:, 1] = np.cos(angles), np.sin(angles)
        self.angles *= np.float32(self._pools.shape.attention.rope_scale)

        self._page_tables = [np.ascontiguousarray(sequence.pages) for sequence in batch.sequences]
        sequence_of_task = self._task_plan[:, 0]
        addresses = np.array([pages.ctypes.data for pages in self._page_tables])
        shifts = np.array([sequence.start - sequence.first_row for sequence in batch.sequences])
        self.attention_tasks[:, 0] = addresses[sequence_of_task]
        self.attention_tasks[:, 3] = self._task_plan[:, 1] + shifts[sequence_of_task]

        table, scale, buffer = self.embedding
        np.multiply(table.floats(batch.tokens.astype(np.int64)), np.float32(scale), out=self.view(buffer))

    def view(self, buffer: Buffer) -> Floats:
        start = buffer.address - self._arena.address
        flat = self._arena.units[0, start : start + 4 * buffer.rows * buffer.stride].view(np.float32)
        return flat.reshape(buffer.rows, buffer.stride)[:, : buffer.width]

    def reserve(self, size_bytes: int) -> int:
        address = self._arena.address + self._top
        self._top += -(-size_bytes // 64) * 64
        if self._top > ARENA_BYTES:
            raise MemoryError("the step is too large: lower --step-tokens")
        return address

    def buffer(self, rows: int, width: int) -> Buffer:
        stride = -(-width // BLOCK) * BLOCK + 16  # an odd number of cache lines, so that rows do not alias
        return Buffer(self.reserve(4 * rows * stride), rows, width, stride)

    def constant(self, words: tuple[Any, ...]) -> int:
        """The address of a table of integers that lives as long as the program."""
        if words not in self._constants:
            self._constants[words] = np.array(words, np.int64)
        return int(self._constants[words].ctypes.data)

    @contextmanager
    def scope(self) -> Iterator[None]:
        top = self._top
        yield
        self._top = top

    def _plan_attention(self, shape: Shape, threads: int) -> NDArray[np.int64]:
        """Tasks, with the chunk's number where its page table will go. The longest come first."""
        attention = self._pools.shape.attention
        group = attention.heads // attention.kv_heads
        # With few tokens, threads that would idle take some of a group's heads each.
        parts = min(group, max(1, threads // (self.tokens * attention.kv_heads)))
        heads, tasks, first = -(-group // parts), [], 0
        for number, tokens in enumerate(shape.rows):
            span = max(1, min(MAX_QUERIES // heads, -(-tokens * attention.kv_heads // threads)))
            for start in range(0, tokens, span):
                for kv_head in range(attention.kv_heads):
                    for head in range(0, group, heads):
                        counts = min(span, tokens - start), min(heads, group - head)
                        tasks.append(
                            (number, first + start, counts[0], 0, kv_head, kv_head * group + head, counts[1])
                        )
            first += tokens
        return np.array(sorted(tasks, key=lambda task: (-task[2], -task[1])), np.int64)
