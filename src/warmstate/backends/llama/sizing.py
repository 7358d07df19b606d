"""Divides the memory that the weights leave among a context's tokens, sequences and rollback."""

from dataclasses import dataclass

from warmstate.backends.llama.context import ContextShape
from warmstate.backends.llama.memory import MemorySizes

USUAL_SEQUENCES = 4  # llama-server has so many. Any more get only what the tokens leave.
MAX_SEQUENCES = 64
STATE_SHARE = 1 / 4  # Rollback and further sequences may bring the states to this share of the memory.
MIN_ROLLBACK, MAX_ROLLBACK = 2, 7  # Each token of rollback costs one more recurrent state for each sequence.
SHARED_TOKENS = 32768  # A shorter context is held several times over, so that requests can run side by side.


@dataclass(frozen=True)
class Demand:
    sizes: MemorySizes
    least_tokens: int  # The context gets so many tokens even if they seem not to fit.
    longest_request: int
    most_sequences: int
    wants_rollback: bool

    def bytes_of(self, shape: ContextShape) -> int:
        return shape.tokens * self.sizes.row_bytes + self._state_bytes(shape.sequences, shape.rollback)

    def shape_within(self, room_bytes: int) -> ContextShape:
        most = min(self.most_sequences, MAX_SEQUENCES)
        sequences = min(most, USUAL_SEQUENCES)
        while sequences > 1 and self.bytes_of(ContextShape(sequences, self.least_tokens)) > room_bytes:
            sequences -= 1

        def affords(shape: ContextShape) -> bool:
            states = self._state_bytes(shape.sequences, shape.rollback)
            return states <= STATE_SHARE * room_bytes and self.bytes_of(shape) <= room_bytes

        shape = ContextShape(sequences, self.least_tokens)
        if self.wants_rollback:
            deeper = (shape._replace(rollback=depth) for depth in range(MAX_ROLLBACK, MIN_ROLLBACK - 1, -1))
            shape = next(filter(affords, deeper), shape)
        wanted = max(self.longest_request, min(sequences * self.longest_request, SHARED_TOKENS))
        spare_tokens = max(0, room_bytes - self.bytes_of(shape)) // max(1, self.sizes.row_bytes)
        shape = shape._replace(tokens=min(wanted, shape.tokens + spare_tokens))
        wider = (shape._replace(sequences=count) for count in range(most, sequences, -1))
        return next(filter(affords, wider), shape)

    def _state_bytes(self, sequences: int, rollback: int) -> int:
        """The scratch sequence is given a state too."""
        return (sequences + 1) * (self.sizes.window_bytes + (1 + rollback) * self.sizes.fixed_state_bytes)
