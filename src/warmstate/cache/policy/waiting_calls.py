"""A conversation that awaits a tool's result is held: it is evicted only after all that is not.

Some calls never get a result, as when a client forces one to get JSON, or a user quits. So a hold lapses, and
is refused where such calls have piled up.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from warmstate.cache.layout import Ending
from warmstate.cache.policy.hazard_table import HORIZON
from warmstate.cache.policy.turns import Turn, remember

WAIT_SECONDS = 3600  # If nobody sets the time, a wait ends after HORIZON requests.
FEW_CALLS = 4  # So many calls get the benefit of the doubt.
MAX_CALLS = 256


@dataclass(slots=True)
class _Wait:
    began: float  # These two are in seconds.
    renewed: float  # A later conversation, which may be its sub-agent, last got a tool's result then.
    renewed_at_request: int
    overtaken: int = 0  # So many later calls with the same opening have had their results.


class WaitingCalls:
    def __init__(self) -> None:
        self.held: dict[Turn, float] = {}  # Each comes with a number, from 1, that grows with doubt about it.
        self._waits: dict[Turn, _Wait] = {}  # The oldest comes first.
        # A result has come for a call this deep among its opening's waiting calls, counted from the newest.
        self._depths: dict[bytes, int] = {}
        self._seconds = 0.0
        self._next_lapse = math.inf

    def priority(self, turn: Turn, now: int) -> float:
        """Returns 0 unless the turn is held. If not all fit, the old and the doubtful go first."""
        return 1 / (math.log2(1 + turn.age(now)) * self.held[turn]) if turn in self.held else 0.0

    def record_end(self, turn: Turn, now: int) -> None:
        self._waits.pop(turn, None)
        if turn.finish_type == Ending.CALL:
            self._waits[turn] = _Wait(self._seconds, self._seconds, now)
        self._review(now)

    def record_result(self, turn: Turn, now: int) -> None:
        depth = 1
        for other, wait in self._waits.items():
            if other.began_at < turn.conversation_began_at:
                wait.renewed, wait.renewed_at_request = self._seconds, now
            if other.opening == turn.opening:
                wait.overtaken += other.began_at < turn.began_at
                depth += other.began_at > turn.began_at
        remember(self._depths, turn.opening, max(depth, self._depths.get(turn.opening, 0)))
        self._waits.pop(turn, None)
        self._review(now)

    def set_time(self, seconds: float, now: int) -> bool:
        """Returns whether a hold may have lapsed."""
        self._seconds = seconds
        if is_due := seconds >= self._next_lapse:
            self._review(now)
        return is_due

    def _review(self, now: int) -> None:
        self._end_long_waits(now)
        sizes = Counter(turn.opening for turn in self._waits)
        groups: defaultdict[bytes | None, list[tuple[Turn, float]]] = defaultdict(list)
        for turn, wait in self._waits.items():
            if turn.opening in self._depths:  # A sub-agent that ends with a call is overtaken by the next.
                groups[turn.opening].append((turn, math.log2(2 + wait.overtaken)))
            elif sizes[turn.opening] <= FEW_CALLS:  # The openings that have had no result count as one.
                groups[None].append((turn, sizes[turn.opening]))
        self.held = {}
        for opening, calls in groups.items():
            depth = self._depths[opening] if opening else 1
            self.held.update(calls if len(calls) <= depth + FEW_CALLS else calls[-depth:])

    def _end_long_waits(self, now: int) -> None:
        """A busy server renews every wait for ever, so only a few may outlast the first WAIT_SECONDS."""
        overdue = [turn for turn, wait in self._waits.items() if wait.began + WAIT_SECONDS <= self._seconds]
        surplus = {*overdue[:-FEW_CALLS], *list(self._waits)[:-MAX_CALLS]}
        self._next_lapse = math.inf
        for turn, wait in list(self._waits.items()):
            lapse = wait.renewed + WAIT_SECONDS
            if turn in surplus or lapse <= self._seconds or now - wait.renewed_at_request >= HORIZON:
                del self._waits[turn]
            else:
                self._next_lapse = min(self._next_lapse, lapse)
