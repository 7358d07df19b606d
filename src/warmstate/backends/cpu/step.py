"""Holds what kernels need to know about a batch. A reused step has its tables filled again."""

from typing import NamedTuple

import numpy as np

from warmstate.backends.batch import Batch, RecentTokens
from warmstate.backends.cpu.attending import Attending, Cut, Plan
from warmstate.backends.cpu.matmul.products import Products
from warmstate.backends.cpu.ops.embedding import Embedding
from warmstate.backends.cpu.recurrences import Recurrences
from warmstate.backends.cpu.runtime.pools import Pools
from warmstate.backends.cpu.runtime.program import Program
from warmstate.backends.matrix import Floats
from warmstate.backends.ops import NgramTable, PositionFunction


class StepShape(NamedTuple):
    """Steps with the same counts run the same program."""

    tokens: int
    sequences: int
    spans: int
    output_rows: int
    draft_rows: int
    attention: tuple[Cut, ...]


def shape_of(batch: Batch, attention: tuple[Cut, ...]) -> StepShape:
    return StepShape(
        tokens=len(batch.tokens),
        sequences=len(batch.sequences),
        spans=sum(len(sequence.spans) for sequence in batch.sequences),
        output_rows=len(batch.output_rows),
        draft_rows=len(batch.draft_rows),
        attention=attention,
    )


class Step:
    """A step is a program, with all the tables that its stages point into."""

    output: Floats

    def __init__(self, program: Program, pools: Pools, shape: StepShape) -> None:
        self.program = program
        self.attending = Attending(program, pools, shape.tokens, shape.attention)
        self.recurrences = Recurrences(program, pools, shape.sequences, shape.spans)
        self.products = Products(program)
        self.tokens = shape.tokens
        self.output_rows = np.zeros(shape.output_rows, np.int64)
        self.draft_rows = np.zeros(shape.draft_rows, np.int64)
        self.embeddings: list[Embedding] = []  # The tokens' own is first.
        self.ngrams: list[tuple[NgramTable, Floats]] = []
        self.position_columns: list[tuple[PositionFunction, Floats]] = []
        self.inputs: Floats | None = None

    def fill(self, batch: Batch, plans: list[Plan], recent: RecentTokens | None) -> None:
        self.attending.fill(batch, plans, recent)
        self.recurrences.fill([sequence.spans for sequence in batch.sequences])
        self.output_rows[:] = batch.output_rows
        self.draft_rows[:] = batch.draft_rows
        if self.inputs is not None:
            self.inputs[:] = batch.inputs
        for number, embedding in enumerate(self.embeddings):
            embedding.fill(batch.tokens.astype(np.int64), () if number else batch.image_rows)
        for function, out in self.position_columns:
            out[:, 0] = function(batch.positions)
        for ngrams, out in self.ngrams:
            assert recent is not None
            out[:] = ngrams.read(recent.ids)
