"""Runs a text encoder on the vision tower's kernels. A step has several texts, one after another.

A text's rows attend only to each other, and every other op treats each row alone. So no bit of a text's
result depends on the texts beside it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.activation import SILU
from warmstate.backends.cpu.matmul.products import Products
from warmstate.backends.cpu.ops import patches
from warmstate.backends.cpu.ops.rowwise import row_tasks
from warmstate.backends.cpu.runtime.program import Buffer, Program
from warmstate.backends.cpu.vision import CpuVision
from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.vision_ops import Affine

KEPT_PROGRAMS = 256


class _Step(NamedTuple):
    program: Program
    products: Products
    states: Floats  # These rows hold the embeddings before the step, and the final states after it.
    blocks: NDArray[np.int64]  # Each row is a QueryBlock.


class CpuEncoder(CpuVision):
    label = "encoder kernels"

    def table(self, source: Matrix) -> Matrix:
        """Returns the table in memory, since a step reads hundreds of its rows."""
        return replace(source, read=source.read(np.arange(source.rows)).__getitem__)

    def allocate(self, forward: Callable[[Buffer], Buffer], heads: int, head_dim: int, max_rows: int) -> None:
        self._forward = forward
        self._width = heads * head_dim
        # The last text's keys are read in whole tiles.
        angles = np.zeros((max_rows + patches.PADDING, 2, head_dim // 2), np.float32)
        self._heads = self.heads(heads, head_dim, angles)
        self._step_for = lru_cache(KEPT_PROGRAMS)(self._build)

    def run(self, embedded: Floats, angles: Floats, lengths: Sequence[int]) -> Floats:
        """Returns the final states of texts with these lengths. They last until the next call."""
        texts = (range(*ends) for ends in pairwise(accumulate(lengths, initial=0)))
        blocks = [block for rows in texts for block in patches.query_blocks(rows, keys=rows)]
        step = self._step_for(len(embedded), len(blocks))
        step.states[:] = embedded
        step.blocks[:] = blocks
        self._heads.angles[: len(angles)] = angles
        self._execute(step.program)
        return step.states

    def scope(self) -> AbstractContextManager[None]:
        return self._program.scope()

    def normalise(self, x: Buffer, norm: Affine, eps: float) -> None:
        """Applies a layer norm in place."""
        args = patches.LayerNormArgs(x, x, norm.weight.ctypes.data, norm.bias.ctypes.data, eps)
        self._program.add(patches.layer_norm, row_tasks(x.rows), args)

    def attend_within_texts(self, q: Buffer, k: Buffer, v: Buffer) -> Buffer:
        self.store(self._heads, range(q.rows), q, k, v)
        return self._attend(self._heads, range(q.rows), self._blocks.ctypes.data, len(self._blocks))

    def add_gated_mlp(self, total: Buffer, gate_and_up: Sequence[Affine], down: Affine) -> None:
        """Adds a SwiGLU MLP of `total`, which has no biases, to it."""
        gate, up = self._products.project(total, [each.weight for each in gate_and_up])
        self._products.project_into(total, gate, up, down.weight, 1.0, add=True, activation=SILU)

    def _build(self, rows: int, blocks: int) -> _Step:
        self._begin_program()
        self._blocks = np.zeros((blocks, len(patches.QueryBlock._fields)), np.int64)
        states = self._program.view(self._forward(self._program.buffer(rows, self._width)))
        return _Step(self._program, self._products, states, self._blocks)
