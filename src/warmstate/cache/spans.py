"""The cache tells an engine what to run as spans: consecutive tokens, each with its state slot."""

from dataclasses import dataclass

NO_SLOT = -1


@dataclass(slots=True)
class LinearStateCacheOp:
    """An op says what a span does with recurrent state. A hash asks for something, and a slot grants it."""

    linear_state_id: int = NO_SLOT  # This is the live slot, which the span overwrites.
    restore_prefix_hash: bytes = b""
    restore_src_slot_id: int = NO_SLOT
    save_prefix_hash: bytes = b""
    save_dst_slot_id: int = NO_SLOT  # This is the live slot again, if the save was granted.


@dataclass(slots=True)
class Span:
    """A span is the tokens [start, stop) of a sequence, which run in one state slot."""

    start: int
    stop: int
    op: LinearStateCacheOp
    linear_state_initialized: bool
