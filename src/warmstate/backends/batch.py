"""One description of a step, for every backend. A row is one token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.matrix import Floats
from warmstate.cache.spans import NO_SLOT, Span
from warmstate.core.images import ImageRows
from warmstate.core.plan import Chunk


class BatchSpan(NamedTuple):
    """A `Span` as rows of the batch. They update one slot, which first takes its state from `source`."""

    first_row: int
    end_row: int
    slot: int  # NO_SLOT for drafts, which run on a copy that is thrown away
    source: int  # the slot itself if it goes on from what it holds, and NO_SLOT if from zeros

    def shifted(self, rows: int) -> "BatchSpan":
        return self._replace(first_row=self.first_row + rows, end_row=self.end_row + rows)


class SequenceRows(NamedTuple):
    """One sequence's rows, which are its tokens [start, stop), drafts included."""

    first_row: int
    start: int
    stop: int
    pages: NDArray[np.int32]  # the page table, from token 0
    spans: list[BatchSpan]  # in order, since each may start from the slot of the one before

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Batch:
    def __init__(self, chunks: Sequence[Chunk], page_size: int) -> None:
        """No chunk may have an `unrestorable_span`."""
        self.sequences: list[SequenceRows] = []
        self.output_rows: list[int] = []  # those that need logits
        self.draft_rows: list[int] = []  # their recurrent inputs go to the journal, in this order
        self.is_scored = any(chunk.scored_rows for chunk in chunks)
        self.inputs: Floats | None = None  # for a network that takes activations in place of tokens
        self.device_inputs: Any = None  # more columns of those, which are on the backend's device already
        self.images: list[ImageRows] = []  # the worker fills `image_rows` from them
        self.image_rows: list[tuple[int, Floats]] = []  # from each row on, these replace the embeddings
        tokens = []
        positions = []
        first_row = 0
        for chunk in chunks:
            shift = first_row - chunk.start
            spans = [
                BatchSpan(span.start + shift, span.stop + shift, span.op.linear_state_id, initial_state(span))
                for span in chunk.spans
            ]
            tokens.append(chunk.tokens)
            positions.append(chunk.positions)
            self.output_rows += [first_row + row for row in chunk.output_rows]
            self.images += [each._replace(row=first_row + each.row) for each in chunk.images]
            drafts = len(chunk.drafts)
            if drafts:
                last = spans[-1]
                spans.append(BatchSpan(last.end_row, last.end_row + drafts, NO_SLOT, source=last.slot))
                tokens.append(np.array(chunk.drafts, np.int32))
                positions.append(chunk.positions[-1].max() + np.arange(1, drafts + 1, dtype=np.int32))
                self.output_rows += range(last.end_row, last.end_row + drafts)
                self.draft_rows += range(last.end_row, last.end_row + drafts)
            self.sequences.append(
                SequenceRows(first_row, chunk.start, chunk.stop + drafts, chunk.pages, spans)
            )
            first_row = spans[-1].end_row
        self.tokens = np.concatenate(tokens)
        if any(each.ndim > 1 for each in positions):
            positions = [np.broadcast_to(each.reshape(len(each), -1), (len(each), 3)) for each in positions]
        self.positions = np.concatenate(positions)  # [rows], or [rows, (time, height, width)]
        self.kv_indices = np.concatenate(
            [token_indices(each.pages, page_size, each.start, each.stop) for each in self.sequences]
        )


def initial_state(span: Span) -> int:
    """The slot whose state a span starts from, or NO_SLOT for zeros. No backend decides this for itself."""
    if span.op.restore_prefix_hash:
        return span.op.restore_src_slot_id
    if span.linear_state_initialized:
        return span.op.linear_state_id
    return NO_SLOT


def unrestorable_span(chunk: Chunk) -> int | None:
    """The number of the first span that asks for a state which is not to be had."""
    first = chunk.spans[0].op
    if first.restore_prefix_hash and first.restore_src_slot_id == NO_SLOT:
        return 0
    for number in range(1, len(chunk.spans)):
        before = chunk.spans[number - 1].op
        op = chunk.spans[number].op
        # Inside a chunk, the only state to be had is the one that the span before was granted to save.
        saved = (before.save_prefix_hash, before.save_dst_slot_id)
        if before.save_dst_slot_id == NO_SLOT or saved != (op.restore_prefix_hash, op.restore_src_slot_id):
            return number
    return None


def token_indices(pages: NDArray[np.int32], page_size: int, start: int, stop: int) -> NDArray[np.int64]:
    """Where in the KV pool the tokens [start, stop) of a sequence are."""
    positions = np.arange(start, stop)
    return pages[positions // page_size].astype(np.int64) * page_size + positions % page_size
