"""Sizes the steps that mix prompt tokens with decodes, so that a stream's tokens keep coming.

The sizes follow from the executor's times, since a prompt token may cost a tenth of a decode step on one
machine and a thousandth on another. Nothing here reads a clock.
"""

from collections import defaultdict, deque

GAP_STEPS = 8  # A mixed step may take as long as so many steps that only decode.
UNNOTICED_SECONDS = 0.05  # It may always take so long, since a shorter gap is not worth a slower prefill.
LEAST_PROMPT_TOKENS = 4
FIRST_ROWS = 16
MOST_ROWS = 1 << 30
# A decode step is timed so many times, and the fastest counts, since the first also builds its program.
DECODE_TIMES = 2
RETIME_STEPS = 64  # After so many mixed steps in a row, one only decodes, to show what that takes by now.


class Pacing:
    def __init__(self) -> None:
        self._rows = FIRST_ROWS  # A mixed step may have so many tokens, its decodes included.
        self._decode_seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=DECODE_TIMES))
        self._mixed_steps = 0
        self._is_noticeable = False  # The last mixed step took longer than UNNOTICED_SECONDS.

    def prompt_tokens(self, decodes: int) -> int:
        """Returns how many prompt tokens may share a step with so many decodes. It is 0 to time those."""
        is_timed = len(self._times_of(decodes)) == DECODE_TIMES and self._mixed_steps < RETIME_STEPS
        if self._is_noticeable and not is_timed:
            return 0
        return max(LEAST_PROMPT_TOKENS, self._rows - decodes)

    def record(self, decodes: int, prompt_tokens: int, seconds: float) -> None:
        """Takes the time of a step that had decodes, and no draft tokens."""
        if not prompt_tokens:
            self._times_of(decodes).append(seconds)
            self._mixed_steps = 0
            return
        self._mixed_steps += 1
        self._is_noticeable = seconds > UNNOTICED_SECONDS
        allowed_seconds = max(UNNOTICED_SECONDS, GAP_STEPS * min(self._times_of(decodes), default=0))
        # A step's time grows more slowly than its rows, so this errs on the short side for a longer step.
        rows = (decodes + prompt_tokens) * allowed_seconds / seconds if seconds else MOST_ROWS
        # A step that ended early because its prompt did is no reason to shorten the next.
        if seconds > allowed_seconds or rows > self._rows:
            self._rows = _rounded_down(int(rows))

    def _times_of(self, decodes: int) -> deque[float]:
        return self._decode_seconds[(decodes - 1).bit_length()]


def _rounded_down(rows: int) -> int:
    """Returns one of 8, 12, 16, 24, 32, 48 and so on, since each size needs a program or a graph."""
    dropped_bits = max(0, rows.bit_length() - 2)
    return rows >> dropped_bits << dropped_bits
