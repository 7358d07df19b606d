"""A request as the scheduler sees it: tokens that the computed count has to catch up with.

Once it has been added, only the scheduler changes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from warmstate.cache import Kind, Lease, Match, PromptLayout
from warmstate.cache.scores import Scores
from warmstate.cache.tokens import TokenList
from warmstate.core.images import NO_IMAGES, PromptImages
from warmstate.core.plan import Mask
from warmstate.core.sampling import Sampling


@dataclass(eq=False)
class Request:
    tokens: TokenList
    max_tokens: int  # with 0 the prompt is only computed
    salt: str = ""
    layout: PromptLayout = field(default_factory=PromptLayout)
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    allowed: Mask | None = None  # the next token's grammar mask
    prewarm: bool = False
    prewarm_kind: Kind = Kind.PREWARM
    scores: Scores | None = None  # to be filled, for each token of the prompt
    forced: Sequence[int] = ()  # the next tokens, where a grammar leaves no other text
    images: PromptImages = NO_IMAGES
    branches: Sequence[int] = ()  # where prompts that are known to follow will part from this one

    prompt_length: int = field(init=False)
    arrival: int = 0  # in tokens that the scheduler had computed by then
    lease: Lease | None = None
    last_lease: Lease | None = None  # how a reply ended is known only after it has been released
    leader: "tuple[Request, int] | None" = None  # who computes a shared prefix for it, and up to where
    loading: bool = False
    paused: bool = False  # its client is not reading
    suspect: bool = False  # it was in a step that failed, so its next chunks run alone
    match: Match | None = None  # what the prompt got from the cache
    loaded_tokens: int = 0  # of those, from disk
    computed_tokens: int = 0
    scored: int = 1  # so many of `scores` are known; the first token has none
    drafts: tuple[int, ...] = ()  # that have run, and that no sample has been compared with yet
    follows_draft: bool = False  # its last token is a draft that has run, so the next needs only a check
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    finish_reason: str | None = None  # stop, length, abort or error
    error: str | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def from_disk(self) -> bool:
        return self.loaded_tokens > 0

    @property
    def needs_scores(self) -> bool:
        return self.scores is not None and self.scored < self.prompt_length

    def add_scores(self, start: int, scores: Scores) -> None:
        """Those of the tokens from `start` on, which leave no gap."""
        assert self.scores is not None and start <= self.scored
        self.scores[start : start + len(scores)] = scores
        self.scored = max(self.scored, start + len(scores))

    def longest(self, cache_tokens: int) -> int:
        """The length at which it ends. Its last token is never run, and so needs no page."""
        return min(self.prompt_length + self.max_tokens, cache_tokens + 1)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - (self.lease.computed if self.lease else 0)
