"""Divides the memory that the weights leave among a context's tokens, sequences and rollback."""

import time
from dataclasses import dataclass

import numpy as np

from warmstate.backends.llama.context import Context, ContextShape
from warmstate.backends.llama.memory import MemorySizes

USUAL_SEQUENCES = 4  # llama-server has so many.
SMALL_STATES_BYTES = 64 << 20  # By default there are more only if their states fit in so much.
MAX_SEQUENCES = 128
ROLLBACK_SHARE = 1 / 4  # Rollback may bring the states to this share of the memory.
MIN_ROLLBACK, MAX_ROLLBACK = 2, 7  # Each token of rollback costs one more recurrent state for each sequence.
# Rollback also slows every step by a few percent. So it is used only if a step of so many tokens takes
# less than so many times as long as a step of one.
TIMED_TOKENS, MAX_TIMED_COST = 4, 2.5
SHARED_TOKENS = 32768  # A shorter context is held several times over, so that requests can run side by side.


def default_sequences(sizes: MemorySizes, limit: int) -> int:
    """Each sequence takes the memory of a state, whether it runs or not."""
    return min(limit, max(USUAL_SEQUENCES, SMALL_STATES_BYTES // max(1, sizes.state_bytes)))


def would_drafts_pay(context: Context) -> bool:
    """Times a few steps in an empty context. The fastest of each kind counts, as a first one may compile."""

    def seconds(tokens: int) -> float:
        positions = np.arange(tokens, dtype=np.int32)
        started = time.perf_counter()
        context.decode(positions, positions, np.zeros_like(positions), positions >= 0)
        context.remove(0)
        return time.perf_counter() - started

    alone, together = np.min([(seconds(1), seconds(TIMED_TOKENS)) for _ in range(3)], axis=0)
    return bool(together < MAX_TIMED_COST * alone)


@dataclass(frozen=True)
class Demand:
    sizes: MemorySizes
    least_tokens: int  # The context gets so many tokens even if they seem not to fit.
    longest_request: int
    sequences: int
    wants_rollback: bool

    def bytes_of(self, shape: ContextShape) -> int:
        return shape.tokens * self.sizes.row_bytes + self._state_bytes(shape)

    def shape_within(self, room_bytes: int) -> ContextShape:
        """Gives the room to the least tokens, then to sequences, then to rollback, and the rest to tokens."""
        shape = ContextShape(min(self.sequences, MAX_SEQUENCES), self.least_tokens)
        while shape.sequences > 1 and self.bytes_of(shape) > room_bytes:
            shape = shape._replace(sequences=shape.sequences - 1)
        for depth in range(MIN_ROLLBACK, MAX_ROLLBACK + 1) if self.wants_rollback else ():
            deeper = shape._replace(rollback=depth)
            if (
                self._state_bytes(deeper) <= ROLLBACK_SHARE * room_bytes
                and self.bytes_of(deeper) <= room_bytes
            ):
                shape = deeper
        wanted = max(self.longest_request, min(shape.sequences * self.longest_request, SHARED_TOKENS))
        spare_tokens = max(0, room_bytes - self.bytes_of(shape)) // max(1, self.sizes.row_bytes)
        return shape._replace(tokens=min(wanted, shape.tokens + spare_tokens))

    def _state_bytes(self, shape: ContextShape) -> int:
        """The scratch sequence is given a state too."""
        state_bytes = self.sizes.window_bytes + (1 + shape.rollback) * self.sizes.fixed_state_bytes
        return (shape.sequences + 1) * state_bytes
