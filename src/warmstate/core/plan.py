"""The scheduler describes a step to the executor with a plan, and gets a result back."""

import sys
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.allocator import Units
from warmstate.cache.spans import NO_SLOT, Span
from warmstate.cache.windows import NO_WINDOW, Window
from warmstate.core.images import Image, ImageRows
from warmstate.core.penalties import History
from warmstate.core.sampling import Sampling
from warmstate.core.scores import Scores

MAX_DRAFTS = 31  # One sequence has at most so many draft tokens in a step.
MAX_STEP_DRAFTS = 64  # All sequences together have at most so many.

Mask = NDArray[np.int32]  # A mask has one bit for each token of the vocabulary.


@dataclass(frozen=True)
class ExecutorLimits:
    """An executor that runs sequences in a memory of its own limits what a plan may ask."""

    sequences: int = sys.maxsize  # So many requests may run at once.
    tokens: int = sys.maxsize  # They may have so many tokens in all.
    scored_tokens: int = sys.maxsize  # A step may have so many prompt tokens if any of them is scored.
    drafts: int = MAX_DRAFTS
    drafts_only_alone: bool = False  # A step with several sequences may have no draft tokens.
    copies_checkpoints: bool = False  # Each checkpoint interrupts the forward pass, and costs a copy.
    whole_prompts: bool = False  # A prompt cannot be cut into chunks, so a step may run over its length.


class SequenceInfo(NamedTuple):
    """Such an executor needs to know whose chunk it runs."""

    number: int  # This is the number of the sequence's lease.
    salt: str | None  # A sequence that bypasses the cache has none.
    tokens: NDArray[np.int32]  # These are all of its tokens, including those that later chunks will run.
    is_cached_now: bool  # The cache takes the sequence's KV when this step ends.


NO_SEQUENCE = SequenceInfo(-1, None, np.empty(0, np.int32), is_cached_now=False)


@dataclass(slots=True)
class SamplingRules:
    """These rules decide how one token is drawn."""

    sampling: Sampling
    history: History | None = None  # Only penalties need it.
    allowed: Mask | None = None  # Without a mask, any token is allowed.
    drawn: int | None = None  # The executor sets this if its backend has drawn the token by these rules.


@dataclass(slots=True)
class Chunk:
    """A chunk is one sequence's share of a step. Each of its tokens is one row of the step's activations."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]  # These are rotary positions. The spans say where the KV goes.
    spans: list[Span]  # Each span starts from the state that the one before saved.
    pages: NDArray[np.int32]  # This is the page table, from token 0.
    output_rows: tuple[int, ...] = ()  # These rows need logits.
    rules: SamplingRules | None = None  # Rules ask for a token to be sampled after the last output row.
    drafts: tuple[int, ...] = ()  # Draft tokens run too, but change no state slot.
    head_drafts: int = 0  # The MTP head is to propose so many draft tokens, in place of `drafts`.
    scored_rows: range = range(0)  # The logits of these rows score the prompt's next tokens.
    scored_tokens: NDArray[np.int32] | None = None
    first_draft_row: int = 0  # A replay's tokens begin here among the last step's drafts.
    images: tuple[ImageRows, ...] = ()  # Only images that the last result called ready may be used.
    window: Window = NO_WINDOW  # This is the page table of the sliding windows.
    block_copy: tuple[int, int] | None = None  # Before the chunk runs, this block is copied to that one.
    sequence: SequenceInfo = NO_SEQUENCE
    pooling: str | None = None  # The chunk ends a prompt whose hidden states are to be pooled in this way.
    pair_start: int | None = None

    @property
    def start(self) -> int:
        return self.spans[0].start

    @property
    def stop(self) -> int:
        return self.spans[-1].stop


@dataclass(slots=True)
class Verification:
    """A sequence's last sample was its next draft token, so the logits after that draft can be sampled."""

    draft_row: int  # The rows count the drafts of the last step.
    rules: SamplingRules
    position: int


@dataclass(frozen=True, slots=True)
class Piece:
    """A piece is a file with the KV of the tokens [start, stop) and, if `with_state`, the state at `stop`."""

    path: str
    start: int
    stop: int
    with_state: bool


@dataclass(slots=True)
class Upkeep:
    """Upkeep is what a store does to the cache folder before it writes, in the order of these fields."""

    delete: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)  # These files get the present as their modification time.
    budget_level: int | None = None  # The folder records this level of the write budget.
    labels: list[str] = field(default_factory=list)  # These empty files are made.

    def __bool__(self) -> bool:
        return bool(self.delete or self.used or self.labels)


@dataclass(slots=True)
class Transfer:
    """A transfer reads files into a page table and a slot, or writes them from there, beside the steps."""

    id: int
    pieces: list[Piece]
    pages: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    slot: int = NO_SLOT
    window: Window = NO_WINDOW
    skip: int = 0  # A load leaves the KV of so many tokens alone, since their pages are shared.
    upkeep: Upkeep = field(default_factory=Upkeep)


@dataclass(slots=True)
class StepPlan:
    """A plan has either chunks, verifications or replays. The last two follow chunks with draft tokens."""

    chunks: list[Chunk] = field(default_factory=list)
    verifications: list[Verification] = field(default_factory=list)
    replays: list[Chunk] = field(default_factory=list)  # A replay advances the state over accepted drafts.
    images: list[Image] = field(default_factory=list)  # These are encoded beside the chunks, or kept.
    loads: list[Transfer] = field(default_factory=list)
    stores: list[Transfer] = field(default_factory=list)
    release: Units = field(default_factory=Units)  # This free memory goes back to the system.
    spare_slots: list[int] = field(default_factory=list)  # These free slots are to be made resident.
    leases: Set[int] = frozenset()  # The cache has taken the KV and the state of every sequence but these.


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
    path: str | None = None  # This file caused the error.
    is_drive_full: bool = False
    deletion_error: str | None = None


@dataclass(slots=True)
class ChunkResult:
    samples: list[Sample] = field(default_factory=list)  # An executor gives one, and a trace all of a reply.
    drafts: tuple[int, ...] = ()  # These draft tokens ran.
    first_draft_row: int = 0  # They begin here among the drafts of the whole step.
    are_from_head: bool = False
    scores: Scores | None = None  # Each scored row has one.
    pooled: NDArray[np.float32] | None = None
    unrestored_span: int | None = None  # The chunk did not run, because this span had no state to start from.
    error: str | None = None  # The chunk ran, but no token could be sampled.


@dataclass(slots=True)
class StepResult:
    chunks: list[ChunkResult] = field(default_factory=list)  # Each chunk, verification or replay has one.
    fault: str | None = None  # The forward pass raised this, so no chunk's pages or slots can be trusted.
    transfers: list[TransferResult] = field(default_factory=list)  # These have ended since the last step.
    ready_images: frozenset[bytes] = frozenset()  # The next step may use the images with these digests.
    encoded_images: int = 0
    state_copies: int = 0
    copied_tokens: Counter[str] = field(default_factory=Counter)  # These crossed to or from a context.
    seconds: float = 0.0
    forward_seconds: float = 0.0  # The forward pass or the replay took so much of `seconds`.
    head_pass_seconds: float | None = None  # The MTP head took so long for each draft token.
