"""Learns which conversations come back, and how soon, from the signs of their latest requests.

A *visit* is one request of a conversation. It is open until a later prompt goes on from it: its *return*.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from warmstate.cache.policy.follow_up_fit import ReturnFit
from warmstate.cache.policy.hazard_table import Outlook, prior_hazard
from warmstate.cache.policy.placement import Kind
from warmstate.cache.policy.signs import Ending, Signs

WINDOW = 4096  # the latest visits, which are all that is learned from
VISITS_PER_STALE_REQUEST = 512  # a fit on many is kept for a few requests
NOT_YET = np.iinfo(np.intp).max

# Beliefs before any evidence: the chance of a return, and its median age.
PRIOR_RETURN = {
    Ending.CALL: (0.97, 8),
    Ending.ANSWER: (0.25, 64),
    Ending.LOOP_ANSWER: (0.15, 64),
    Ending.LIMIT: (0.2, 64),
    Ending.ABORT: (0.25, 64),
}
# The marks at which a return may go on, and how many returns each is believed to have served.
END_KINDS = {
    Kind.PREWARM: 1.0,
    Kind.TURN: 0.8,
    Kind.REPLY: 0.6,
    Kind.PROMPT: 0.4,
    Kind.TOOL_CALL: 0.2,
    Kind.INTERRUPTION: 0.2,
}
SERVED_DECAY = 0.99


class Values(NamedTuple):
    """A visit's signs, each as a number."""

    came_back: int  # the conversation has, other than with a tool's result
    opening: int  # each system message with its tools has a number, and so has the start of any other prompt
    opening_use: int  # of a prompt with neither system message nor tools: its first, or a later one
    key: int
    key_use: int  # none, its first, or a later one
    system: int
    tools: int
    quotes: int
    size: int


def _prior_factors(ending: Ending) -> list[list[float]]:
    """For each of `Values`. A call is answered whatever else is known."""
    each_its_own = [1.0] * (WINDOW + 1)
    came_back, templated, quotes = (1.0, 1.0, 1.0) if ending == Ending.CALL else (3.0, 0.4, 0.15)
    factors: dict[str, list[float]] = {
        "came_back": [1, came_back],
        "opening": each_its_own,
        "opening_use": [1, 1, templated],
        "key": each_its_own,
        "key_use": [1, 1.5, 1],
        "system": [1, 1],
        "tools": [1, 1.5],
        "quotes": [1, quotes],
        "size": [1] * 4,
    }
    return [factors[name] for name in Values._fields]


@dataclass(slots=True, eq=False)
class Visit:
    number: int
    values: Values
    next_turn: int  # the positions of the prompt's own two ends
    last: int
    ending: Ending  # while it runs, the likeliest
    ended_at: int | None = None
    successor: "Visit | None" = None
    kinds: set[Kind] = field(default_factory=lambda: {Kind.TURN, Kind.PROMPT})  # of its ends

    def latest(self) -> "Visit":
        """Of its conversation."""
        visit = self
        while visit.successor:
            visit = visit.successor
        if self.successor:
            self.successor = visit
        return visit


class _Numbers:
    """Numbers for the names that the visits in the window bear, from 1 on."""

    def __init__(self) -> None:
        self._numbers: OrderedDict[bytes, int] = OrderedDict()

    def __contains__(self, name: bytes) -> bool:
        return name in self._numbers

    def of(self, name: bytes) -> int:
        if name not in self:
            is_full = len(self._numbers) == WINDOW
            self._numbers[name] = self._numbers.popitem(last=False)[1] if is_full else len(self._numbers) + 1
        self._numbers.move_to_end(name)
        return self._numbers[name]


class Returns:
    def __init__(self) -> None:
        self._count = 0
        self._values = np.zeros((len(Values._fields), WINDOW), np.intp)
        self._endings = np.full(WINDOW, -1)  # while one runs
        self._ended_at = np.zeros(WINDOW, np.intp)
        self._returned_at = np.full(WINDOW, NOT_YET)
        self._openings, self._keys = _Numbers(), _Numbers()
        self._served = {ending: dict.fromkeys(END_KINDS, 0.0) for ending in Ending}
        self._priors = {
            ending: (prior_hazard(*prior), [np.array(each, float) for each in _prior_factors(ending)])
            for ending, prior in PRIOR_RETURN.items()
        }
        self._fits: dict[Ending, tuple[int, ReturnFit]] = {}  # with the time of each

    def values_of(self, signs: Signs, opening: bytes, key: bytes, size: int, earlier: Visit | None) -> Values:
        key_use = 0 if not signs.key else 2 if key in self._keys else 1
        is_bare = not (signs.system or signs.tools)
        opening_use = 0 if earlier or not is_bare else 2 if opening in self._openings else 1
        return Values(
            came_back=int(
                earlier is not None and (earlier.values.came_back or earlier.ending != Ending.CALL)
            ),
            # In a later turn, the start of a bare prompt would only say once more that it came back.
            opening=self._openings.of(opening) if opening_use or not is_bare else 0,
            opening_use=opening_use,
            key=self._keys.of(key) if signs.key else 0,
            key_use=key_use,
            system=int(signs.system),
            tools=int(signs.tools),
            quotes=int(signs.quotes),
            size=size,
        )

    def begin(self, values: Values, next_turn: int, last: int) -> Visit:
        visit = Visit(self._count, values, next_turn, last, Ending.CALL if values.tools else Ending.ANSWER)
        row = self._count % WINDOW
        self._count += 1
        self._values[:, row], self._endings[row], self._returned_at[row] = values, -1, NOT_YET
        return visit

    def end(self, visit: Visit, ending: Ending, now: int) -> None:
        if visit.successor:  # another prompt went on from it while it was preempted
            return
        visit.ending, visit.ended_at = ending, now
        if self._count - visit.number <= WINDOW:
            self._endings[visit.number % WINDOW], self._ended_at[visit.number % WINDOW] = ending, now

    def record_return(self, visit: Visit, successor: Visit, kind: Kind, now: int) -> None:
        """`kind` is that of the deepest mark that it reached."""
        visit.successor = successor
        if self._count - visit.number <= WINDOW:
            self._returned_at[visit.number % WINDOW] = now
        served = self._served[visit.ending]
        for each in served:
            served[each] = SERVED_DECAY * served[each] + (each == kind)

    def share(self, visit: Visit, kind: Kind) -> float:
        """How often returns go on at this kind of end, against the best that the visit has or may yet get."""
        served = self._served[visit.ending]
        rivals = END_KINDS if visit.ended_at is None else (kind, *visit.kinds)
        return (served[kind] + END_KINDS[kind]) / max(served[each] + END_KINDS[each] for each in rivals)

    def outlook(self, visit: Visit, now: int) -> tuple[Outlook, int]:
        """With the visit's age at the next request."""
        fitted_at, fit = self._fits.get(visit.ending, (0, None))
        if fit is None or now - fitted_at > min(self._count, WINDOW) // VISITS_PER_STALE_REQUEST:
            fit = self._fit(visit.ending, now)
            self._fits[visit.ending] = (now, fit)
        return fit.outlook(visit.values), 1 if visit.ended_at is None else now - visit.ended_at + 1

    def _fit(self, ending: Ending, now: int) -> ReturnFit:
        rows = np.flatnonzero(self._endings == ending)
        returned_at = self._returned_at[rows]
        ages = np.minimum(returned_at, now) - self._ended_at[rows]
        returned = (returned_at != NOT_YET).astype(float)
        return ReturnFit(*self._priors[ending], self._values[:, rows], ages, returned)
