"""What kernels need to know about a batch. A reused program keeps its tables, and has them filled again."""

from typing import NamedTuple

import numpy as np

from warmstate.backends.batch import Batch
from warmstate.backends.cpu.attending import Cut
from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.ops import NgramTable
from warmstate.backends.recent import RecentTokens


class StepShape(NamedTuple):
    """Steps with the same counts run the same program."""

    tokens: int
    sequences: int
    spans: int
    output_rows: int
    draft_rows: int
    attention: tuple[Cut, ...]


class Embedding(NamedTuple):
    table: Matrix
    scale: np.float32
    out: Floats


def shape_of(batch: Batch, attention: tuple[Cut, ...]) -> StepShape:
    return StepShape(
        tokens=len(batch.tokens),
        sequences=len(batch.sequences),
        spans=sum(len(sequence.spans) for sequence in batch.sequences),
        output_rows=len(batch.output_rows),
        draft_rows=len(batch.draft_rows),
        attention=attention,
    )


class Tables:
    def __init__(self, shape: StepShape) -> None:
        self.tokens = shape.tokens
        self.output_rows = np.zeros(shape.output_rows, np.int64)
        self.draft_rows = np.zeros(shape.draft_rows, np.int64)
        self.embeddings: list[Embedding] = []  # the tokens' own comes first
        self.ngrams: list[tuple[NgramTable, Floats]] = []
        self.inputs: Floats | None = None

    def fill(self, batch: Batch, recent: RecentTokens | None) -> None:
        self.output_rows[:] = batch.output_rows
        self.draft_rows[:] = batch.draft_rows
        if self.inputs is not None:
            self.inputs[:] = batch.inputs
        for embedding in self.embeddings:
            np.multiply(
                embedding.table.floats(batch.tokens.astype(np.int64)), embedding.scale, out=embedding.out
            )
        for first_row, embedded in batch.image_rows:
            self.embeddings[0].out[first_row : first_row + len(embedded)] = embedded
        for table, out in self.ngrams:
            assert recent is not None
            out[:] = table.read(recent.ids)
