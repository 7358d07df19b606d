"""Runs a plan's forward pass and samples its tokens, in the same way for every backend."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.batch import Batch, unrestorable_span
from warmstate.backends.draws import NO_DRAW, PlainDrawing
from warmstate.backends.matrix import Floats
from warmstate.backends.ops import Tensor
from warmstate.cache.spans import NO_SLOT
from warmstate.core.plan import Chunk, ChunkResult, SamplingRules, StepPlan, StepResult
from warmstate.errors import WarmstateError, first_line
from warmstate.executor.daemon_pool import DaemonPool
from warmstate.executor.device_sampler import DeviceSampler, Wanted
from warmstate.executor.sampler import SamplingError, plain_draw, plain_top_k, sample, score

log = logging.getLogger("warmstate")


SCORED_ROWS = 48  # Only so many rows are scored at a time, since each has a logit for the whole vocabulary.
# A shorter row of logits is sampled mostly under the GIL, so more threads would not help.
MIN_SHARED_VOCABULARY = 100_000
MAX_SAMPLERS = 8
MAX_PLAIN_TOP_K = 128  # A backend ranks by insertion, which is slow for a larger top-k.

_Run = Callable[[list[Chunk], list[ChunkResult], StepResult], Batch]


class Network(Protocol):
    """A network is a model with its KV and states."""

    def forward(self, batch: Batch) -> Tensor:
        """Returns the logits of the output rows, where they are sampled. They last until the next call."""

    def replay(self, batch: Batch, journal_rows: list[int]) -> None: ...

    def logits_of(self, rows: range) -> Floats:
        """Returns the logits of any rows of the last batch, if that `is_scored`."""

    def draft(self, chunks: list[Chunk]) -> list[tuple[int, ...]]:
        """Returns as many tokens from the MTP head as each chunk's `head_drafts` asks for."""


def make_samplers(threads: int, vocab_size: int) -> DaemonPool | None:
    """Returns threads that sample a step's rows side by side, if that is faster."""
    if threads == 1 or vocab_size < MIN_SHARED_VOCABULARY:
        return None
    return DaemonPool(min(threads, MAX_SAMPLERS), "warmstate-sampler")


class Runner:
    def __init__(
        self,
        network: Network,
        page_size: int,
        known_tokens: int,
        samplers: DaemonPool | None = None,
        device_sampler: DeviceSampler | None = None,
        plain_drawing: PlainDrawing | None = None,
    ) -> None:
        self._draft_logits: list[Tensor] = []  # These are the logits after each of the last step's drafts.
        self._network = network
        self._page_size = page_size
        self._known_tokens = known_tokens
        self._samplers = samplers
        self._device_sampler = device_sampler
        self._plain_drawing = plain_drawing

    def run(self, plan: StepPlan) -> StepResult:
        if plan.verifications:
            wanted = [
                Wanted(self._draft_logits[each.draft_row], each.rules, each.position, ChunkResult())
                for each in plan.verifications
            ]
            self._sample_all(wanted, side_by_side=False)
            return StepResult([each.outcome for each in wanted])
        if plan.replays:
            return self._run_restorable(plan.replays, self._replay)
        return self._run_restorable(plan.chunks, self._forward)

    def _run_restorable(self, chunks: list[Chunk], run: _Run) -> StepResult:
        result = StepResult([ChunkResult(unrestored_span=unrestorable_span(chunk)) for chunk in chunks])
        runnable = [number for number, outcome in enumerate(result.chunks) if outcome.unrestored_span is None]
        if not runnable:
            return result
        outcomes = [result.chunks[number] for number in runnable]
        try:
            batch = run([chunks[number] for number in runnable], outcomes, result)
        except WarmstateError:
            raise  # The model's files are at fault, and no request is.
        except Exception as error:
            log.exception("a step failed")
            result.fault = first_line(error)
            return result
        spans = (span for sequence in batch.sequences for span in sequence.spans if span.slot != NO_SLOT)
        result.state_copies = sum(span.source not in (NO_SLOT, span.slot) for span in spans)
        return result

    def _forward(self, chunks: list[Chunk], outcomes: list[ChunkResult], result: StepResult) -> Batch:
        self._draft_with_head(chunks, outcomes, result)
        started = time.perf_counter()
        batch = Batch(chunks, self._page_size)
        logits = self._network.forward(batch)
        result.forward_seconds = time.perf_counter() - started
        self._draft_logits = []
        wanted = []
        first_row = 0
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            first_row += len(chunk.output_rows)
            if chunk.rules:
                wanted.append(Wanted(logits[first_row - 1], chunk.rules, chunk.stop, outcome))
            outcome.drafts = chunk.drafts
            outcome.first_draft_row = len(self._draft_logits)
            self._draft_logits += [logits[first_row + row] for row in range(len(chunk.drafts))]
            first_row += len(chunk.drafts)
        self._sample_all(wanted, side_by_side=sum(not self._is_plain(each.rules) for each in wanted) > 1)
        for number, state in batch.pooled.items():
            outcomes[number].pooled = state
        for chunk, rows, outcome in zip(chunks, batch.sequences, outcomes, strict=True):
            if chunk.scored_tokens is not None:
                self._score(chunk.scored_tokens, rows.first_row + chunk.scored_rows.start, outcome)
        return batch

    def _sample_all(self, wanted: Sequence[Wanted], side_by_side: bool) -> None:
        if self._device_sampler and wanted:
            self._device_sampler.sample(wanted)
        elif self._samplers and side_by_side:
            wait([self._samplers.submit(self._sample, each) for each in wanted])
        else:
            for each in wanted:
                self._sample(each)

    def _draft_with_head(self, chunks: list[Chunk], outcomes: list[ChunkResult], result: StepResult) -> None:
        asking = [chunk for chunk in chunks if chunk.head_drafts]
        if not asking:
            return
        started = time.perf_counter()
        drafts = self._network.draft(asking)
        result.head_pass_seconds = (time.perf_counter() - started) / max(map(len, drafts))
        for chunk, tokens in zip(asking, drafts, strict=True):
            chunk.drafts = tokens
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            outcome.are_from_head = chunk.head_drafts > 0

    def _score(self, tokens: NDArray[np.int32], first_row: int, outcome: ChunkResult) -> None:
        parts = []
        try:
            for start in range(0, len(tokens), SCORED_ROWS):
                part = tokens[start : start + SCORED_ROWS]
                logits = self._network.logits_of(range(first_row + start, first_row + start + len(part)))
                parts.append(score(logits, part, self._known_tokens))
        except SamplingError as error:
            outcome.error = str(error)
        else:
            outcome.scores = np.concatenate(parts)

    def _replay(self, chunks: list[Chunk], outcomes: list[ChunkResult], result: StepResult) -> Batch:
        started = time.perf_counter()
        batch = Batch(chunks, self._page_size)
        self._network.replay(batch, [chunk.first_draft_row for chunk in chunks])
        result.forward_seconds = time.perf_counter() - started
        return batch

    def _is_plain(self, rules: SamplingRules) -> bool:
        """Says whether the backend makes this draw, which is then too quick to need a thread."""
        return bool(self._plain_drawing) and 0 < plain_top_k(rules, self._known_tokens) <= MAX_PLAIN_TOP_K

    def _sample(self, wanted: Wanted) -> None:
        logits, rules, position, outcome = wanted
        try:
            if self._plain_drawing and self._is_plain(rules):
                plain = plain_draw(rules, position, self._known_tokens)
                token = self._plain_drawing.draw_plainly(logits[: self._known_tokens], plain)
                rules.drawn = None if token == NO_DRAW else token
            outcome.samples = [sample(logits, rules, position, self._known_tokens)]
        except SamplingError as error:
            outcome.error = str(error)
        except Exception as error:
            log.exception("sampling failed")
            outcome.error = f"sampling failed: {first_line(error)}"
