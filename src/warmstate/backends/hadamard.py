"""Some models fold a Hadamard rotation into their weights, so that they lose less when quantised.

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
        blocks = rows.reshape(-1, self.block) * np.float32(self.block**-0.5)
        for _ in range(self.block.bit_length() - 1):  # Each round of this fast transform has the same shape.
            even, odd = blocks[:, ::2], blocks[:, 1::2]
            blocks = np.hstack([even + odd, even - odd])
        plain = np.empty(rows.shape, np.float32)
        plain[:, self.sources] = blocks.reshape(rows.shape) * self.signs
        return plain
