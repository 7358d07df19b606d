"""Runs a batch on llama.cpp, in as many calls as its checkpoints need."""

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.batch import Batch
from warmstate.backends.llama.context import Context
from warmstate.backends.llama.sequences import Sequence, Sequences
from warmstate.backends.matrix import Floats
from warmstate.cache.spans import NO_SLOT
from warmstate.core.plan import Chunk


class LlamaNetwork:
    def __init__(self, context: Context, sequences: Sequences) -> None:
        self._context = context
        self._sequences = sequences
        self._logits = np.empty(context.logits_shape, np.float32)
        self._places = np.empty(0, np.intp)  # This maps the last batch's rows to rows of `_logits`.

    def forward(self, batch: Batch) -> Floats:
        wanted = np.zeros(len(batch.tokens), bool)
        wanted[batch.output_rows] = True
        for chunk, rows in zip(batch.chunks, batch.sequences, strict=True):
            wanted[rows.first_row :][chunk.scored_rows.start : chunk.scored_rows.stop] = True
        self._run(batch, [self._sequences.get(chunk) for chunk in batch.chunks], wanted)
        return self._logits[self._places[batch.output_rows]] if batch.is_scored else self._logits

    def logits_of(self, rows: range) -> Floats:
        return self._logits[self._places[rows.start] :][: len(rows)]

    def replay(self, batch: Batch, journal_rows: list[int]) -> None:
        """Keeps the accepted drafts that are still in the context. Those after a checkpoint run again."""
        sequences = [self._sequences.get(chunk) for chunk in batch.chunks]
        for sequence, chunk in zip(sequences, batch.chunks, strict=True):
            kept = min(sequence.drafts, chunk.spans[0].stop - chunk.start)
            sequence.length += kept
            sequence.drafts -= kept
        self._run(batch, sequences, wanted=np.zeros(len(batch.tokens), bool))

    def draft(self, chunks: list[Chunk]) -> list[tuple[int, ...]]:
        raise NotImplementedError("this backend loads no MTP head, so none is asked for draft tokens")

    def _run(self, batch: Batch, sequences: list[Sequence], wanted: NDArray[np.bool_]) -> None:
        """Runs every chunk's first span, then every second one, and so on: a state is saved between calls."""
        self._places = wanted.cumsum() - 1
        pairs = list(zip(sequences, batch.sequences, strict=True))
        self._sequences.make_room(sum(rows.stop - sequence.length for sequence, rows in pairs))
        ids = np.repeat([sequence.id for sequence in sequences], [rows.rows for rows in batch.sequences])
        for number in range(max(len(chunk.spans) for chunk in batch.chunks)):
            members = [(sequence, rows) for sequence, rows in pairs if number < len(sequence.chunk.spans)]
            chosen = np.zeros(len(batch.tokens), bool)
            for sequence, rows in members:
                chunk, shift = sequence.chunk, rows.first_row - rows.start
                span = chunk.spans[number]
                sequence.drafts = len(chunk.drafts) if span.stop == chunk.stop else 0
                chosen[sequence.length + shift : span.stop + sequence.drafts + shift] = True
                sequence.length = span.stop
                sequence.unsaved_slot = span.op.linear_state_id
            if chosen.any():
                self._logits[self._places[chosen & wanted]] = self._context.decode(
                    batch.tokens[chosen], batch.positions[chosen], ids[chosen], wanted[chosen]
                )
            for sequence, _ in members:
                if sequence.chunk.spans[number].op.save_dst_slot_id != NO_SLOT:
                    self._sequences.save_state(sequence)
        for sequence in sequences:
            self._sequences.save_if_due(sequence)
