"""The step plan and its result: plain data, and all that scheduler and worker share."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from warmstate.sampling import Sampling

NO_SLOT = -1


@dataclass(slots=True)
class LinearStateCacheOp:
    """One row's dealings with recurrent state. An empty hash asks for nothing."""

    linear_state_id: int = NO_SLOT  # the live slot, which the row overwrites
    restore_prefix_hash: bytes = b""
    restore_src_slot_id: int = NO_SLOT
    save_prefix_hash: bytes = b""
    save_dst_slot_id: int = NO_SLOT  # the live slot again, if the save was granted


@dataclass(slots=True)
class Span:
    """The tokens [start, stop) of a sequence, to run as one row of a step."""

    start: int
    stop: int
    op: LinearStateCacheOp
    linear_state_initialized: bool


@dataclass(slots=True)
class Draw:
    """How to choose the token that follows a chunk."""

    sampling: Sampling
    prompt_length: int
    history: NDArray[np.int32] | None = None  # every token so far, if a penalty needs them
    allowed: NDArray[np.int32] | None = None  # one bit a token, if a grammar restricts them


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step: consecutive rows, each starting from the slot of the one before."""

    tokens: NDArray[np.int32]
    pages: NDArray[np.int32]  # the page table, from position 0
    spans: list[Span]
    draw: Draw | None = None


@dataclass(frozen=True, slots=True)
class Piece:
    """A file that holds the KV of the tokens [start, stop) and, if `with_state`, the state at `stop`."""

    path: str
    start: int
    stop: int
    with_state: bool


@dataclass(slots=True)
class Transfer:
    """Files to read into, or write from, a page table and a slot. It runs beside the steps."""

    id: int
    pieces: list[Piece]
    pages: NDArray[np.int32]
    slot: int
    skip: int = 0  # a load leaves the KV of this many tokens alone: their pages are shared
    delete: list[str] = field(default_factory=list)  # before a store, to make room


@dataclass(slots=True)
class StepPlan:
    chunks: list[Chunk] = field(default_factory=list)
    loads: list[Transfer] = field(default_factory=list)
    stores: list[Transfer] = field(default_factory=list)
    release_extents: list[int] = field(default_factory=list)
    release_slots: list[int] = field(default_factory=list)
    spare_slots: list[int] = field(default_factory=list)  # free ones, to be made resident


@dataclass(slots=True)
class Sample:
    token: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = field(default_factory=list)


@dataclass(slots=True)
class TransferResult:
    id: int
    seconds: float = 0.0
    error: str | None = None
    path: str | None = None  # the file at fault


@dataclass(slots=True)
class StepResult:
    samples: dict[int, Sample] = field(default_factory=dict)  # by chunk
    failed: dict[int, int] = field(default_factory=dict)  # by chunk: the first row with no state to restore
    errors: dict[int, str] = field(default_factory=dict)  # by chunk: why no token could be drawn
    transfers: list[TransferResult] = field(default_factory=list)  # those that ended since the last step
    state_copies: int = 0
    seconds: float = 0.0
