"""What the worker remembers of a sequence between steps, so that a plan carries only what changed.

All of it can be sent again, so a new worker can take over from the tokens alone.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.ops import Tensor
from warmstate.core.plan import NewSequence, PageChange
from warmstate.executor.penalties import History


@dataclass(slots=True)
class RunDrafts:
    """The drafts of a sequence's last chunk, which may still be checked and replayed."""

    tokens: tuple[int, ...]
    start: int  # the position of the first
    logits: Tensor  # after each
    journal_row: int  # of the first
    accepted: int = 0


class SequenceState:
    def __init__(self, new: NewSequence) -> None:
        self.sampling = new.sampling
        self.pages: NDArray[np.int32] = np.empty(0, np.int32)
        self.drafts: RunDrafts
        self.history: History | None = None
        if new.earlier_tokens is not None:
            self.history = History(new.prompt_length)
            self.history.extend(new.earlier_tokens)

    def change_pages(self, change: PageChange) -> None:
        self.pages = np.concatenate([self.pages[: change.kept], change.pages])

    def count(self, tokens: NDArray[np.int32]) -> None:
        """The next tokens of the sequence, for the penalties."""
        if self.history:
            self.history.extend(tokens)
