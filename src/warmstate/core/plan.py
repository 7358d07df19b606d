"""The step plan and its result: plain data, and all that scheduler and worker share."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.spans import Span
from warmstate.core.images import Image, ImageRows
from warmstate.core.penalties import History
from warmstate.core.sampling import Sampling
from warmstate.core.scores import Scores

MAX_DRAFTS = 31  # of one sequence in a step
MAX_STEP_DRAFTS = 64  # of all of them

Mask = NDArray[np.int32]  # one bit a token of the vocabulary


@dataclass(slots=True)
class SamplingRules:
    """These rules decide how one token is drawn."""

    sampling: Sampling
    history: History | None = None  # Only penalties need it.
    allowed: Mask | None = None  # None allows any token.


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step. Each of its tokens is one row of the step's activations."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]  # rotary ones, as in `Batch`; where the KV goes is for the spans to say
    spans: list[Span]  # consecutive, each starting from the state that the one before saved
    pages: NDArray[np.int32]  # This is the page table, from token 0.
    output_rows: tuple[int, ...] = ()  # those that need logits; a token is sampled after the last
    rules: SamplingRules | None = None  # With these, a token is sampled after the last output row.
    drafts: tuple[int, ...] = ()  # guesses at the next tokens: they run too, but change no state slot
    head_drafts: int = 0  # instead, the worker drafts so many with the model's own head
    scored_rows: range = range(0)  # those whose logits score the prompt's next token
    scored_tokens: NDArray[np.int32] | None = None  # those next tokens
    first_draft_row: int = 0  # A replay's tokens begin here among the last step's drafts.
    images: tuple[ImageRows, ...] = ()  # only of those that the last step's result called ready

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
    """It has chunks, checks or replays, and only one of the three. The last two follow chunks with drafts."""

    chunks: list[Chunk] = field(default_factory=list)
    verifications: list[Verification] = field(default_factory=list)
    replays: list[Chunk] = field(default_factory=list)  # accepted drafts, to go from journal to state
    images: list[Image] = field(default_factory=list)  # to be encoded beside the chunks, or kept if they are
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
class ChunkResult:
    samples: list[Sample] = field(default_factory=list)  # a worker gives one; a trace, its whole reply
    drafts: tuple[int, ...] = ()  # that ran
    first_draft_row: int = 0  # They begin here among the drafts of the whole step.
    are_from_head: bool = False
    scores: Scores | None = None  # one for each scored row
    unrestored_span: int | None = None  # the first that had no state to start from: the chunk did not run
    error: str | None = None  # the chunk ran, but no token could be sampled


@dataclass(slots=True)
class StepResult:
    chunks: list[ChunkResult] = field(default_factory=list)  # one for each chunk, check or replay
    fault: str | None = None  # the forward pass raised this, so no chunk's pages or slots can be trusted
    transfers: list[TransferResult] = field(default_factory=list)  # those that ended since the last step
    ready_images: frozenset[bytes] = frozenset()  # of the plan's, by digest: the next step may use them
    encoded_images: int = 0
    state_copies: int = 0
    seconds: float = 0.0
    forward_seconds: float = 0.0  # of those, in the forward pass or the replay
    head_pass_seconds: float | None = None  # and for each draft of the head
