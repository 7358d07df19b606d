"""Page tables that stay on the device. A step sends only the entries that have changed."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from warmstate.backends.batch import SequenceRows, token_indices
from warmstate.backends.triton.pool import Pool, upload

LEAST_SEQUENCES = 32
LEAST_TOKENS = 4096


class PageTables:
    def __init__(self, pool: Pool, page_size: int) -> None:
        self._pool = pool
        self._page_size = page_size
        # [a sequence's place in the batch, token]: its line of the pool.
        self.lines = pool.slot_table.new_zeros(LEAST_SEQUENCES, LEAST_TOKENS)
        self._sent: dict[int, NDArray[np.int32]] = {}  # the pages, for each place

    def forget(self) -> None:
        """After a release, the same page may have other lines."""
        self._sent.clear()

    def update(self, sequences: Sequence[SequenceRows]) -> bool:
        """Returns whether `lines` has become another tensor."""
        tables = [each.pages[: triton.cdiv(each.stop, self._page_size)] for each in sequences]
        needed = len(tables), max(map(len, tables)) * self._page_size
        shape = [
            max(old, triton.next_power_of_2(new)) for old, new in zip(self.lines.shape, needed, strict=True)
        ]
        has_grown = shape != list(self.lines.shape)
        if has_grown:
            self.lines = self.lines.new_zeros(shape)
            self.forget()
        places, indices = [], []
        for number, pages in enumerate(tables):
            sent = self._sent.get(number, pages[:0])[: len(pages)]
            differs = np.append(sent != pages[: len(sent)], True)
            start, stop = int(differs.argmax()) * self._page_size, len(pages) * self._page_size
            places.append(number * shape[1] + np.arange(start, stop))
            indices.append(token_indices(pages, self._page_size, start, stop))
            self._sent[number] = pages.copy()
        lines = self._pool.token_lines(np.concatenate(indices))
        if len(lines):
            changes = upload(np.stack([np.concatenate(places), lines]), self.lines.device)
            self.lines.view(-1).index_copy_(0, changes[0], changes[1].to(torch.int32))
        return has_grown
