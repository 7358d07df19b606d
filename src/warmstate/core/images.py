"""Records where a prompt's images stand, and what that means for its tokens and rotary positions.

To the cache, an image and the marker that opens it are a run of negative ids that spell its digest. The model
never sees those. Each id holds 31 bits, so the marker carries some too: no row of an image is then shared
between two prompts on the word of a single id.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Image:
    digest: bytes  # The digest covers all that the embeddings depend on.
    rows: int  # Rows and columns count tokens.
    columns: int
    file: bytes = field(repr=False)  # The file is far smaller than its pixels, which only a miss needs.

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    def placeholders(self) -> Ids:
        """Returns the ids that stand for the opening marker and for each of the image's tokens."""
        spelled = hashlib.shake_128(self.digest).digest(4 * (1 + self.tokens))
        return np.asarray(np.frombuffer(spelled, "<i4") | np.int32(-(1 << 31)), np.int32)


class PlacedImage(NamedTuple):
    image: Image
    start: int  # This is the image's first token, after the opening marker.
    position: int  # This is the rotary position of that token.

    @property
    def stop(self) -> int:
        return self.start + self.image.tokens

    @property
    def next_position(self) -> int:
        """Text goes on after an image's longer side, not after all its tokens."""
        return self.position + max(self.image.rows, self.image.columns)


class ImageRows(NamedTuple):
    """A chunk or a batch holds the tokens [start, stop) of an image, from its row `row` on."""

    row: int
    digest: bytes
    start: int
    stop: int


@dataclass(frozen=True)
class PromptImages:
    placed: tuple[PlacedImage, ...] = ()
    opening_token: int = 0
    image_token: int = 0

    def next_from(self, start: int) -> Image | None:
        """Returns the first image that has tokens at or after `start`."""
        index = self._count_before(start)
        return self.placed[index].image if index < len(self.placed) else None

    def stop_at_unready(self, start: int, stop: int, ready: Container[bytes]) -> int:
        """Returns how far the tokens [start, stop) can run with the embeddings that are ready."""
        unready = (each.start for each in self._within(start, stop) if each.image.digest not in ready)
        return max(start, next(unready, stop))

    def model_tokens(self, tokens: Ids, start: int, stop: int) -> Ids:
        """Returns tokens[start:stop], with ids of the vocabulary in place of the placeholders."""
        part = tokens[start:stop]
        if images := list(self._within(start, stop + 1)):
            part = np.where(part < 0, np.int32(self.image_token), part)
            part[[each.start - 1 - start for each in images if each.start > start]] = self.opening_token
        return part

    def rows(self, start: int, stop: int) -> tuple[ImageRows, ...]:
        return tuple(
            ImageRows(
                row=max(0, each.start - start),
                digest=each.image.digest,
                start=max(0, start - each.start),
                stop=min(stop, each.stop) - each.start,
            )
            for each in self._within(start, stop)
        )

    def positions(self, start: int, stop: int) -> Ids:
        """Returns rotary positions, shaped [tokens] for text alone, or [tokens, (time, height, width)]."""
        positions = np.arange(start, stop, dtype=np.int32)
        if before := self._count_before(start):
            positions += self.placed[before - 1].next_position - self.placed[before - 1].stop
        for each in self._within(start, stop):
            if positions.ndim == 1:
                positions = np.repeat(positions[:, None], 3, axis=1)
            inside = np.arange(max(start, each.start), min(stop, each.stop))
            height, width = np.divmod(inside - each.start, each.image.columns)
            positions[inside - start] = each.position + np.stack([np.zeros_like(width), height, width], 1)
            positions[each.stop - start :] = each.next_position + np.arange(stop - each.stop)[:, None]
        return positions

    def _count_before(self, start: int) -> int:
        return bisect_right(self.placed, start, key=lambda each: each.stop)

    def _within(self, start: int, stop: int) -> Iterator[PlacedImage]:
        for index in range(self._count_before(start), len(self.placed)):
            if self.placed[index].start >= stop:
                return
            yield self.placed[index]


NO_IMAGES = PromptImages()
