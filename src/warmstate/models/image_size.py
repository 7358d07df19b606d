"""Decides the size to which an image is scaled for the vision tower."""

import math
from dataclasses import dataclass

MIN_TOKENS = 4  # Any image then has enough placeholder tokens to spell its whole digest.
LEAST_MAX_TOKENS = 16  # An image that is scaled down to so many tokens still has MIN_TOKENS.


@dataclass(frozen=True)
class Sizing:
    token_side: int  # A token is a square with so many pixels on a side.
    min_pixels: int
    max_pixels: int

    def at_most(self, tokens: int) -> "Sizing":
        area = self.token_side**2
        most = max(LEAST_MAX_TOKENS * area, min(self.max_pixels, tokens * area))
        least = min(most, max((MIN_TOKENS - 1) * area + 1, self.min_pixels))
        return Sizing(self.token_side, least, most)

    @property
    def max_tokens(self) -> int:
        return self.max_pixels // self.token_side**2

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Returns the rows and columns of tokens, rounded as Qwen's image processor rounds them."""
        side = self.token_side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            excess = math.sqrt(height * width / self.max_pixels)
            return max(1, math.floor(height / excess / side)), max(1, math.floor(width / excess / side))
        if rows * columns * side**2 < self.min_pixels:
            lack = math.sqrt(self.min_pixels / (height * width))
            return math.ceil(height * lack / side), math.ceil(width * lack / side)
        return rows, columns


@dataclass(frozen=True)
class VisionConfig:
    """The frontend needs to know this much of a loaded tower."""

    sizing: Sizing
    fingerprint: str  # This is equal only where the same pixels get the same embeddings.
