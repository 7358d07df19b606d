"""What kernels need to know about a batch. A reused program keeps its tables, and has them filled again."""

from typing import NamedTuple

import numpy as np

from warmstate.kernels.batch import Batch
from warmstate.kernels.cpu.embedding import EmbeddingTable
from warmstate.kernels.cpu.ops.attention import AttentionTask
from warmstate.kernels.cpu.ops.attention_tasks import AttentionCut, AttentionTasks
from warmstate.kernels.matrix import Floats
from warmstate.kernels.ops import AttentionShape


class StepShape(NamedTuple):
    """Steps with the same counts run the same program."""

    tokens: int
    sequences: int
    spans: int
    output_rows: int
    draft_rows: int
    attention: AttentionCut


class Embedding(NamedTuple):
    table: EmbeddingTable
    scale: np.float32
    out: Floats


def shape_of(batch: Batch, attention: AttentionCut) -> StepShape:
    return StepShape(
        tokens=len(batch.tokens),
        sequences=len(batch.sequences),
        spans=sum(len(sequence.spans) for sequence in batch.sequences),
        output_rows=len(batch.output_rows),
        draft_rows=len(batch.draft_rows),
        attention=attention,
    )


class Tables:
    def __init__(self, shape: StepShape, attention: AttentionShape) -> None:
        self.tokens = shape.tokens
        self.output_rows = np.zeros(shape.output_rows, np.int64)
        self.draft_rows = np.zeros(shape.draft_rows, np.int64)
        self.kv_indices = np.zeros(self.tokens, np.int64)
        self.angles = np.zeros((self.tokens, 2, len(attention.rotation.frequencies)), np.float32)
        self.attention_tasks = AttentionTasks(shape.attention)
        self.embedding: Embedding | None = None
        self.inputs: Floats | None = None
        self._rotation = attention.rotation

    def fill(self, batch: Batch, attention_tasks: list[AttentionTask]) -> None:
        self.output_rows[:] = batch.output_rows
        self.draft_rows[:] = batch.draft_rows
        self.kv_indices[:] = batch.kv_indices
        self.attention_tasks.fill(batch, attention_tasks)
        self.angles[:] = self._rotation.angles(batch.positions)

        if self.inputs is not None:
            self.inputs[:] = batch.inputs
        if self.embedding is not None:
            rows = self.embedding.table.rows(batch.tokens.tolist())
            np.multiply(rows, self.embedding.scale, out=self.embedding.out)
            for first_row, embedded in batch.image_rows:
                self.embedding.out[first_row : first_row + len(embedded)] = embedded
