"""This model learns from request features which conversations get a follow-up, and how soon.

A turn is one request of a conversation. It is open until its follow-up, a later prompt that continues it.
The priors below only matter at a start: what the traffic does soon outweighs them.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.layout import Ending, Signs
from warmstate.cache.policy.hazard_table import (
    EDGES,
    HORIZON,
    MAX_HAZARD,
    WIDTHS,
    Floats,
    SurvivalCurve,
    prior_hazard,
)
from warmstate.cache.policy.placement import Kind

WINDOW = 4096  # The model learns from this many of the latest turns.
TURNS_PER_STALE_REQUEST = 512  # A fit is kept for one more request for each so many turns in it.
NOT_YET = np.iinfo(np.intp).max
RUNNING = -1  # A turn has this in place of a finish type until it ends.

# Each finish type has a prior chance of a follow-up, and a median delay in requests.
PRIOR_FOLLOW_UP = {
    Ending.CALL: (0.97, 8),  # A program runs the tool, and nearly always sends the result at once.
    Ending.ANSWER: (0.25, 64),  # Most questions are one-offs, and a person takes a while to write the next.
    Ending.LOOP_ANSWER: (0.15, 64),  # This often ends a sub-agent, whose work is then done.
    Ending.LIMIT: (0.2, 64),  # A small limit often marks a side request, such as for a title.
    Ending.ABORT: (0.25, 64),  # An abort says no more about the conversation than an answer does.
}
# A follow-up resumes at one of these kinds of position. Each starts out credited with so many follow-ups.
END_KINDS = {
    Kind.PREWARM: 1.0,  # This is exactly what the next prompt is expected to begin with.
    Kind.TURN: 0.8,  # This serves however the template renders the reply.
    Kind.REPLY: 0.6,  # This serves only if the reply comes back token for token.
    Kind.PROMPT: 0.4,  # This serves a request to regenerate.
    Kind.TOOL_CALL: 0.2,  # This serves only a client that serialises the call anew.
    Kind.INTERRUPTION: 0.2,  # Users seldom write in the middle of a tool loop.
}
SERVED_DECAY = 0.99  # Each follow-up fades the earlier ones' credit by this factor.

PRIOR_TURNS = 4.0  # The prior hazard table weighs as much as this many turns.
PRIOR_FOLLOW_UPS = 1.0  # The prior of a feature's factor weighs as much as this many follow-ups.
SMOOTHING_OCTAVES = 0.4  # A follow-up also counts for the ages around its own.
FIT_ROUNDS = 3
STEPS_PER_OCTAVE = 8  # Factors are rounded to these steps, so that turns can share a survival curve.

_OCTAVES = np.log2(np.maximum(EDGES[:-1], 0.5))
_SMOOTHING = np.exp(-0.5 * ((_OCTAVES[:, None] - _OCTAVES) / SMOOTHING_OCTAVES) ** 2)
_SMOOTHING /= _SMOOTHING.sum(axis=1, keepdims=True)

Integers = NDArray[np.intp]


class Features(NamedTuple):
    """Each feature of a turn is a small number, which selects a factor on the rate of follow-ups."""

    continued: int  # The conversation has had a follow-up other than a tool's result.
    opening: int  # This numbers the system message with its tools, or else the first tokens.
    opening_use: int  # A prompt with neither has 1 if its first tokens are new, and 2 if they are not.
    key: int
    key_use: int  # This is 0 without a key, 1 for a new key, and 2 for a known one.
    system: int
    tools: int
    quotes: int
    size: int


def _prior_factors(finish_type: Ending) -> list[Floats]:
    """Returns, for each feature, the prior factor of each of its values."""
    is_call = finish_type == Ending.CALL  # A call gets its result whatever the conversation has been like.
    factors: dict[str, list[float]] = {
        "continued": [1, 1 if is_call else 3],  # A conversation that went on once tends to go on again.
        "opening_use": [1, 1, 1 if is_call else 0.4],  # Repeated first tokens suggest a program's template.
        "quotes": [1, 1 if is_call else 0.15],  # Titles and summaries quote a chat, and are not continued.
        "key_use": [1, 1.5, 1],  # A client that names a new conversation probably means to continue it.
        "tools": [1, 1.5],  # Agents run for many turns.
        # Nothing is assumed about the other features.
        "opening": [1] * (WINDOW + 1),
        "key": [1] * (WINDOW + 1),
        "system": [1, 1],
        "size": [1] * 4,
    }
    return [np.array(factors[name], float) for name in Features._fields]


PRIORS = {each: (prior_hazard(*prior), _prior_factors(each)) for each, prior in PRIOR_FOLLOW_UP.items()}


@dataclass(slots=True, eq=False)
class Turn:
    number: int
    features: Features
    next_turn: int  # The next turn will share the prompt up to this position.
    last: int  # A repeat of the prompt would restart at this position.
    finish_type: Ending  # While the turn runs, this is the likeliest one.
    ended_at: int | None = None
    follow_up: "Turn | None" = None  # `latest` moves this on to a later turn, to shorten the chain.
    kinds: set[Kind] = field(default_factory=lambda: {Kind.TURN, Kind.PROMPT})  # These END_KINDS exist.

    @property
    def may_resume(self) -> bool:
        """Tells whether the turn is still running, or was cut off as a preemption does."""
        return self.ended_at is None or self.finish_type == Ending.ABORT

    def latest(self) -> "Turn":
        """Returns the latest turn of this conversation."""
        turn = self
        while turn.follow_up:
            turn = turn.follow_up
        if self.follow_up:
            self.follow_up = turn
        return turn


class _Numbering(OrderedDict[bytes, int]):
    """Numbers names from 1 to WINDOW. A new name then takes the number of the least recently used."""

    def use(self, name: bytes) -> int:
        if name not in self:
            self[name] = self.popitem(last=False)[1] if len(self) == WINDOW else len(self) + 1
        self.move_to_end(name)
        return self[name]


class _Fit:
    """This proportional-hazards model is one hazard table, times a factor for each feature's value."""

    def __init__(self, finish_type: Ending, features: Integers, ages: Integers, followed: Floats) -> None:
        """Each turn has a column of features, and the age at which it was followed up (1) or still waits."""
        prior, prior_factors = PRIORS[finish_type]
        ages = np.minimum(ages, HORIZON - 1)
        buckets = np.searchsorted(EDGES, ages, side="right") - 1
        into_bucket = (ages - EDGES[buckets] + 1) / WIDTHS[buckets]
        follow_ups = _SMOOTHING @ np.bincount(buckets, followed, len(prior))
        self._factors = factors = list(prior_factors)
        weights = np.prod([each[values] for each, values in zip(factors, features, strict=True)], axis=0)
        for _ in range(FIT_ROUNDS):  # A round fits the table to the factors, then each factor to the rest.
            older = weights.sum() - np.bincount(buckets, weights, len(prior)).cumsum()
            waited = older + np.bincount(buckets, weights * into_bucket, len(prior))
            waited[0] = 0  # No follow-up can come before the next request.
            expected = _SMOOTHING @ (waited * prior)
            hazard = prior * (follow_ups + PRIOR_TURNS * prior) / (expected + PRIOR_TURNS * prior)
            hazard[0] = 0
            exposure = hazard.cumsum()[buckets] - hazard[buckets] * (1 - into_bucket)
            for number, (assumed, values) in enumerate(zip(prior_factors, features, strict=True)):
                weights /= factors[number][values]
                seen = np.bincount(values, followed, len(assumed)) + PRIOR_FOLLOW_UPS
                due = np.bincount(values, weights * exposure, len(assumed)) + PRIOR_FOLLOW_UPS / assumed
                factors[number] = seen / due
                weights *= factors[number][values]
        self._hazard = hazard
        self._curves: dict[int, SurvivalCurve] = {}

    def curve(self, features: Features) -> SurvivalCurve:
        factor = math.prod(each[value] for each, value in zip(self._factors, features, strict=True))
        step = round(STEPS_PER_OCTAVE * math.log2(factor))
        if step not in self._curves:
            each_request = np.minimum(2 ** (step / STEPS_PER_OCTAVE) * self._hazard / WIDTHS, MAX_HAZARD)
            self._curves[step] = SurvivalCurve(1 - (1 - each_request) ** WIDTHS)
        return self._curves[step]


class FollowUpModel:
    """Keeps the latest turns in ring buffers, and fits each finish type's turns apart."""

    def __init__(self) -> None:
        self._count = 0
        self._features = np.zeros((len(Features._fields), WINDOW), np.intp)
        self._finish_types = np.full(WINDOW, RUNNING)
        self._ended_at = np.zeros(WINDOW, np.intp)
        self._followed_at = np.full(WINDOW, NOT_YET)
        self._openings, self._keys = _Numbering(), _Numbering()
        self._served = {finish_type: dict.fromkeys(END_KINDS, 0.0) for finish_type in Ending}
        self._fits: dict[Ending, tuple[int, _Fit]] = {}  # Each fit comes with the time when it was made.

    def features(self, given: Signs, opening: bytes, key: bytes, size: int, earlier: Turn | None) -> Features:
        key_use = 0 if not given.key else 2 if key in self._keys else 1
        is_bare = not (given.system or given.tools)
        opening_use = 0 if earlier or not is_bare else 2 if opening in self._openings else 1
        continued = earlier is not None and (earlier.features.continued or earlier.finish_type != Ending.CALL)
        return Features(
            continued=int(continued),
            # In a later turn, the first tokens of a bare prompt would only repeat what `continued` says.
            opening=self._openings.use(opening) if opening_use or not is_bare else 0,
            opening_use=opening_use,
            key=self._keys.use(key) if given.key else 0,
            key_use=key_use,
            system=int(given.system),
            tools=int(given.tools),
            quotes=int(given.quotes),
            size=size,
        )

    def begin(self, features: Features, next_turn: int, last: int) -> Turn:
        turn = Turn(self._count, features, next_turn, last, Ending.CALL if features.tools else Ending.ANSWER)
        row = self._count % WINDOW
        self._count += 1
        self._features[:, row], self._finish_types[row], self._followed_at[row] = features, RUNNING, NOT_YET
        return turn

    def end(self, turn: Turn, finish_type: Ending, now: int) -> None:
        if turn.follow_up:  # Another prompt continued it while it was preempted.
            return
        turn.finish_type, turn.ended_at = finish_type, now
        if self._count - turn.number <= WINDOW:
            self._finish_types[turn.number % WINDOW], self._ended_at[turn.number % WINDOW] = finish_type, now

    def record_follow_up(self, turn: Turn, follow_up: Turn, resumed_at: Kind, now: int) -> None:
        turn.follow_up = follow_up
        if self._count - turn.number <= WINDOW:
            self._followed_at[turn.number % WINDOW] = now
        served = self._served[turn.finish_type]
        for kind in served:
            served[kind] = SERVED_DECAY * served[kind] + (kind == resumed_at)

    def share(self, turn: Turn, kind: Kind) -> float:
        """Returns how often follow-ups resume at this kind, relative to the best kind the turn can offer."""
        served = self._served[turn.finish_type]
        rivals = END_KINDS if turn.ended_at is None else (kind, *turn.kinds)
        return (served[kind] + END_KINDS[kind]) / max(served[each] + END_KINDS[each] for each in rivals)

    def curve_and_age(self, turn: Turn, now: int) -> tuple[SurvivalCurve, int]:
        """Returns the survival curve of an open turn, and the age that it will have at the next request."""
        fitted_at, fit = self._fits.get(turn.finish_type, (0, None))
        if fit is None or now - fitted_at > min(self._count, WINDOW) // TURNS_PER_STALE_REQUEST:
            rows = np.flatnonzero(self._finish_types == turn.finish_type)
            ages = np.minimum(self._followed_at[rows], now) - self._ended_at[rows]
            followed = (self._followed_at[rows] != NOT_YET).astype(float)
            fit = _Fit(turn.finish_type, self._features[:, rows], ages, followed)
            self._fits[turn.finish_type] = (now, fit)
        return fit.curve(turn.features), 1 if turn.ended_at is None else now - turn.ended_at + 1
