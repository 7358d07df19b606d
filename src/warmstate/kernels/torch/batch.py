"""A step's chunks as index tensors, so that rows of similar length run together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmstate.kernels.ops import token_indices
from warmstate.plan import Chunk, Span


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


class Batch:
    def __init__(self, chunks: Sequence[Chunk], page_size: int, device: torch.device) -> None:
        self._device = device
        firsts = np.cumsum([0, *(len(chunk.tokens) for chunk in chunks)]).tolist()
        bounds = [(chunk.spans[0].start, chunk.spans[-1].stop) for chunk in chunks]
        contexts = [
            token_indices(chunk.pages, page_size, 0, stop)
            for chunk, (_, stop) in zip(chunks, bounds, strict=True)
        ]
        self.tokens = self.upload(np.concatenate([chunk.tokens for chunk in chunks]))
        self.positions = self.upload(np.concatenate([np.arange(*each) for each in bounds]))
        self.indices = self.upload(
            np.concatenate([keys[start:] for keys, (start, _) in zip(contexts, bounds, strict=True)])
        )
        self.sampled = self.upload(
            [end - 1 for chunk, end in zip(chunks, firsts[1:], strict=True) if chunk.draw]
        )

        self.attention = []
        for members in _alike(
            [(len(chunk.tokens), len(keys)) for chunk, keys in zip(chunks, contexts, strict=True)]
        ):
            runs = self._pad([(firsts[i], len(chunks[i].tokens)) for i in members])
            longest = max(len(contexts[i]) for i in members)
            keys = self.upload(
                np.stack([np.pad(contexts[i], (0, longest - len(contexts[i])), "edge") for i in members])
            )
            mask = torch.arange(longest, device=device) <= self.positions[runs.tokens][:, None, :, None]
            self.attention.append(AttentionRows(runs, keys, mask))

        # Wave n holds each chunk's row n, which may start from the slot that wave n - 1 wrote.
        self.waves = []
        for wave in range(max(len(chunk.spans) for chunk in chunks)):
            rows: list[tuple[Span, int]] = [
                (chunk.spans[wave], first + chunk.spans[wave].start - chunk.spans[0].start)
                for chunk, first in zip(chunks, firsts, strict=False)
                if wave < len(chunk.spans)
            ]
            for members in _alike([(span.stop - span.start,) for span, _ in rows]):
                ops = [rows[i][0].op for i in members]
                runs = self._pad([(rows[i][1], rows[i][0].stop - rows[i][0].start) for i in members])
                write = [op.linear_state_id for op in ops]
                read = [op.restore_src_slot_id for op in ops] if wave else write
                self.waves.append(StateRows(runs, self.upload(read), self.upload(write)))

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
