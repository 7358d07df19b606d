"""Proposes draft tokens with the model's MTP head, and keeps its memory in step with the backbone's.

The head has its own backend, so it is no part of the backbone's packed weights or fingerprint. Its KV lies at
the same indices as the backbone's, and beside each state slot is the backbone's final hidden state for the
slot's last token. So whatever the cache does with a page or a slot, it does for both.

The KV is computed late, for many tokens at once, so that a step in which the head drafts nothing hardly pays.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.batch import Batch, initial_state, join_positions, token_indices
from warmstate.backends.draws import rows_of
from warmstate.backends.matrix import Bytes
from warmstate.backends.ops import Backend, Origin, Tensor
from warmstate.cache.allocator import Units
from warmstate.cache.spans import NO_SLOT, LinearStateCacheOp, Span
from warmstate.core.plan import Chunk
from warmstate.executor.setup import PoolSetup
from warmstate.models.formats.tensors import Tensors
from warmstate.models.layers.mtp_head import MtpHead, mtp_memory
from warmstate.models.model import Model

# A small model's output matrix is much of its weights, so the MTP head scores only the first, commonest
# tokens: about as many as cost a tenth of a step.
LEAST_VOCABULARY = 65_536
VOCABULARY_PER_LAYER_WIDTH = 2
BACKLOG_ROWS = 64  # The head stores its KV when so many tokens wait for that, if nothing needs it sooner.

Ids = NDArray[np.int32]


class _Rows(NamedTuple):
    """The backbone has run these tokens, and the head has yet to store their KV."""

    tokens: Ids
    positions: Ids  # These are rotary positions.
    kv_indices: NDArray[np.int64]


class MtpDrafter:
    def __init__(
        self,
        model: Model,
        tensors: Tensors,
        backend: Backend,
        kv_dtype: str,
        logits: Callable[[Tensor, int], Tensor],
    ) -> None:
        """`logits(states, count)` applies the backbone's output matrix, for the first `count` tokens."""
        self.backend = backend
        self._rows = rows_of(backend)
        self._memory = mtp_memory(model)
        self._head = MtpHead(model, tensors, backend)
        self._logits = logits
        self._backlog: list[_Rows] = []
        self._earlier_states: list[Tensor] = []  # Joined, these have a row for each token of the backlog.
        self._backlog_rows = 0
        self._hidden = model.config.hidden_size
        self.kv_bytes_per_token = self._memory.kv_bytes_per_token(kv_dtype)
        self.state_bytes = 4 * self._hidden
        affordable = VOCABULARY_PER_LAYER_WIDTH * len(model.config.mixers()) * self._hidden
        self._vocabulary = min(model.config.vocab_size, max(LEAST_VOCABULARY, affordable))

    def finish_loading(self, origin: Origin) -> None:
        self.backend.finish_loading(replace(origin, name=f"{origin.name} (MTP head)"))

    def allocate(self, setup: PoolSetup) -> None:
        self.backend.allocate(self._memory, 1, setup.extent_tokens, setup.extents, 0)
        self._page_size = setup.page_size
        self._vocabulary = min(self._vocabulary, setup.known_tokens)
        self._last_states = self._rows.from_host(np.zeros((setup.slots, self._hidden), np.float32))
        # One row through every kernel compiles them all.
        zero = np.zeros(1, np.int32)
        batch = self._batch([_chunk(0, zero, zero, zero)], self._last_states[:1])
        self._rows.run_rows(self._head.forward, batch)
        self.backend.release(Units([0]))

    def follow(self, batch: Batch, states: Tensor) -> None:
        """Notes a batch that the backbone has run to `states`, which must last. Drafts are left out."""
        for sequence in batch.sequences:
            spans = [span for span in sequence.spans if span.slot != NO_SLOT]
            first, end = sequence.first_row, spans[-1].end_row
            if sequence.start:
                self._earlier_states.append(self._last_states[[spans[0].source]])
            if first < end - 1:
                self._earlier_states.append(states[first : end - 1])
            rows = slice(first if sequence.start else first + 1, end)
            if rows.start < end:
                self._backlog.append(_Rows(batch.tokens[rows], batch.positions[rows], batch.kv_indices[rows]))
                self._backlog_rows += end - rows.start
            for span in spans:
                self._last_states[span.slot] = states[span.end_row - 1]
        if self._backlog_rows >= BACKLOG_ROWS:
            self.catch_up()

    def catch_up(self) -> None:
        """Stores the backlog's KV. This must come before anything else reads or writes the head's KV."""
        if not self._backlog:
            return
        tokens, positions, kv_indices = zip(*self._backlog, strict=True)
        states = self._rows.join(self._earlier_states)
        self._backlog, self._earlier_states, self._backlog_rows = [], [], 0
        # A page may have been freed and taken again meanwhile, and then only its latest token counts.
        places, from_end = np.unique(np.concatenate(kv_indices)[::-1], return_index=True)
        latest = len(states) - 1 - from_end
        # No token attends here, so they can all pass for one sequence.
        chunk = _chunk(0, np.concatenate(tokens)[latest], join_positions(positions)[latest], places)
        self._rows.run_rows(self._head.store_kv, self._batch([chunk], states[latest.tolist()]))

    def release(self, extents: Sequence[int]) -> None:
        if extents:
            self.catch_up()
            self.backend.release(Units(extents))

    def draft(self, chunks: list[Chunk]) -> list[tuple[int, ...]]:
        """Returns the draft tokens after each chunk, which is one token that has not run yet."""
        self.catch_up()
        states = self._last_states[[initial_state(chunk.spans[0]) for chunk in chunks]]
        tokens = np.zeros((len(chunks), 1 + max(chunk.head_drafts for chunk in chunks)), np.int32)
        tokens[:, 0] = [chunk.tokens[0] for chunk in chunks]
        for depth in range(tokens.shape[1] - 1):
            going = [number for number, chunk in enumerate(chunks) if chunk.head_drafts > depth]
            runs = [self._draft_chunk(chunks[number], depth, tokens[number]) for number in going]
            states[going] = self._rows.run_rows(self._head.forward, self._batch(runs, states[going]))
            tokens[going, depth + 1] = self._logits(states[going], self._vocabulary).argmax(1).tolist()
        return [
            tuple(row[1 : 1 + chunk.head_drafts]) for row, chunk in zip(tokens.tolist(), chunks, strict=True)
        ]

    def read_state(self, slot: int) -> Bytes:
        return self._rows.to_host(self._last_states[slot]).view(np.uint8)

    def write_state(self, slot: int, data: Bytes | None) -> None:
        """An entry stored without the head gets zeros, here and in `write_kv`, which only hurts guesses."""
        self._last_states[slot] = 0 if data is None else self._rows.from_host(data.view(np.float32))

    def write_kv(self, indices: NDArray[np.int64], data: Bytes | None) -> None:
        if data is None:
            data = np.zeros((len(indices), self.kv_bytes_per_token), np.uint8)
        self.backend.write_kv(indices, data)

    def _draft_chunk(self, chunk: Chunk, depth: int, tokens: Ids) -> Chunk:
        start, pages = chunk.start + depth, chunk.pages
        places = token_indices(pages, self._page_size, 0, start + 1) if self._page_size > 1 else pages
        # A sequence's first token has no row here, so attention gets a page table that begins after it.
        return _chunk(start - 1, tokens[depth : depth + 1], chunk.positions + depth, places[1:])

    def _batch(self, chunks: Sequence[Chunk], earlier_states: Tensor) -> Batch:
        batch = Batch(chunks, page_size=1)
        self._rows.set_inputs(batch, self._head.embeddings(batch.tokens), earlier_states)
        return batch


def _chunk(start: int, tokens: Ids, positions: Ids, places: NDArray[np.integer]) -> Chunk:
    """Returns a chunk for the head, whose pages hold one token each and which has no state."""
    span = Span(start, start + len(tokens), LinearStateCacheOp(), linear_state_initialized=False)
    return Chunk(tokens, positions, [span], places.astype(np.int32, copy=False))
