"""An engine uses these types to tell the cache what it knows about a request, beyond its tokens."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple


class Keep(NamedTuple):
    """A client asks with this hint that the first `length` tokens stay cached."""

    length: int
    seconds: float


@dataclass(frozen=True)
class Signs:
    """These request features help to predict whether a conversation will get a follow-up."""

    tools: bool = False
    system: bool = False
    key: str = ""  # This is the client's name for its conversation, or for this sort of request.
    quotes: bool = False  # The prompt is mostly the text of another conversation.


class Ending(IntEnum):
    """The finish type says how a reply ended."""

    ANSWER = 0
    CALL = 1  # The reply called a tool, and awaits the result.
    LOOP_ANSWER = 2  # The reply answered after a tool's result.
    LIMIT = 3
    ABORT = 4


class Storage(IntEnum):
    """This says where a request's work may be kept."""

    NONE = 0  # The request neither reads the cache nor adds to it.
    MEMORY = 1
    DISK_IF_WORTHWHILE = 2
    DISK = 3  # The request was sent only to fill the cache.


@dataclass(frozen=True)
class PromptLayout:
    """A layout gives a prompt's structure in token positions. Every field is optional."""

    message_starts: tuple[int, ...] = ()
    system_end: int | None = None
    next_turn: int | None = None  # The next turn's prompt will begin with this many of the tokens.
    call_opener: tuple[int, ...] = ()  # A reply begins a tool call with these tokens.
    keep: tuple[Keep, ...] = ()
    signs: Signs | None = None  # Without request features, reuse is learned from positions alone.
    paragraphs: tuple[int, ...] = ()  # A passage that other prompts may share ends at each of these.

    def turn_position(self, length: int) -> int:
        return length - 1 if self.next_turn is None else min(self.next_turn, length - 1)
