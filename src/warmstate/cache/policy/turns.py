"""A turn is one request of a conversation. It is open until a later prompt, its follow-up, continues it."""

from dataclasses import dataclass, field
from typing import TypeVar

from warmstate.cache.layout import Ending
from warmstate.cache.policy.placement import Kind

MAX_TALLIED_TURNS = 256  # Both counts are then halved, so that a tally follows a client that changes.
MAX_REMEMBERED = 4096
OPENER_TOKENS = 16  # A template opens a reply with at most so many tokens.

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(table: dict[Key, Value], key: Key, value: Value) -> None:
    """Stores what is known of a client. A full table forgets the entry that was stored longest ago."""
    table.pop(key, None)
    table[key] = value
    if len(table) > MAX_REMEMBERED:
        del table[next(iter(table))]


@dataclass(slots=True)
class Tally:
    """A tally counts the turns of one sort, and the follow-ups that they have had."""

    turns: float = 1
    follow_ups: float = 0

    def add_turn(self) -> None:
        if self.turns >= MAX_TALLIED_TURNS:
            self.turns, self.follow_ups = self.turns / 2, self.follow_ups / 2
        self.turns += 1

    def chance(self, prior: float) -> float:
        """Returns the chance that one of the open turns is continued. That turn itself counts as `prior`."""
        return (self.follow_ups + prior) / max(self.turns, self.follow_ups + 1)


@dataclass(slots=True, eq=False)
class Turn:
    opening: bytes  # This is a digest of the system message with its tools, or else of the first tokens.
    client: bytes  # This is a digest of the system message, the tools and the conversation key, if any.
    is_side_request: bool  # It quotes another conversation, as a request for a title does.
    began_at: int  # Times count requests.
    conversation_began_at: int
    next_turn: int  # The next turn will share the prompt up to this position.
    last: int  # A repeat of the prompt would restart at this position.
    finish_type: Ending  # While the turn runs, this is the likeliest one.
    ended_at: int | None = None
    follow_up: "Turn | None" = None  # `latest` moves this on to a later turn, to shorten the chain.
    kinds: set[Kind] = field(default_factory=lambda: {Kind.TURN, Kind.PROMPT})  # These END_KINDS exist.
    tally: Tally = field(default_factory=Tally)  # Once the turn has ended, it shares this with its like.

    @property
    def is_first(self) -> bool:
        return self.began_at == self.conversation_began_at

    @property
    def fallback(self) -> int:
        """Returns where a tool's result resumes if the reply comes back changed.

        Deep in a tool loop, `next_turn` may lie at the loop's start, where only a user's message resumes.
        """
        return self.next_turn if self.last - self.next_turn <= OPENER_TOKENS else self.last

    @property
    def may_resume(self) -> bool:
        """Tells whether the turn is still running, or was cut off as a preemption does."""
        return self.ended_at is None or self.finish_type == Ending.ABORT

    def age(self, now: int) -> int:
        """Returns the age that the turn will have at the next request."""
        return 1 if self.ended_at is None else now - self.ended_at + 1

    def latest(self) -> "Turn":
        """Returns the latest turn of this conversation."""
        turn = self
        while turn.follow_up:
            turn = turn.follow_up
        if self.follow_up:
            self.follow_up = turn
        return turn
