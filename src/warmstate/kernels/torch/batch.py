"""A batch as index tensors, so that sequences of similar length run together."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmstate.kernels.batch import Batch, token_indices


@dataclass(frozen=True)
class Padded:
    """Runs of the step's tokens, padded to the longest by repeating the last token."""

    tokens: Tensor  # [rows, longest]
    real: Tensor  # [rows, longest]: false on padding
    lengths: Tensor
    sources: Tensor  # where each real token is, in [rows * longest]
    targets: Tensor  # and where it is in the step

    def scatter(self, out: Tensor, padded: Tensor) -> None:
        out[self.targets] = padded.flatten(0, 1)[self.sources].flatten(1).to(out.dtype)


@dataclass(frozen=True)
class StateRows:
    runs: Padded
    read: Tensor  # slots
    write: Tensor


@dataclass(frozen=True)
class AttentionRows:
    runs: Padded
    keys: Tensor  # [rows, longest context]: indices in the pool; padding repeats a written one
    mask: Tensor  # [rows, 1, queries, keys]


class DeviceBatch:
    def __init__(self, batch: Batch, page_size: int, device: torch.device) -> None:
        self._device = device
        self.tokens = self.upload(batch.tokens)
        self.positions = self.upload(batch.positions)
        self.indices = self.upload(batch.kv_indices)
        self.output_rows = self.upload(batch.output_rows)
        self.attention = list(self._attention(batch, page_size))
        self.waves = list(self._waves(batch))

    def _attention(self, batch: Batch, page_size: int) -> Iterator[AttentionRows]:
        places = self.upload(np.concatenate([np.arange(each.start, each.stop) for each in batch.sequences]))
        for members in _alike([(each.rows, each.stop) for each in batch.sequences]):
            group = [batch.sequences[member] for member in members]
            runs = self._pad([(each.first_row, each.rows) for each in group])
            longest = max(each.stop for each in group)
            contexts = [token_indices(each.pages, page_size, 0, each.stop) for each in group]
            keys = np.stack([np.pad(context, (0, longest - len(context)), "edge") for context in contexts])
            mask = torch.arange(longest, device=self._device) <= places[runs.tokens][:, None, :, None]
            yield AttentionRows(runs, self.upload(keys), mask)

    def _waves(self, batch: Batch) -> Iterator[StateRows]:
        """Wave n holds each sequence's run n, which may start from the slot that wave n - 1 wrote."""
        for wave in range(max(len(each.runs) for each in batch.sequences)):
            runs = [each.runs[wave] for each in batch.sequences if wave < len(each.runs)]
            for members in _alike([(run.end_row - run.first_row,) for run in runs]):
                group = [runs[member] for member in members]
                padded = self._pad([(run.first_row, run.end_row - run.first_row) for run in group])
                write = [run.slot for run in group]
                # The first wave's slots got their state before the step began.
                read = [run.source for run in group] if wave else write
                yield StateRows(padded, self.upload(read), self.upload(write))

    def upload(self, values: Any) -> Tensor:
        tensor = torch.from_numpy(np.asarray(values, np.int64))
        return (tensor.pin_memory() if self._device.type == "cuda" else tensor).to(
            self._device, non_blocking=self._device.type == "cuda"
        )

    def _pad(self, runs: list[tuple[int, int]]) -> Padded:
        firsts, lengths = np.array(runs).T
        steps = np.arange(lengths.max())
        tokens, real = firsts[:, None] + np.minimum(steps, lengths[:, None] - 1), steps < lengths[:, None]
        return Padded(
            self.upload(tokens),
            self.upload(real).bool(),
            *map(self.upload, (lengths, np.flatnonzero(real), tokens[real])),
        )


def _alike(sizes: list[tuple[int, ...]]) -> Iterator[list[int]]:
    """Groups whose sizes are within a factor of two, so that padding at most doubles each."""

    def magnitude(index: int) -> tuple[int, ...]:
        return tuple(size.bit_length() for size in sizes[index])

    for _, members in groupby(sorted(range(len(sizes)), key=magnitude), key=magnitude):
        yield list(members)
