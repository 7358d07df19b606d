"""Describes a step in one form for every backend. A row is one token."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from warmstate.backends.matrix import Floats
from warmstate.cache.spans import NO_SLOT, Span
from warmstate.cache.windows import Window
from warmstate.core.images import ImageRows
from warmstate.core.plan import Chunk


class BatchSpan(NamedTuple):
    """A `Span` becomes rows of the batch, which update one slot after it takes its state from `source`."""

    first_row: int
    end_row: int
    slot: int  # Draft tokens have NO_SLOT, and run on a copy that is thrown away.
    source: int  # This is the slot itself if it continues from what it holds, or NO_SLOT for zeros.

    def shifted(self, rows: int) -> "BatchSpan":
        return self._replace(first_row=self.first_row + rows, end_row=self.end_row + rows)


class SequenceRows(NamedTuple):
    """A sequence's rows are its tokens [start, stop), draft tokens included."""

    first_row: int
    start: int
    stop: int
    pages: NDArray[np.int32]  # The page table begins at token 0.
    spans: list[BatchSpan]  # Their order matters, since each may start from the slot of the one before.
    window: Window

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Batch:
    def __init__(self, chunks: Sequence[Chunk], page_size: int) -> None:
        """No chunk may have an `unrestorable_span`."""
        self.chunks = chunks
        self.sequences: list[SequenceRows] = []
        self.output_rows: list[int] = []  # These rows need logits.
        self.draft_rows: list[int] = []  # Their recurrent inputs go to the journal, in this order.
        self.is_scored = any(chunk.scored_rows for chunk in chunks)
        self.pooled: dict[int, Floats] = {}  # The executor fills this, under the numbers of chunks that ask.
        self.inputs: Floats | None = None  # The MTP head takes these in place of tokens.
        self.device_inputs: Any = None  # These further columns are already on the backend's device.
        self.images: list[ImageRows] = []  # The executor fills `image_rows` from these.
        self.image_rows: list[tuple[int, Floats]] = []  # These replace embeddings, from a row on.
        self.block_copies = [chunk.block_copy for chunk in chunks if chunk.block_copy]  # These come first.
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
            stop = chunk.stop + drafts
            self.sequences.append(
                SequenceRows(first_row, chunk.start, stop, chunk.pages, spans, chunk.window)
            )
            first_row = spans[-1].end_row
        self.tokens = np.concatenate(tokens)
        self.positions = join_positions(positions)
        self.kv_indices = np.concatenate(
            [token_indices(each.pages, page_size, each.start, each.stop) for each in self.sequences]
        )

    def window_indices(self) -> NDArray[np.int64]:
        """Returns each row's place in the pool of window blocks."""
        return np.concatenate([each.window.indices(each.start, each.stop) for each in self.sequences])


def join_positions(parts: Sequence[NDArray[np.int32]]) -> NDArray[np.int32]:
    """Joins rotary positions. An image in any part makes them [rows, (time, height, width)]."""
    if any(each.ndim > 1 for each in parts):
        parts = [np.broadcast_to(each.reshape(len(each), -1), (len(each), 3)) for each in parts]
    return np.concatenate(parts)


def initial_state(span: Span) -> int:
    """Returns the slot that a span starts from, or NO_SLOT for zeros. No backend decides this itself."""
    if span.op.restore_prefix_hash:
        return span.op.restore_src_slot_id
    if span.linear_state_initialized:
        return span.op.linear_state_id
    return NO_SLOT


def unrestorable_span(chunk: Chunk) -> int | None:
    """Returns the number of the first span that asks for a state which is not available."""
    first = chunk.spans[0].op
    if first.restore_prefix_hash and first.restore_src_slot_id == NO_SLOT:
        return 0
    for number in range(1, len(chunk.spans)):
        before = chunk.spans[number - 1].op
        op = chunk.spans[number].op
        # Inside a chunk, the only state available is the one that the previous span was allowed to save.
        saved = (before.save_prefix_hash, before.save_dst_slot_id)
        if before.save_dst_slot_id == NO_SLOT or saved != (op.restore_prefix_hash, op.restore_src_slot_id):
            return number
    return None


def token_indices(pages: NDArray[np.int32], page_size: int, start: int, stop: int) -> NDArray[np.int64]:
    """Returns the places of a sequence's tokens [start, stop) in the KV pool."""
    positions = np.arange(start, stop)
    return pages[positions // page_size].astype(np.int64) * page_size + positions % page_size


RECENT_TOKEN_BYTES = 16  # A token has an id, and a position on each of three axes.
NO_TOKEN = -1

Ints = NDArray[np.int32]


class RecentTokens:
    """Gives each row of a batch its own token and those just before it. Only Python reads this state."""

    def __init__(self, batch: Batch, count: int, memory_of: Callable[[int], Ints]) -> None:
        """This also updates each span's slot. `memory_of(slot)` returns the part that holds recent tokens."""
        own = np.empty((len(batch.tokens), 4), np.int32)
        own[:, 0] = batch.tokens
        own[:, 1:] = batch.positions.reshape(len(own), -1)
        windows = []
        for sequence in batch.sequences:
            first, source = sequence.first_row, sequence.spans[0].source
            earlier = np.full(4 * count, NO_TOKEN, np.int32) if source == NO_SLOT else memory_of(source)
            tokens = np.vstack([earlier[: 4 * count].reshape(count, 4), own[first : first + sequence.rows]])
            for span in sequence.spans:
                if span.slot != NO_SLOT:
                    memory_of(span.slot)[: 4 * count] = tokens[span.end_row - first :][:count].ravel()
            windows.append(sliding_window_view(tokens, count + 1, axis=0))
        self._newest_first = np.concatenate(windows)[:, :, ::-1]

    @property
    def ids(self) -> Ints:
        """Returns [rows, count + 1] token ids, newest first."""
        return self._newest_first[:, 0]

    def positions(self, back: int) -> Ints:
        """Returns [rows, 3] positions, of the token that lies `back` places before each row's own."""
        return self._newest_first[:, 1:, back]
