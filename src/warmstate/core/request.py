"""A request is a prompt's tokens, how to continue them, and how far the core has come with that."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from warmstate.cache import Kind, Lease, Match, PromptLayout
from warmstate.cache.layout import Storage
from warmstate.cache.tokens import Ids, TokenList
from warmstate.core.images import NO_IMAGES, PromptImages
from warmstate.core.penalties import History
from warmstate.core.plan import Mask
from warmstate.core.sampling import Sampling
from warmstate.core.scores import SCORE, Scores

if TYPE_CHECKING:
    from warmstate.frontend.output.calls import CallOptions
    from warmstate.frontend.output.text_stream import LineLimits


@dataclass(frozen=True)
class ChatOptions:
    """These options say how the reply to a chat is split into reasoning, text and tool calls."""

    in_reasoning: bool  # The prompt ends inside the reasoning.
    thinking_budget: int | None
    tools: list[dict[str, Any]]  # The model may call these.
    calls: "CallOptions"
    follows_result: bool = False  # The last message is a tool's result.


@dataclass(frozen=True)
class OutputOptions:
    """These options say how generated tokens become text, what constrains them, and where they stop."""

    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    keeps_stop: bool = False  # The text includes the string that stopped it.
    stop_tokens: tuple[int, ...] = ()  # These are added to the model's own.
    line_limits: "LineLimits | None" = None
    ignore_eos: bool = False
    hides_special_tokens: bool = True
    chat: ChatOptions | None = None
    grammar: str | None = None  # This constrains the whole reply.
    grammar_start: str = ""  # The prompt has already written this much of the reply.
    limits_numbers: bool = True  # A client that writes its own grammar says how long numbers may be.
    call_grammar: str | None = None  # This constrains each tool call that the reply opens.

    @property
    def has_grammar(self) -> bool:
        return bool(self.grammar or self.call_grammar)


@dataclass(eq=False)
class Request:
    """The frontend sets the fields, which never change. The core changes the other attributes as it works.

    `dataclasses.replace` copies only the fields, and so gives a request that has not begun.
    """

    prompt: Ids
    max_tokens: int = 0  # Zero only computes the prompt.
    salt: str = ""
    layout: PromptLayout = field(default_factory=PromptLayout)
    sampling: Sampling = field(default_factory=Sampling)
    output: OutputOptions = OutputOptions()
    scores_prompt: bool = False
    images: PromptImages = NO_IMAGES
    storage: Storage = Storage.DISK_IF_WORTHWHILE
    branches: Sequence[int] = ()  # Prompts that are known to follow will part from this one here.
    pooling: str | None = None  # This asks for the prompt's hidden states, pooled by mean, cls or last.
    pair_start: int | None = None  # An encoder's second text begins at this token.
    prewarm: bool = False
    prewarm_kind: Kind = Kind.PREWARM
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # A prewarm shares its reply's id.

    def __post_init__(self) -> None:
        self.prompt_length = len(self.prompt)
        self.stop_tokens: frozenset[int] = frozenset()
        self.allowed: Mask | None = None  # The grammar allows these tokens next.
        self.forced: Sequence[int] = ()  # The grammar leaves no other text than these next tokens.
        self.history: History | None = None  # The penalties count tokens here.

        self.arrival = 0  # The scheduler had computed so many tokens when the request arrived.
        self.lease: Lease | None = None
        self.last_lease: Lease | None = None  # How a reply ended is known only after its lease has ended.
        self.leader: tuple[Request, int] | None = None  # That request computes a shared prefix up to there.
        self.loading = False  # Its prefix is being read from disk.
        self.paused = False  # Its client is not reading.
        self.suspect = False  # Its last step failed, so its next chunk runs alone.
        self.match: Match | None = None  # The prompt got this from the cache.
        self.loaded_tokens = 0  # So many of the restored tokens came from disk.
        self.computed_tokens = 0
        self.scored = 1  # So many of the scores are known. The first token has none.
        self.pooled: NDArray[np.float32] | None = None
        self.finish_reason: str | None = None  # This is stop, length, abort or error.
        self.error: str | None = None

        self.drafts: tuple[int, ...] = ()  # These have run, and are still to be compared with samples.
        self.first_draft_row = 0  # This is where its drafts begin among those of the whole step.
        self.follows_draft = False  # Its last token is an accepted draft, whose logits are known already.
        self.drafted_tokens = 0
        self.accepted_tokens = 0

    @cached_property
    def tokens(self) -> TokenList:
        """Returns the prompt and what has been generated."""
        return TokenList(self.prompt)

    @cached_property
    def scores(self) -> Scores | None:
        return np.zeros(self.prompt_length, SCORE) if self.scores_prompt else None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        """Returns how many of its tokens have not been computed."""
        return len(self.tokens) - (self.lease.computed if self.lease else 0)

    @property
    def has_begun(self) -> bool:
        return bool(self.computed_tokens or self.generated)

    @property
    def uses_cache(self) -> bool:
        return self.storage != Storage.NONE

    @property
    def from_disk(self) -> bool:
        return self.loaded_tokens > 0

    @property
    def needs_scores(self) -> bool:
        return self.scores_prompt and self.scored < self.prompt_length

    def resumed(self, generated: Sequence[int], match: Match | None) -> "Request":
        """Returns a copy for a new core, which goes on after the tokens that the client already has."""
        request = replace(self, scores_prompt=self.scores_prompt and not generated)
        if generated:
            request.tokens.extend(generated)
            request.match = match
        return request

    def record_match(self, match: Match) -> None:
        """Records what an admission found. After a preemption, the request's own work is no cache hit."""
        if self.match is None or not self.has_begun:
            self.match, self.loaded_tokens = match, 0
        elif not self.generated and match.restored < self.match.restored:
            lost = max(self.match.restored, self.match.proposed)
            self.match = replace(self.match, restored=match.restored, proposed=lost)

    def add_scores(self, start: int, scores: Scores) -> None:
        """Adds the scores of the tokens from `start` on, which must leave no gap."""
        assert self.scores is not None and start <= self.scored
        self.scores[start : start + len(scores)] = scores
        self.scored = max(self.scored, start + len(scores))

    def longest(self, cache_tokens: int) -> int:
        """Returns the length at which it ends. Its last token is never run, and so needs no page."""
        return min(self.prompt_length + self.max_tokens, cache_tokens + 1)
