"""Keeps logits and hidden states where a backend computes them, and lets it draw tokens there."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.batch import Batch
from warmstate.backends.matrix import Floats
from warmstate.backends.ops import Backend, Tensor, Weight
from warmstate.core.plan import Mask


class RowStore(Protocol):
    def run_rows(self, forward: Callable[[], Tensor], batch: Batch) -> Tensor:
        """Does what `Backend.run` does, but leaves the result where it is. It indexes like an array."""

    def multiply_rows(self, x: Tensor, weight: Weight, outputs: int, cap: float) -> Tensor:
        """Does what `Backend.multiply` does, but leaves the result where it is."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Returns a copy of the parts, one below the other."""

    def set_inputs(self, batch: Batch, first_columns: Floats, last_columns: Tensor) -> None: ...

    def to_host(self, x: Tensor) -> Floats: ...

    def from_host(self, x: Floats) -> Tensor: ...


class HostRows:
    """Adapts a backend whose results are NumPy's arrays."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def run_rows(self, forward: Callable[[], Tensor], batch: Batch) -> Floats:
        return self._backend.run(forward, batch)

    def multiply_rows(self, x: Floats, weight: Weight, outputs: int, cap: float) -> Floats:
        return self._backend.multiply(x, weight, outputs, cap)

    def join(self, parts: Sequence[Floats]) -> Floats:
        return np.concatenate(parts)

    def set_inputs(self, batch: Batch, first_columns: Floats, last_columns: Floats) -> None:
        batch.inputs = np.concatenate([first_columns, last_columns], axis=1)

    def to_host(self, x: Floats) -> Floats:
        return x

    def from_host(self, x: Floats) -> Floats:
        return x


NO_DRAW = -1  # This stands for a token when none was drawn, as when the best score is not finite.


class Draw(NamedTuple):
    temperature: float  # Zero takes the best token.
    top_k: int  # Zero sets no limit.
    top_p: float
    min_p: float
    uniform: float
    changed_tokens: NDArray[np.int64]  # No token appears twice.
    changes: Floats  # Each has a repetition penalty, and then a value to add.
    allowed: Mask | None


@runtime_checkable
class Drawing(RowStore, Protocol):
    def draw(self, rows: Sequence[Tensor], draws: Sequence[Draw], known_tokens: int) -> list[int]:
        """Returns a token for each row of logits."""


class PlainDraw(NamedTuple):
    """A plain draw chooses among the model's own best tokens, with no mask, bias or penalty."""

    top_k: int  # A greedy draw has 1.
    temperature: float
    top_p: float
    min_p: float
    uniform: float


@runtime_checkable
class PlainDrawing(Protocol):
    def draw_plainly(self, logits: Floats, rules: PlainDraw) -> int:
        """Returns the token that the sampler would draw, but sooner, or NO_DRAW. Any thread may call this."""


def rows_of(backend: Backend) -> RowStore:
    return backend if isinstance(backend, Drawing) else HostRows(backend)
