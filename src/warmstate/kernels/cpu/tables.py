"""What kernels need to know about a batch. A reused program keeps its tables, and has them filled again."""

from typing import NamedTuple

import numpy as np

from warmstate.kernels.batch import Batch, BatchSpan
from warmstate.kernels.cpu.ops.attention_tasks import AttentionTasks
from warmstate.kernels.cpu.runtime.structs import new_table
from warmstate.kernels.matrix import Floats, Matrix
from warmstate.kernels.ops import AttentionShape


class StepShape(NamedTuple):
    """Steps of the same shape run the same program."""

    rows: tuple[int, ...]  # of each sequence
    spans: tuple[int, ...]  # of each sequence
    output_rows: tuple[int, ...]


class Embedding(NamedTuple):
    table: Matrix
    scale: np.float32
    out: Floats


def shape_of(batch: Batch) -> StepShape:
    rows = tuple(sequence.rows for sequence in batch.sequences)
    spans = tuple(len(sequence.spans) for sequence in batch.sequences)
    return StepShape(rows, spans, tuple(batch.output_rows))


class Tables:
    def __init__(self, shape: StepShape, attention: AttentionShape, threads: int) -> None:
        self.sequences = len(shape.rows)
        self.tokens = sum(shape.rows)
        self.output_rows = np.array(shape.output_rows, np.int64)
        self.first_spans = np.cumsum([0, *shape.spans], dtype=np.int64)
        self.spans = new_table(BatchSpan, sum(shape.spans))
        self.kv_indices = np.zeros(self.tokens, np.int64)
        self.angles = np.zeros((self.tokens, 2, len(attention.rope_frequencies)), np.float32)
        self.attention_tasks = AttentionTasks(attention, shape.rows, threads)
        self.embedding: Embedding | None = None
        self._frequencies = np.array(attention.rope_frequencies, np.float32)
        self._rope_scale = np.float32(attention.rope_scale)

    def fill(self, batch: Batch) -> None:
        self.kv_indices[:] = batch.kv_indices
        self.spans[:] = [span for sequence in batch.sequences for span in sequence.spans]
        self.attention_tasks.fill(batch)

        # The angles are rounded to float32, as in transformers. Their cosines and sines are taken in float64.
        angles = (batch.positions.astype(np.float32)[:, None] * self._frequencies).astype(np.float64)
        self.angles[:, 0] = np.cos(angles)
        self.angles[:, 1] = np.sin(angles)
        self.angles *= self._rope_scale

        assert self.embedding is not None
        rows = self.embedding.table.floats(batch.tokens.astype(np.int64))
        np.multiply(rows, self.embedding.scale, out=self.embedding.out)
