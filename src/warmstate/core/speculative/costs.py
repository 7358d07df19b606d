"""Learns what draft tokens add to a step's time, on this model and machine.

A step's time also moves with its context and with whatever else the machine does. Both change little from one
step to the next, so only the ratio between consecutive steps of different widths is learnt from.
"""

import math

import numpy as np
from numpy.typing import NDArray

from warmstate.core.plan import MAX_STEP_DRAFTS

# The logarithm of the cost is linear between these numbers of drafts.
KNOTS = np.array([0, 1, 2, 3, 4, 5, 7, 8, 11, 15, 23, 31, 47, MAX_STEP_DRAFTS])
# A row is assumed to cost this share of a lone token's step. It is low, since a width that seems dear is
# never tried.
ROW_PRIOR = 0.06
PRIOR_WEIGHT = 1.0  # The prior counts as much as so many measured ratios.
FADING = 0.998  # Measurements fade with each step, so that a width that once was dear is tried again.
LARGEST_SURPRISE = 0.3  # This caps the error of a logarithm, since a stall says little about widths.


class StepCosts:
    """Models the cost of steps that have about so many sequences."""

    def __init__(self, sequences: int) -> None:
        widths = np.arange(MAX_STEP_DRAFTS + 1)[:, None]
        self._features = np.clip((widths - KNOTS[:-1]) / np.diff(KNOTS), 0, 1)
        self._prior = np.diff(np.log(1 + ROW_PRIOR * (sequences - 1 + KNOTS)))
        self._products = np.zeros((len(self._prior), len(self._prior)))
        self._moments = np.zeros(len(self._prior))
        self._steps = 0
        # A step with n drafts takes relative[n] times as long as with none.
        self.relative: NDArray[np.float64]
        self._fit()

    def record(self, drafts: int, earlier_drafts: int, ratio: float) -> None:
        """`ratio` is a step's time over that of the one before it."""
        self._products *= FADING
        self._moments *= FADING
        self._steps += 1
        if drafts != earlier_drafts:
            expected = math.log(self.relative[drafts] / self.relative[earlier_drafts])
            surprise = min(max(math.log(ratio) - expected, -LARGEST_SURPRISE), LARGEST_SURPRISE)
            features = self._features[drafts] - self._features[earlier_drafts]
            self._products += np.outer(features, features)
            self._moments += features * (expected + surprise)
        if drafts != earlier_drafts or self._steps % 64 == 0:
            self._fit()

    def _fit(self) -> None:
        """Fits the costs by ridge regression towards the prior."""
        weights = self._products + PRIOR_WEIGHT * np.eye(len(self._prior))
        rises = np.linalg.solve(weights, self._moments + PRIOR_WEIGHT * self._prior)
        self.relative = np.maximum.accumulate(np.exp(self._features @ rises))
