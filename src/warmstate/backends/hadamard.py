"""Describes the rotation that some models fold into their weights, so that they lose less when quantised.

A plain matrix W is stored as W D H. D flips the signs of some inputs, and H multiplies each block of inputs
by a normalised Hadamard matrix in Sylvester's order. Each is its own inverse, so W x equals (W D H) (H D x).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Hadamard:
    block: int  # This is a power of two.
    signs: NDArray[np.float32]
    # Each stored column reads this input, before the signs are applied. Inputs move in runs of 16.
    sources: NDArray[np.int64]

    def unfold(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the plain rows for stored ones. A row's bits do not depend on the rows beside it."""
        values = rows * np.float32(self.block**-0.5)
        for level in range(self.block.bit_length() - 1):
            pairs = values.reshape(-1, 2, 1 << level)
            pairs[:, 0], pairs[:, 1] = pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]
        plain = np.empty_like(values)
        plain[:, self.sources] = values * self.signs
        return plain
