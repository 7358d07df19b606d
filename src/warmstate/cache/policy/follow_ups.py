"""These rules say how likely an open turn is to get a follow-up, and where that will resume.

A tool call is expected to get its result. Any other turn is as likely to be continued as its client's earlier
turns of the same sort were.
"""

import math

import numpy as np

from warmstate.cache.layout import Ending
from warmstate.cache.policy.hazard_table import SurvivalCurve, prior_hazard
from warmstate.cache.policy.placement import Kind
from warmstate.cache.policy.turns import Tally, Turn, remember
from warmstate.cache.policy.waiting_calls import WaitingCalls

# A tally begins with one of these chances of a follow-up.
ANSWER_CHANCE = 0.5  # A chat cannot be told from a one-off question yet.
LOOP_ANSWER_CHANCE = 0.25  # This often ends a sub-agent, whose work is then done.
SMALL_CHANCE = 0.03  # Side requests are seldom continued, and neither are calls that are not held.

CALL_CURVE = SurvivalCurve(prior_hazard(0.97, median_age=8))  # A program sends the result, usually at once.
ANSWER_AGES = (8, 64, 512)  # So many requests pass while a person writes, on an idle server or a busy one.
ANSWER_CURVES = [  # The chance halves with every two of these.
    SurvivalCurve(np.mean([prior_hazard(2 ** (-step / 2), age) for age in ANSWER_AGES], axis=0))
    for step in range(20)
]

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


class FollowUps:
    def __init__(self) -> None:
        self.calls = WaitingCalls()
        self._tallies: dict[tuple[bytes, bool, bool, Ending], Tally] = {}
        self._served = {finish_type: dict.fromkeys(END_KINDS, 0.0) for finish_type in Ending}

    def end(self, turn: Turn, finish_type: Ending, now: int) -> None:
        """Records how a turn ended. A later call for the same turn corrects an earlier one."""
        if turn.follow_up:  # Another prompt continued it while it was preempted.
            return
        turn.finish_type, turn.ended_at = finish_type, now
        turn.tally.turns -= 1
        sort = turn.client, turn.is_first, turn.is_side_request, finish_type
        turn.tally = self._tallies.get(sort) or Tally(turns=0)
        turn.tally.add_turn()
        remember(self._tallies, sort, turn.tally)
        self.calls.record_end(turn, now)

    def record_follow_up(self, turn: Turn, follow_up: Turn, resumed_at: Kind, now: int) -> None:
        turn.follow_up = follow_up
        turn.tally.follow_ups += 1
        if turn.finish_type == Ending.CALL:
            self.calls.record_result(turn, now)
        served = self._served[turn.finish_type]
        for kind in served:
            served[kind] = SERVED_DECAY * served[kind] + (kind == resumed_at)

    def curve(self, turn: Turn) -> SurvivalCurve:
        """Returns the survival curve of an open turn."""
        if turn.finish_type == Ending.CALL:
            is_awaited = turn.ended_at is None or turn in self.calls.held
            return CALL_CURVE if is_awaited else answer_curve(SMALL_CHANCE)
        prior = LOOP_ANSWER_CHANCE if turn.finish_type == Ending.LOOP_ANSWER else ANSWER_CHANCE
        return answer_curve(turn.tally.chance(SMALL_CHANCE if turn.is_side_request else prior))

    def share(self, turn: Turn, kind: Kind) -> float:
        """Returns how often follow-ups resume at this kind, relative to the best kind the turn can offer."""
        served = self._served[turn.finish_type]
        rivals = END_KINDS if turn.ended_at is None else (kind, *turn.kinds)
        return (served[kind] + END_KINDS[kind]) / max(served[each] + END_KINDS[each] for each in rivals)


def answer_curve(chance: float) -> SurvivalCurve:
    return ANSWER_CURVES[min(round(-2 * math.log2(chance)), len(ANSWER_CURVES) - 1)]
