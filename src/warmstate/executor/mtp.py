"""Proposes draft tokens with the model's MTP head, and keeps its memory in step with the backbone's.

The head has its own backend, so it is no part of the backbone's packed weights or fingerprint. Its KV lies at
the same indices as the backbone's, and beside each state slot is the backbone's final hidden state for the
slot's last token. So whatever the cache does with a page or a slot, it does for both.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.batch import Batch, initial_state, token_indices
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

Ids = NDArray[np.int32]


class _Run(NamedTuple):
    """A run is consecutive tokens of a sequence."""

    start: int
    tokens: Ids
    positions: Ids  # These are rotary positions.
    pages: Ids  # This is the sequence's page table.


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
        zeros = np.zeros(2, np.int32)
        batch = self._batch([_Run(1, zeros[:1], zeros[:1], zeros)], self._last_states[:1])
        self._rows.run_rows(self._head.forward, batch)
        self.backend.release(Units([0]))

    def follow(self, batch: Batch, states: Tensor) -> None:
        """Stores KV for a batch that the backbone has run to `states`. Draft tokens are left out."""
        runs = []
        earlier = []
        for sequence in batch.sequences:
            spans = [span for span in sequence.spans if span.slot != NO_SLOT]
            first, end = sequence.first_row, spans[-1].end_row
            if sequence.start:
                earlier.append(self._last_states[[spans[0].source]])
            earlier.append(states[first : end - 1])
            skipped = 0 if sequence.start else 1
            if first + skipped < end:
                rows = slice(first + skipped, end)
                start = sequence.start + skipped
                runs.append(_Run(start, batch.tokens[rows], batch.positions[rows], sequence.pages))
            for span in spans:
                self._last_states[span.slot] = states[span.end_row - 1]
        if runs:
            self._rows.run_rows(self._head.store_kv, self._batch(runs, self._rows.join(earlier)))

    def draft(self, chunks: list[Chunk]) -> list[tuple[int, ...]]:
        """Returns the draft tokens after each chunk, which is one token that has not run yet."""
        states = self._last_states[[initial_state(chunk.spans[0]) for chunk in chunks]]
        tokens = np.zeros((len(chunks), 1 + max(chunk.head_drafts for chunk in chunks)), np.int32)
        tokens[:, 0] = [chunk.tokens[0] for chunk in chunks]
        for depth in range(tokens.shape[1] - 1):
            going = [number for number, chunk in enumerate(chunks) if chunk.head_drafts > depth]
            runs = [
                _Run(chunk.start + depth, row[depth : depth + 1], chunk.positions + depth, chunk.pages)
                for chunk, row in zip(chunks, tokens, strict=True)
                if chunk.head_drafts > depth
            ]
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

    def _batch(self, runs: Sequence[_Run], earlier_states: Tensor) -> Batch:
        chunks = []
        for start, tokens, positions, pages in runs:
            stop = start + len(tokens)
            # A sequence's first token has no row here, so attention gets a page table that begins after it.
            span = Span(start - 1, stop - 1, LinearStateCacheOp(), linear_state_initialized=False)
            if self._page_size > 1:
                pages = token_indices(pages, self._page_size, 0, stop).astype(np.int32)
            chunks.append(Chunk(tokens, positions, [span], pages[1:]))
        batch = Batch(chunks, page_size=1)
        self._rows.set_inputs(batch, self._head.embeddings(batch.tokens), earlier_states)
        return batch
