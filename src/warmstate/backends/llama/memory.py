"""Reads and writes a context's sequences as rows and a state, and proves that nothing is lost that way."""

from typing import NamedTuple

import numpy as np

from warmstate.backends.llama.context import Context
from warmstate.backends.llama.layout import HEADER_BYTES, Layout, LayoutError
from warmstate.backends.matrix import Bytes, Floats

FIRST_TOKENS, MORE_TOKENS = 7, 6  # A trial runs so many tokens in its two steps.
# A device need not give the same bits twice, so the logits may differ by this share of the largest.
TRIAL_TOLERANCE = 1e-2


class MemorySizes(NamedTuple):
    row_bytes: int
    fixed_state_bytes: int  # This is the recurrent state, with the labels of everything else.
    window_bytes: int  # The sliding windows take so much when they are full.

    @property
    def state_bytes(self) -> int:
        """Returns the largest size of a saved state, or 0 for a model that has none."""
        size = self.fixed_state_bytes + self.window_bytes
        return size if size > HEADER_BYTES else 0


class Memory:
    def __init__(self, context: Context, window_tokens: int) -> None:
        """Learns the layout from a few tokens. The context must be empty, and is left so."""
        self._context = context
        self._no_state = context.save(0, state_only=True)
        self._run(0, FIRST_TOKENS)
        whole, state = (context.save(0, state_only).tobytes() for state_only in (False, True))
        self._layout = Layout.find(whole, state, FIRST_TOKENS)
        self._run(FIRST_TOKENS, FIRST_TOKENS + 1)
        growth = context.saved_size(0, state_only=True) - len(state)
        context.remove(0)
        if growth and not window_tokens:
            raise LayoutError("its state grows with every token")
        self.sizes = MemorySizes(
            self._layout.row_bytes, len(state) - growth * FIRST_TOKENS, growth * window_tokens
        )

    def read_rows(self, sequence: int, start: int, stop: int) -> Bytes:
        """Returns the rows from `start` to the sequence's end, and copies no others from the device."""
        context, scratch = self._context, self._context.scratch
        try:
            # A hybrid with an indexer, whose rows follow the state, aborts unless it shares a whole sequence.
            context.share(sequence, scratch, 0 if self._layout.after_state else start)
            self._drop_recurrent_state(scratch)
            context.remove(scratch, 0, start)
            return self._layout.cut(context.save(scratch, state_only=False), start, stop)
        finally:
            context.remove(scratch)

    def append_rows(self, sequence: int, rows: Bytes) -> None:
        """The sequence needs a state afterwards."""
        context, scratch = self._context, self._context.scratch
        try:
            context.load(scratch, self._layout.join(rows, self._no_state), state_only=False)
            context.share(scratch, sequence)
        finally:
            context.remove(scratch)

    def truncate(self, sequence: int, length: int) -> None:
        """The sequence needs a state afterwards."""
        self._drop_recurrent_state(sequence)
        self._context.remove(sequence, length)

    def prove_round_trip(self) -> Floats:
        """Takes a sequence apart and builds it again, which must change nothing. Returns its next logits."""
        context, length = self._context, FIRST_TOKENS + MORE_TOKENS
        pieces = []
        for start, stop in ((0, FIRST_TOKENS), (FIRST_TOKENS, length)):
            self._run(start, stop)
            pieces.append(self.read_rows(0, start, stop))
        whole, state = context.save(0, state_only=False), context.save(0, state_only=True)
        expected = self._run(length, length + 1).copy()
        context.remove(0)

        for rows in pieces:
            self.append_rows(0, rows)
        context.load(0, state, state_only=True)
        is_same = np.array_equal(context.save(0, state_only=False), whole)
        logits = self._run(length, length + 1).copy()
        context.remove(0)
        tolerance = TRIAL_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if not (is_same and np.allclose(logits, expected, rtol=0, atol=tolerance, equal_nan=True)):
            raise LayoutError("a sequence that was saved and restored is not the same")
        return logits

    def _drop_recurrent_state(self, sequence: int) -> None:
        """Loads an empty sequence's state, since the API has no call that removes a state alone."""
        self._context.load(sequence, self._no_state, state_only=True)

    def _run(self, start: int, stop: int) -> Floats:
        positions = np.arange(start, stop, dtype=np.int32)
        tokens = (positions + 100) % self._context.logits_shape[1]
        return self._context.decode(tokens, positions, np.zeros_like(positions), positions == stop - 1)
