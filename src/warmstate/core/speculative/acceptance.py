"""Tracks how often each kind of draft token has lately been right."""

from collections.abc import Hashable
from dataclasses import dataclass

PRIOR_WEIGHT = 2  # A prior counts as much as so many observations.
MEMORY = 100


@dataclass(slots=True)
class Rate:
    chance: float
    weight: int = PRIOR_WEIGHT

    def record(self, was_right: bool) -> None:
        self.weight = min(MEMORY, self.weight + 1)
        self.chance += (was_right - self.chance) / self.weight


class Acceptance:
    def __init__(self) -> None:
        self._rates: dict[Hashable, Rate] = {}

    def rate(self, kind: Hashable, prior: float) -> Rate:
        if kind not in self._rates:
            self._rates[kind] = Rate(prior)
        return self._rates[kind]
