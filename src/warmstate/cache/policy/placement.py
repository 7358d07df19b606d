"""A placement proposes positions for checkpoints. The budget decides which of them are saved."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from warmstate.cache.layout import PromptLayout
from warmstate.cache.tokens import Ids

# Back-off checkpoints lie this far before a message's end, so an edit near the end recomputes little.
BACKOFF_TOKENS = (32, 128, 512)
STRIDE = 1024  # A checkpoint at this interval bounds what any other edit recomputes.
RECENT_MESSAGES = 2
SPARSE_GAPS = (16, 2 * STRIDE)  # A sparse placement's least gap between guesses grows from one to the other.


class Kind(IntEnum):
    """A kind says why a position was proposed. Where two proposals meet, the lower number wins."""

    TURN = 0  # The next turn will share the prompt up to here.
    PREWARM = 1  # A finished reply ends here, as the next turn will render it.
    SYSTEM = 2  # The system message and the tools end here.
    BRANCH = 3  # Two prompts were seen to diverge here.
    REPLY = 4  # The last token that ran ends here.
    RESUME = 5  # An aborted or preempted request stopped here.
    PROMPT = 6  # A repeat of the prompt restarts here, one token before its end.
    TOOL_CALL = 7
    RECENT_MESSAGE = 8
    MESSAGE = 9
    LADDER = 10  # This is a back-off checkpoint.
    STRIDE = 11
    INTERRUPTION = 12  # A tool call ends here, as it would be rendered if a user's message came next.
    PARAGRAPH = 13  # A paragraph ends here, inside a message.

    @property
    def is_opportunistic(self) -> bool:
        """Tells whether such a checkpoint is only a guess, which may take nothing but spare memory."""
        return self in (Kind.LADDER, Kind.STRIDE, Kind.PARAGRAPH)


class Proposal(NamedTuple):
    position: int
    kind: Kind


class Placement(Protocol):
    def in_prompt(self, length: int, layout: PromptLayout) -> Iterator[Proposal]:
        """Yields positions in a prompt of this length, in any order."""

    def in_reply(self, tokens: Ids, start: int, stop: int, layout: PromptLayout) -> Iterator[Proposal]:
        """Yields positions in (start, stop], among generated tokens."""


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
            yield from (Proposal(end - back, Kind.LADDER) for back in BACKOFF_TOKENS if end - back > start)
        yield from (Proposal(position, Kind.STRIDE) for position in range(STRIDE, length, STRIDE))
        yield from (Proposal(position, Kind.PARAGRAPH) for position in layout.paragraphs if position < length)

    def in_reply(self, tokens: Ids, start: int, stop: int, layout: PromptLayout) -> Iterator[Proposal]:
        # A reply's end is not known in advance, so back-off checkpoints are saved densely and expire later.
        spacing = BACKOFF_TOKENS[0]
        for position in range(start - start % spacing + spacing, stop + 1, spacing):
            if not backoff_has_expired(position, stop):
                yield Proposal(position, Kind.LADDER if position % STRIDE else Kind.STRIDE)
        if opener := layout.call_opener:
            for end in (start + 1 + np.flatnonzero(tokens[start:stop] == opener[-1])).tolist():
                if tuple(tokens[end - len(opener) : end].tolist()) == opener:
                    yield Proposal(end, Kind.TOOL_CALL)


class SparsePlacement(DefaultPlacement):
    """This suits an engine in which each checkpoint interrupts the forward pass, and costs a copy.

    It keeps the positions where a next request is expected. Of the guesses, it keeps fewer the further they
    lie from the end.
    """

    def in_prompt(self, length: int, layout: PromptLayout) -> Iterator[Proposal]:
        later = length
        for proposal in sorted(
            super().in_prompt(length, layout), key=lambda each: (-each.position, each.kind)
        ):
            gap = min(max(SPARSE_GAPS[0], length - later), SPARSE_GAPS[1])
            if proposal.kind <= Kind.RECENT_MESSAGE or later - proposal.position >= gap:
                later = proposal.position
                yield proposal

    def in_reply(self, tokens: Ids, start: int, stop: int, layout: PromptLayout) -> Iterator[Proposal]:
        proposals = super().in_reply(tokens, start, stop, layout)
        return (
            each for each in proposals if each.kind != Kind.LADDER or each.position % BACKOFF_TOKENS[1] == 0
        )


def backoff_has_expired(position: int, end: int) -> bool:
    """Tells whether a reply is so far past a back-off checkpoint that the next coarser one is enough."""
    if position % STRIDE == 0:
        return False
    spacing = max((tokens for tokens in BACKOFF_TOKENS if position % tokens == 0), default=0)
    return end - position >= 3 * spacing
