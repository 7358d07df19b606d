"""The arithmetic of life tables. Ages count requests, and a *hazard* is the chance of a reuse in a bucket."""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

HORIZON = 8192
AGES = sorted({0, *(round(2 ** (quarter / 4)) for quarter in range(4 * 13 + 1))})  # bucket edges to HORIZON
EDGES = np.array(AGES)
WIDTHS = np.diff(EDGES)
MAX_HAZARD = 0.95

Floats = NDArray[np.float64]


def bucket_of(age: int) -> int:
    return bisect_right(AGES, age) - 1


def prior_hazard(chance: float, median_age: int) -> Floats:
    """Of entries that are ever reused with that chance, half of them by that age."""
    unused = 1 - chance * EDGES / (EDGES + median_age)
    hazard: Floats = 1 - unused[1:] / unused[:-1]
    return hazard


class Outlook:
    """What is to be expected of an entry, at each age."""

    def __init__(self, hazard: Floats) -> None:
        hazard = np.minimum(hazard, MAX_HAZARD)
        # rate[a] = max over b >= a of (reuses in buckets a..b) / (time held in buckets a..b)
        alive = np.concatenate([[1.0], np.cumprod(1 - hazard)[:-1]])
        gains = np.triu(np.broadcast_to(alive * hazard, (len(hazard), len(hazard)))).cumsum(axis=1)
        held = alive * (1 - hazard / 2) * WIDTHS
        costs = np.triu(np.broadcast_to(held, gains.shape)).cumsum(axis=1)
        self._rates: list[float] = (gains / np.maximum(costs, 1e-300)).max(axis=1).tolist()
        self._chances: list[float] = (1 - np.cumprod(1 - hazard[::-1])[::-1]).tolist()

    def rate(self, age: int) -> float:
        """Reuses for each request that the entry is held, if it is held for the best span."""
        if age >= HORIZON:
            return self._rates[-1] * HORIZON / age
        return self._rates[bucket_of(age)]

    def chance(self, age: int) -> float:
        """That it is reused at all."""
        return self._chances[bucket_of(min(age, HORIZON - 1))]
