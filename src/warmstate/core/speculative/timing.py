"""Turns the executor's times into the costs of draft tokens."""

from dataclasses import dataclass

from warmstate.core.speculative.costs import StepCosts

HEAD_PASS_PRIOR = 0.1
HEAD_SMOOTHING = 0.1


@dataclass(slots=True)
class _Step:
    sequences: list[int]
    drafts: int = 0
    seconds: float = 0.0  # This includes the replay.


class Timing:
    def __init__(self) -> None:
        self.costs = StepCosts(sequences=1)  # These apply to the step that has begun.
        self.head_pass_cost = HEAD_PASS_PRIOR  # This is relative to a step with no drafts.
        self._costs_by_load = {0: self.costs}
        self._shapes_seen: set[tuple[int, int]] = set()
        self._earlier = _Step([])
        self._step = _Step([])

    def begin_step(self, sequences: list[int]) -> None:
        self._end_step()
        self._step = _Step(sequences)
        load = (len(sequences) - 1).bit_length()
        if load not in self._costs_by_load:
            self._costs_by_load[load] = StepCosts(len(sequences))
        self.costs = self._costs_by_load[load]

    def record_forward(self, drafts: int, seconds: float, head_pass_seconds: float | None) -> None:
        self._step.drafts = drafts
        self._step.seconds = seconds
        if head_pass_seconds and seconds:
            cost = min(1.0, head_pass_seconds / seconds * self.costs.relative[drafts])
            self.head_pass_cost += HEAD_SMOOTHING * (cost - self.head_pass_cost)

    def record_replay(self, seconds: float) -> None:
        self._step.seconds += seconds

    def _end_step(self) -> None:
        step = self._step
        shape = (len(step.sequences), step.drafts)
        is_first_of_its_shape = shape not in self._shapes_seen  # Such a step also builds its program.
        self._shapes_seen.add(shape)
        if is_first_of_its_shape or not step.seconds:
            return
        if step.sequences == self._earlier.sequences:
            self.costs.record(step.drafts, self._earlier.drafts, step.seconds / self._earlier.seconds)
        self._earlier = step
