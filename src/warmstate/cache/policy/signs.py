"""What an engine knows about a request that says whether its conversation will come back."""

from dataclasses import dataclass
from enum import IntEnum


@dataclass(frozen=True)
class Signs:
    tools: bool = False
    system: bool = False
    key: str = ""  # the client's name for its conversation, or for this sort of request
    quotes: bool = False  # it is mostly the text of another conversation


class Ending(IntEnum):
    """How a reply ended."""

    ANSWER = 0
    CALL = 1  # that awaits its result
    LOOP_ANSWER = 2  # to a tool's result
    LIMIT = 3
    ABORT = 4
