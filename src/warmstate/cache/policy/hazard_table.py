"""A hazard table gives, for each age bucket, the chance that an entry still unused is reused in that bucket.

Ages count requests rather than seconds, so that a replay makes the same decisions as the server did.
"""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

HORIZON = 8192  # Nothing is learned about greater ages.
AGES = sorted({0, *(round(2 ** (quarter / 4)) for quarter in range(4 * 13 + 1))})  # These bound the buckets.
EDGES = np.array(AGES)
WIDTHS = np.diff(EDGES)
MAX_HAZARD = 0.95

Floats = NDArray[np.float64]


def bucket_of(age: int) -> int:
    return bisect_right(AGES, age) - 1


def prior_hazard(chance: float, median_age: int) -> Floats:
    """Returns the table for entries that are ever reused with that chance, half of them by that age."""
    unused = 1 - chance * EDGES / (EDGES + median_age)
    return np.asarray(1 - unused[1:] / unused[:-1])


class SurvivalCurve:
    """A survival curve turns a hazard table into what can be expected of an entry at each age."""

    def __init__(self, hazard: Floats) -> None:
        hazard = np.minimum(hazard, MAX_HAZARD)
        # The rate at a is the maximum over b >= a of (reuses in buckets a..b) / (time held in buckets a..b).
        alive = np.concatenate([[1.0], np.cumprod(1 - hazard)[:-1]])
        gains = np.triu(np.broadcast_to(alive * hazard, (len(hazard), len(hazard)))).cumsum(axis=1)
        held = alive * (1 - hazard / 2) * WIDTHS
        costs = np.triu(np.broadcast_to(held, gains.shape)).cumsum(axis=1)
        self._rates: list[float] = (gains / np.maximum(costs, 1e-300)).max(axis=1).tolist()
        self._chances: list[float] = (1 - np.cumprod(1 - hazard[::-1])[::-1]).tolist()

    def rate(self, age: int) -> float:
        """Returns the expected reuses per request of holding the entry, if it is held for the best time."""
        if age >= HORIZON:
            return self._rates[-1] * HORIZON / age
        return self._rates[bucket_of(age)]

    def chance(self, age: int) -> float:
        """Returns the chance that the entry is ever reused."""
        return self._chances[bucket_of(min(age, HORIZON - 1))]
