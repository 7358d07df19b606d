"""Turns a batch as index tensors, so that sequences of similar length run together."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from warmstate.backends.batch import Batch, RecentTokens, token_indices
from warmstate.backends.rotation import Rotation


@dataclass(frozen=True)
class PaddedRows:
    """These are ranges of the step's rows, each padded to the longest by repeating its last row."""

    indices: Tensor  # The shape is [ranges, longest].
    real: Tensor  # This has the same shape, and is false on padding.
    lengths: Tensor
    sources: Tensor  # This says where each real row is, in [ranges * longest].
    targets: Tensor  # This says where each real row is in the step.

    def gather_zero_padded(self, x: Tensor) -> Tensor:
        return x[self.indices] * self.real[..., None]

    def scatter(self, out: Tensor, padded: Tensor) -> None:
        out[self.targets] = padded.flatten(0, 1)[self.sources].flatten(1).to(out.dtype)


@dataclass(frozen=True)
class SpanGroup:
    rows: PaddedRows
    read_slots: Tensor
    write_slots: Tensor


@dataclass(frozen=True)
class SequenceGroup:
    rows: PaddedRows
    keys: Tensor  # These are [sequences, longest context] indices in the pool. Padding repeats a written one.
    mask: Tensor  # The shape is [sequences, 1, queries, keys].


class DeviceBatch:
    def __init__(
        self, batch: Batch, page_size: int, device: torch.device, recent: RecentTokens | None = None
    ) -> None:
        self._device = device
        self._page_size = page_size
        self.sequences = batch.sequences
        self.recent = recent
        self.tokens = self._upload(batch.tokens)
        self.image_rows = batch.image_rows
        self._positions = batch.positions
        self._angles: dict[Rotation, Tensor] = {}
        self.kv_indices = self._upload(batch.kv_indices)
        has_windows = len(batch.sequences[0].window.blocks) > 0
        self.window_indices = self._upload(batch.window_indices() if has_windows else [])
        self.output_rows = self._upload(batch.output_rows)
        self.inputs = None if batch.inputs is None else torch.from_numpy(batch.inputs).to(device)
        self.draft_rows = self._upload(batch.draft_rows)
        self.sequence_groups = list(self._group_sequences(batch, page_size))
        self.span_groups = list(self._group_spans(batch))

    def angles(self, rotation: Rotation) -> Tensor:
        if rotation not in self._angles:
            self._angles[rotation] = torch.from_numpy(rotation.angles(self._positions)).to(self._device)
        return self._angles[rotation]

    def closed_groups(self, size: int, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the rows that end a group of `size` tokens, the groups' indices, and their angles."""
        assert self.recent is not None
        rows: list[int] = []
        members = []
        for each in self.sequences:
            start, stop = each.start // size * size, each.stop // size * size
            shift = each.first_row - each.start
            rows += range(start + size - 1 + shift, stop + shift, size)
            members.append(token_indices(each.pages, self._page_size, start, stop).reshape(-1, size))
        angles = torch.from_numpy(rotation.angles(self.recent.positions(back=size - 1)[rows]))
        return self._upload(rows), self._upload(np.concatenate(members)), angles.to(self._device)

    def _group_sequences(self, batch: Batch, page_size: int) -> Iterator[SequenceGroup]:
        places = self._upload(np.concatenate([np.arange(each.start, each.stop) for each in batch.sequences]))
        for members in _alike([(each.rows, each.stop) for each in batch.sequences]):
            group = [batch.sequences[member] for member in members]
            rows = self._pad([each.first_row for each in group], [each.rows for each in group])
            longest = max(each.stop for each in group)
            contexts = [token_indices(each.pages, page_size, 0, each.stop) for each in group]
            keys = np.stack([np.pad(context, (0, longest - len(context)), "edge") for context in contexts])
            mask = torch.arange(longest, device=self._device) <= places[rows.indices][:, None, :, None]
            yield SequenceGroup(rows, self._upload(keys), mask)

    def _group_spans(self, batch: Batch) -> Iterator[SpanGroup]:
        """Every sequence's span n comes before any span n + 1, which may start from the slot it wrote."""
        for number in range(max(len(each.spans) for each in batch.sequences)):
            spans = [each.spans[number] for each in batch.sequences if number < len(each.spans)]
            for members in _alike([(span.end_row - span.first_row,) for span in spans]):
                group = [spans[member] for member in members]
                lengths = [span.end_row - span.first_row for span in group]
                rows = self._pad([span.first_row for span in group], lengths)
                write_slots = [span.slot for span in group]
                # A first span's slot got its state before the step began.
                read_slots = [span.source for span in group] if number else write_slots
                yield SpanGroup(rows, self._upload(read_slots), self._upload(write_slots))

    def _upload(self, values: ArrayLike) -> Tensor:
        tensor = torch.from_numpy(np.asarray(values, np.int64))
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def _pad(self, first_rows: list[int], lengths: list[int]) -> PaddedRows:
        steps = np.arange(max(lengths))
        last_steps = np.array(lengths)[:, None] - 1
        indices = np.array(first_rows)[:, None] + np.minimum(steps, last_steps)
        real = steps <= last_steps
        return PaddedRows(
            indices=self._upload(indices),
            real=self._upload(real).bool(),
            lengths=self._upload(lengths),
            sources=self._upload(np.flatnonzero(real)),
            targets=self._upload(indices[real]),
        )


def _alike(sizes: list[tuple[int, ...]]) -> Iterator[list[int]]:
    """Yields groups whose sizes are within a factor of two, so that padding at most doubles each."""

    def magnitude(index: int) -> tuple[int, ...]:
        return tuple(size.bit_length() for size in sizes[index])

    for _, members in groupby(sorted(range(len(sizes)), key=magnitude), key=magnitude):
        yield list(members)
