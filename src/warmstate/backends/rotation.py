"""Computes the angles of rotary embeddings, for every backend."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.matrix import Floats


@dataclass(frozen=True)
class Rotation:
    frequencies: tuple[float, ...] = ()  # Each rotated pair (i, i + len) has one.
    scale: float = 1.0  # This multiplies the rotated values.
    axes: tuple[int, ...] = ()  # These say which of an image token's three positions turns each pair.

    def angles(self, positions: NDArray[np.int32]) -> Floats:
        """Returns [rows, (cosines, sines), pairs]."""
        of_pairs = positions[:, None] if positions.ndim == 1 else positions[:, list(self.axes)]
        # The angles are rounded to float32, as in transformers. Their cosines and sines are taken in float64.
        angles = (of_pairs.astype(np.float32) * self._frequencies).astype(np.float64)
        result = np.empty((len(positions), 2, len(self.frequencies)), np.float32)
        result[:, 0] = np.cos(angles)
        result[:, 1] = np.sin(angles)
        result *= np.float32(self.scale)
        return result

    @cached_property
    def _frequencies(self) -> Floats:
        return np.array(self.frequencies, np.float32)


NO_ROTATION = Rotation()
