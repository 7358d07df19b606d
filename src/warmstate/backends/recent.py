"""A sequence's last few tokens and their positions: a part of its state that only Python reads."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from warmstate.backends.batch import Batch
from warmstate.cache.spans import NO_SLOT

RECENT_TOKEN_BYTES = 16  # an id, and a position on each of three axes
NO_TOKEN = -1

Ints = NDArray[np.int32]


class RecentTokens:
    """For each row of a batch: its own token, and those just before it."""

    def __init__(self, batch: Batch, count: int, memory_of: Callable[[int], Ints]) -> None:
        """Also moves each span's slot on. memory_of(slot) is that part of the slot."""
        own = np.empty((len(batch.tokens), 4), np.int32)
        own[:, 0] = batch.tokens
        own[:, 1:] = batch.positions.reshape(len(own), -1)
        windows = []
        for sequence in batch.sequences:
            first, source = sequence.first_row, sequence.spans[0].source
            earlier = np.full(4 * count, NO_TOKEN, np.int32) if source == NO_SLOT else memory_of(source)
            tokens = np.concatenate(
                [earlier[: 4 * count].reshape(count, 4), own[first : first + sequence.rows]]
            )
            for span in sequence.spans:
                if span.slot != NO_SLOT:
                    memory_of(span.slot)[: 4 * count] = tokens[span.end_row - first :][:count].ravel()
            windows.append(sliding_window_view(tokens, count + 1, axis=0))
        self._newest_first = np.concatenate(windows)[:, :, ::-1]

    @property
    def ids(self) -> Ints:
        """[rows, count + 1], newest first."""
        return self._newest_first[:, 0]

    def positions(self, back: int) -> Ints:
        """[rows, 3]: of the token so many before each row's own."""
        return self._newest_first[:, 1:, back]
