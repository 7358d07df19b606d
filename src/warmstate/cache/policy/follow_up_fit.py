"""Fits how soon conversations come back: a hazard for each age, times a factor for each sign's value."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.policy.hazard_table import EDGES, HORIZON, MAX_HAZARD, WIDTHS, Floats, Outlook

PRIOR_VISITS = 4.0  # that the prior hazard weighs
PRIOR_RETURNS = 1.0  # that a factor's prior weighs
SMOOTHING_OCTAVES = 0.4  # a return also speaks for the ages around its own
ROUNDS = 3
STEPS_PER_OCTAVE = 8  # factors are rounded to these, and then share an outlook

_OCTAVES = np.log2(np.maximum(EDGES[:-1], 0.5))
_SMOOTHING = np.exp(-0.5 * ((_OCTAVES[:, None] - _OCTAVES) / SMOOTHING_OCTAVES) ** 2)
_SMOOTHING /= _SMOOTHING.sum(axis=1, keepdims=True)

Wholes = NDArray[np.intp]


class ReturnFit:
    def __init__(
        self, prior: Floats, prior_factors: Sequence[Floats], signs: Wholes, ages: Wholes, returned: Floats
    ) -> None:
        """For each visit: its signs' values, and the age at which it returned (1), or has not yet (0)."""
        ages = np.minimum(ages, HORIZON - 1)
        buckets = np.searchsorted(EDGES, ages, side="right") - 1
        into_bucket = (ages - EDGES[buckets] + 1) / WIDTHS[buckets]
        returns = _SMOOTHING @ np.bincount(buckets, returned, len(prior))
        self._factors = list(prior_factors)
        weights = np.prod([each[values] for each, values in zip(self._factors, signs, strict=True)], axis=0)
        for _ in range(ROUNDS):
            older = weights.sum() - np.bincount(buckets, weights, len(prior)).cumsum()
            waited = older + np.bincount(buckets, weights * into_bucket, len(prior))
            waited[0] = 0  # none can return before the next request
            expected = _SMOOTHING @ (waited * prior)
            hazard = prior * (returns + PRIOR_VISITS * prior) / (expected + PRIOR_VISITS * prior)
            hazard[0] = 0
            exposure = hazard.cumsum()[buckets] - hazard[buckets] * (1 - into_bucket)
            for number, (believed, values) in enumerate(zip(prior_factors, signs, strict=True)):
                weights /= self._factors[number][values]
                seen = np.bincount(values, returned, len(believed)) + PRIOR_RETURNS
                due = np.bincount(values, weights * exposure, len(believed)) + PRIOR_RETURNS / believed
                self._factors[number] = seen / due
                weights *= self._factors[number][values]
        self._hazard = hazard
        self._outlooks: dict[int, Outlook] = {}

    def outlook(self, signs: Sequence[int]) -> Outlook:
        factor = math.prod(each[value] for each, value in zip(self._factors, signs, strict=True))
        step = round(STEPS_PER_OCTAVE * math.log2(factor))
        if step not in self._outlooks:
            each_request = np.minimum(2 ** (step / STEPS_PER_OCTAVE) * self._hazard / WIDTHS, MAX_HAZARD)
            self._outlooks[step] = Outlook(1 - (1 - each_request) ** WIDTHS)
        return self._outlooks[step]
