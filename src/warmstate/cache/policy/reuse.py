"""This model learns online how soon each sort of position is reused.

Every proposed position has a reuse record, even if its checkpoint was never saved or has been evicted, so
what is learned does not depend on what was kept. A prompt reuses the deepest record that its tokens match.
Each kind and reuse count has a hazard table, which is scaled for the turn's number and the request's size.

If requests have features, `follow_ups.py` predicts the reuse of a conversation's latest turn. After the
follow-up, that turn's positions are only the starts of messages, so here they count as such throughout.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.policy.follow_ups import END_KINDS, FollowUps, answer_curve
from warmstate.cache.policy.hazard_table import EDGES, HORIZON, Floats, SurvivalCurve, bucket_of, prior_hazard
from warmstate.cache.policy.placement import Kind
from warmstate.cache.policy.turns import Turn

# A record's class is its kind, and the steps that its reuses, its earlier turns and its new tokens reach.
ReuseClass = tuple[int, int, int, int]
REUSE_STEPS = (1, 2, 4)
TURN_STEPS = (1, 2, 4)
SIZE_STEPS = (256, 2048, 16384)
CLASSES = (len(Kind), len(REUSE_STEPS) + 1, len(TURN_STEPS) + 1, len(SIZE_STEPS) + 1)
REFRESH_REQUESTS = 16
HALF_LIFE_REQUESTS = 4096

# Each kind has a prior chance of ever being reused. A few dozen requests outweigh it.
PRIOR_CHANCE = {
    Kind.TURN: 0.4,  # Any next turn can use it, but many conversations have none.
    Kind.PREWARM: 0.5,  # A next turn prefers it, since it lies deeper.
    Kind.SYSTEM: 0.4,  # Other conversations often have the same system message.
    Kind.BRANCH: 0.5,  # Two prompts have shared it already.
    Kind.REPLY: 0.3,  # Templates often render a reply differently in the next turn.
    Kind.RESUME: 0.8,  # A preempted request comes back, and an aborted one is often retried.
    Kind.PROMPT: 0.2,  # Only a repeat of the prompt uses it.
    Kind.TOOL_CALL: 0.1,  # Only a client that serialises the call anew uses it.
    Kind.RECENT_MESSAGE: 0.05,  # Edits are rare, and mostly touch the last messages.
    Kind.MESSAGE: 0.02,  # Older messages are edited or pruned more rarely still.
    Kind.LADDER: 0.01,  # A prompt must diverge inside a message, near its end.
    Kind.STRIDE: 0.005,  # A prompt must diverge deep inside a long message.
    Kind.INTERRUPTION: 0.05,  # Users seldom write in the middle of a tool loop.
    Kind.PARAGRAPH: 0.01,  # A prompt must share whole passages with an earlier one, and then diverge.
}
PRIOR_CHANCE_IF_POPULAR = 0.8  # A position that was reused twice is a shared prefix, whatever its kind.
PRIOR_MEDIAN_AGE = 64
PRIOR_TURN_FACTOR = (0.5, 2.0, 2.0, 2.0)  # A conversation past its first turn counts as four one-off prompts.
PRIOR_RECORDS = 24.0  # A prior hazard table weighs as much as this many records.
PRIOR_REUSES = 4.0  # The prior of a class's factor weighs as much as this many reuses.
MAX_SIDE_REQUESTS = 8  # A quotation that more requests share is a document in its own right.
QUOTATION_CHANCE = 0.125  # Until then its chance of reuse is at most this, so that its chat outlasts it.

Measure = Callable[[SurvivalCurve, int], float]  # This reads a curve at an age.


class ReuseCounts(NamedTuple):
    """Replicas exchange these reuse counts, so that each learns from the traffic of all."""

    counts: NDArray[np.float32]  # The axes are [reused or left unused, age bucket, *CLASSES].
    requests: float  # So many have arrived since the last exchange.


def pool_counts(parts: Sequence[ReuseCounts]) -> ReuseCounts:
    counts, requests = zip(*parts, strict=True)
    return ReuseCounts(np.sum(counts, axis=0), sum(requests) / len(requests))


class Origin(NamedTuple):
    """An origin describes the request that made a reuse record."""

    earlier_turns: int = 0
    new_tokens: int = 0
    turn: Turn | None = None  # A request without features has none.

    @property
    def size(self) -> int:
        return bisect_right(SIZE_STEPS, self.new_tokens)


@dataclass(slots=True, eq=False)
class ReuseRecord:
    kind: Kind
    origin: Origin
    position: int
    last_used: int
    reuse_class: ReuseClass
    reuses: int = 0
    is_watched: bool = True  # The model will count its next reuse, or the lack of one.

    @property
    def is_opportunistic(self) -> bool:
        return self.kind.is_opportunistic and not self.reuses

    @property
    def is_quotation(self) -> bool:
        """Tells whether this is a side request's copy of a chat, which only a few others will share."""
        is_side_request = self.origin.turn is not None and self.origin.turn.is_side_request
        return is_side_request and self.kind != Kind.SYSTEM and self.reuses < MAX_SIDE_REQUESTS

    def open_turn(self) -> Turn | None:
        """Returns the open turn, if any, whose follow-up may resume at this position."""
        if self.origin.turn is None or self.kind not in END_KINDS:
            return None
        latest = self.origin.turn.latest()
        # Throughout a tool loop, the position at which a user's next message will resume stays the same.
        is_current = latest is self.origin.turn or self.position in (latest.next_turn, latest.last)
        return latest if is_current else None


def _class_of(kind: Kind, origin: Origin, reuses: int) -> ReuseClass:
    # A later turn mostly diverges from its own last reply, which does not suggest that other prompts will.
    if origin.turn and (kind in END_KINDS or (kind == Kind.BRANCH and origin.earlier_turns)):
        kind = Kind.RECENT_MESSAGE
    turn_step = bisect_right(TURN_STEPS, origin.earlier_turns)
    return int(kind), bisect_right(REUSE_STEPS, reuses), turn_step, origin.size


class ReuseModel:
    def __init__(self) -> None:
        self.now = 0  # The clock counts requests.
        self.follow_ups = FollowUps()
        self._watched = np.zeros((HORIZON, *CLASSES), np.int16)  # This counts records by their last use.
        self._counts = np.zeros((2, len(EDGES) - 1, *CLASSES), np.float32)
        self._reused, self._unused = self._counts
        self._others_counts = np.zeros_like(self._counts)  # The other replicas sent these.
        self._sent = ReuseCounts(np.zeros_like(self._counts), 0)
        self._requests = 0
        self._lag = 0.0  # The clock is this far behind the replicas' mean.
        self._curves: dict[ReuseClass, SurvivalCurve] = {}
        self._hazards: dict[tuple[int, int], Floats] = {}

    def tick(self) -> None:
        self._requests += 1
        if self._lag <= -1:
            self._lag += 1
        else:
            self._advance()

    def exchange(self, pooled: ReuseCounts | None) -> ReuseCounts:
        """Takes the pool of what all replicas returned last time, and returns this replica's counts.

        The clocks keep pace too, or a replica whose entries score high would get no requests and never age.
        """
        if pooled is not None:
            self._others_counts = np.maximum(pooled.counts - self._sent.counts, 0)
            self._lag += pooled.requests - self._sent.requests
            while self._lag >= 1:
                self._lag -= 1
                self._advance()
        self._sent, self._requests = ReuseCounts(self._counts.copy(), self._requests), 0
        return self._sent

    def trial_record(self, kind: Kind, origin: Origin, position: int) -> ReuseRecord:
        """Returns a record that nothing is learned from, to score an entry that does not exist yet."""
        return ReuseRecord(kind, origin, position, self.now, _class_of(kind, origin, 0))

    def watch(self, kind: Kind, origin: Origin, position: int) -> ReuseRecord:
        record = self.trial_record(kind, origin, position)
        self._watched[self.now % HORIZON][record.reuse_class] += 1
        if origin.turn and kind in END_KINDS:
            origin.turn.kinds.add(kind)
        return record

    def unwatch(self, record: ReuseRecord) -> None:
        """Stops watching a record, which counts neither for nor against its class."""
        if record.is_watched and self.now - record.last_used < HORIZON:
            self._watched[record.last_used % HORIZON][record.reuse_class] -= 1
        record.is_watched = False

    def count_reuse(self, record: ReuseRecord, is_follow_up: bool = False) -> None:
        if not record.is_watched:
            return
        age = self.now - record.last_used
        # Follow-ups and side requests say nothing about how other prompts reuse such positions.
        if age < HORIZON and not (is_follow_up and record.kind in END_KINDS) and not record.is_quotation:
            self._reused[bucket_of(age)][record.reuse_class] += 1
        self.unwatch(record)
        record.reuses += 1
        record.last_used, record.is_watched = self.now, True
        record.reuse_class = _class_of(record.kind, record.origin, record.reuses)
        self._watched[self.now % HORIZON][record.reuse_class] += 1

    def expect(self, record: ReuseRecord, read: Measure = SurvivalCurve.rate, is_leaf: bool = False) -> float:
        """Returns the expected reuse by the record's class, or by a follow-up if that promises more."""
        age = self.now - record.last_used
        by_class = read(self._curve(record.reuse_class), age)
        if record.is_quotation:
            by_class = min(by_class, read(answer_curve(QUOTATION_CHANCE), age))
        if turn := record.open_turn():
            by_turn = read(self.follow_ups.curve(turn), turn.age(self.now))
            serves_all = is_leaf and record.kind == Kind.TURN  # The turn's later positions have been evicted.
            return max(by_class, by_turn * (1 if serves_all else self.follow_ups.share(turn, record.kind)))
        return by_class

    def hold_priority(self, record: ReuseRecord) -> float:
        """Returns 0 unless the record is where a held conversation will resume. See `waiting_calls.py`."""
        turn = record.open_turn()
        if turn and (record.position == turn.fallback or record.kind in (Kind.REPLY, Kind.PREWARM)):
            return self.follow_ups.calls.priority(turn, self.now)
        return 0.0

    def _advance(self) -> None:
        self.now += 1
        self._unused += self._watched[(self.now - EDGES[1:]) % HORIZON]
        self._watched[self.now % HORIZON] = 0
        if self.now % REFRESH_REQUESTS == 0:
            self._counts *= 0.5 ** (REFRESH_REQUESTS / HALF_LIFE_REQUESTS)
            self._curves.clear()
            self._hazards.clear()

    def _curve(self, reuse_class: ReuseClass) -> SurvivalCurve:
        if reuse_class not in self._curves:
            kind, reuse_step, turn_step, _ = reuse_class
            base = self._hazard_table(kind, reuse_step)
            reused, unused = self._counts[:, :, *reuse_class] + self._others_counts[:, :, *reuse_class]
            prior = PRIOR_TURN_FACTOR[turn_step] if reuse_step == 0 else 1.0
            factor = (reused.sum() + PRIOR_REUSES * prior) / ((reused + unused) @ base + PRIOR_REUSES)
            self._curves[reuse_class] = SurvivalCurve(1 - (1 - base) ** factor)
        return self._curves[reuse_class]

    def _hazard_table(self, kind: int, reuse_step: int) -> Floats:
        if (kind, reuse_step) not in self._hazards:
            chance = PRIOR_CHANCE_IF_POPULAR if reuse_step > 1 else PRIOR_CHANCE[Kind(kind)]
            if reuse_step == 1:  # A position that was reused once is no longer a long shot.
                chance = max(chance, PRIOR_CHANCE[Kind.PROMPT])
            assumed = PRIOR_RECORDS * prior_hazard(chance, PRIOR_MEDIAN_AGE)
            seen = self._counts[:, :, kind, reuse_step] + self._others_counts[:, :, kind, reuse_step]
            reused, unused = seen.sum(axis=(2, 3))
            self._hazards[kind, reuse_step] = (reused + assumed) / (reused + unused + PRIOR_RECORDS)
        return self._hazards[kind, reuse_step]
