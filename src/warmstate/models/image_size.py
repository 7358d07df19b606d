"""To what size an image is scaled for the vision tower."""

import math
from dataclasses import dataclass

MIN_TOKENS = 4  # so that the placeholders of any image spell its whole digest
LEAST_MAX_TOKENS = 16  # an image that is scaled down to so many still has MIN_TOKENS


@dataclass(frozen=True)
class Sizing:
    token_side: int  # a token is a square of so many pixels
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
        """Rows and columns of tokens. The rounding is that of Qwen's image processor."""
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
    """What the text side must know of a loaded tower."""

    sizing: Sizing
    fingerprint: str  # equal only where the same pixels get the same embeddings
