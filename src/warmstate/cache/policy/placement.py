"""Where checkpoints are worth having. A placement proposes; the budget decides."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from warmstate.cache.policy.signs import Signs
from warmstate.cache.tokens import Ids

RUNGS = (32, 128, 512)
STRIDE = 1024
RECENT_MESSAGES = 2


class Kind(IntEnum):
    """Why a position was proposed. Where two proposals meet, the lower number names it."""

    TURN = 0  # the last prompt position that the next turn will share
    PREWARM = 1  # the end of a finished reply, as the next turn will render it
    SYSTEM = 2  # the end of system message and tools
    BRANCH = 3  # where two prompts were seen to part
    REPLY = 4  # the last token forwarded
    RESUME = 5  # where an aborted or preempted request stopped
    PROMPT = 6  # one token before the prompt's end: serves a repeat
    TOOL_CALL = 7
    RECENT_MESSAGE = 8
    MESSAGE = 9
    LADDER = 10
    STRIDE = 11
    INTERRUPTION = 12  # the end of a call, as a user's message after it would have it rendered

    @property
    def speculative(self) -> bool:
        return self in (Kind.LADDER, Kind.STRIDE)


class Keep(NamedTuple):
    """A client's wish that the first `length` tokens stay cached."""

    length: int
    seconds: float


@dataclass(frozen=True)
class PromptLayout:
    """What is known of a prompt's structure, in token positions. All of it is optional."""

    message_starts: tuple[int, ...] = ()
    system_end: int | None = None
    next_turn: int | None = None
    call_opener: tuple[int, ...] = ()  # the tokens with which a reply begins a tool call
    keep: tuple[Keep, ...] = ()
    signs: Signs | None = None  # without them, reuse is learned from positions alone

    def turn_position(self, length: int) -> int:
        return length - 1 if self.next_turn is None else min(self.next_turn, length - 1)


class Proposal(NamedTuple):
    position: int
    kind: Kind


class Placement(Protocol):
    def in_prompt(self, length: int, layout: PromptLayout) -> Iterator[Proposal]:
        """Positions in a prompt of this length, in any order."""

    def in_reply(self, tokens: Ids, start: int, stop: int, layout: PromptLayout) -> Iterator[Proposal]:
        """Positions in (start, stop], among generated tokens."""


class DefaultPlacement:
    def in_prompt(self, length: int, layout: PromptLayout) -> Iterator[Proposal]:
        turn = layout.turn_position(length)
        yield Proposal(turn, Kind.TURN)
        yield Proposal(length - 1, Kind.PROMPT)
        if layout.system_end is not None:
            yield Proposal(layout.system_end, Kind.SYSTEM)
        starts = sorted({start for start in layout.message_starts if 0 < start <= length})
        recent = [start for start in starts if start != turn][-RECENT_MESSAGES:]
        for start in starts:
            yield Proposal(start, Kind.RECENT_MESSAGE if start in recent else Kind.MESSAGE)
        for start, end in zip([0, *starts], [*starts, length], strict=True):
            yield from (Proposal(end - rung, Kind.LADDER) for rung in RUNGS if end - rung > start)
        yield from (Proposal(position, Kind.STRIDE) for position in range(STRIDE, length, STRIDE))

    def in_reply(self, tokens: Ids, start: int, stop: int, layout: PromptLayout) -> Iterator[Proposal]:
        # A reply's end is not known in advance, so its ladder rolls: see `rung_has_expired`.
        for position in range(start - start % RUNGS[0] + RUNGS[0], stop + 1, RUNGS[0]):
            if not rung_has_expired(position, stop):
                yield Proposal(position, Kind.LADDER if position % STRIDE else Kind.STRIDE)
        if opener := layout.call_opener:
            for end in (start + 1 + np.flatnonzero(tokens[start:stop] == opener[-1])).tolist():
                if tuple(tokens[end - len(opener) : end].tolist()) == opener:
                    yield Proposal(end, Kind.TOOL_CALL)


def rung_has_expired(position: int, end: int) -> bool:
    """Whether a reply has gone so far past a rung that the next coarser one serves well enough."""
    if position % STRIDE == 0:
        return False
    spacing = max((rung for rung in RUNGS if position % rung == 0), default=0)
    return end - position >= 3 * spacing
