"""What a backend needs to draw tokens where its logits are, so that they need not come to the host."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.matrix import Floats
from warmstate.backends.ops import Backend, Tensor
from warmstate.backends.rows import HostRows, RowStore
from warmstate.core.plan import Mask

NO_DRAW = -1  # the best score is not finite


class Draw(NamedTuple):
    temperature: float  # 0 takes the best token
    top_k: int  # 0 for no limit
    top_p: float
    min_p: float
    uniform: float
    changed_tokens: NDArray[np.int64]  # each only once
    changes: Floats  # for each, a repetition penalty and then what is added
    allowed: Mask | None


@runtime_checkable
class Drawing(RowStore, Protocol):
    def draw(self, rows: Sequence[Tensor], draws: Sequence[Draw], known_tokens: int) -> list[int]:
        """A token for each row of logits."""


def rows_of(backend: Backend) -> RowStore:
    return backend if isinstance(backend, Drawing) else HostRows(backend)
