"""Runs a plan's chunks: restore, forward, sample. It is the same for every backend and the simulation."""

import logging
from collections.abc import Callable

from warmstate.errors import WarmstateError, first_line
from warmstate.kernels.batch import Batch, unrestorable_span
from warmstate.kernels.matrix import Floats
from warmstate.plan import NO_SLOT, Chunk, ChunkResult, StepPlan, StepResult
from warmstate.worker.sampler import SamplingError, SamplingRules, sample
from warmstate.worker.sequence import SequenceState

log = logging.getLogger("warmstate")


class Runner:
    def __init__(self, forward: Callable[[Batch], Floats], page_size: int, known_tokens: int) -> None:
        self.sequences: dict[int, SequenceState] = {}
        self._forward = forward
        self._page_size = page_size
        self._known_tokens = known_tokens

    def run(self, plan: StepPlan) -> StepResult:
        self._update_sequences(plan)
        result = StepResult([ChunkResult(unrestored_span=unrestorable_span(chunk)) for chunk in plan.chunks])
        runnable = [
            (chunk, outcome)
            for chunk, outcome in zip(plan.chunks, result.chunks, strict=True)
            if outcome.unrestored_span is None
        ]
        if not runnable:
            return result
        chunks = [chunk for chunk, _ in runnable]
        try:
            batch = Batch(chunks, [self.sequences[chunk.sequence].pages for chunk in chunks], self._page_size)
            logits = self._forward(batch)
        except WarmstateError:
            raise  # the model's files are at fault, and no request is
        except Exception as error:
            log.exception("a step failed")
            result.fault = first_line(error)
            return result
        spans = (span for sequence in batch.sequences for span in sequence.spans)
        result.state_copies = sum(span.source not in (NO_SLOT, span.slot) for span in spans)
        for chunk, outcome in runnable:
            self._sample(chunk, logits[: len(chunk.output_rows)], outcome)
            logits = logits[len(chunk.output_rows) :]
        return result

    def _update_sequences(self, plan: StepPlan) -> None:
        for number in plan.ended_sequences:
            del self.sequences[number]
        for chunk in plan.chunks:
            if chunk.new_sequence:
                self.sequences[chunk.sequence] = SequenceState(chunk.new_sequence)
            if chunk.page_change:
                self.sequences[chunk.sequence].change_pages(chunk.page_change)

    def _sample(self, chunk: Chunk, logits: Floats, outcome: ChunkResult) -> None:
        sequence = self.sequences[chunk.sequence]
        counted = 0
        try:
            for row, mask, row_logits in zip(chunk.output_rows, chunk.masks, logits, strict=True):
                sequence.count(chunk.tokens[counted : row + 1])
                counted = row + 1
                rules = SamplingRules(sequence.sampling, sequence.history, mask)
                outcome.samples.append(sample(row_logits, rules, chunk.start + counted, self._known_tokens))
            sequence.count(chunk.tokens[counted:])
        except SamplingError as error:
            outcome.error = str(error)
        except Exception as error:
            log.exception("sampling failed")
            outcome.error = f"sampling failed: {first_line(error)}"
