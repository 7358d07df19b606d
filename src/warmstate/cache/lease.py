"""What one running sequence holds."""

from dataclasses import dataclass, field

from warmstate.cache.policy.placement import Keep, Kind, PromptLayout
from warmstate.cache.policy.reuse import Lineage
from warmstate.cache.spans import NO_SLOT, Span
from warmstate.cache.tokens import Ids, PrefixHasher, PrefixKey, TokenList
from warmstate.cache.tree import Checkpoint, Node


@dataclass(frozen=True)
class Match:
    """How much of a prompt the cache knows: restored <= matched <= seen < the prompt's length."""

    restored: int = 0  # tokens with KV and, at their end, a checkpoint
    matched: int = 0  # tokens with KV
    seen: int = 0  # tokens that some earlier sequence began with, cached or not
    diverged: bool = False  # that sequence went on differently
    at_turn: bool = False  # and it did so just where its template was expected to
    checkpoint_evicted: bool = False  # a deeper checkpoint was wanted within `matched`, and is not there


@dataclass(slots=True)
class Save:
    """A proposal that the running step will pass."""

    key: PrefixKey
    kind: Kind
    granted: bool = False
    replacement: int = NO_SLOT
    rolling: bool = False


@dataclass(eq=False)
class Lease:
    """Token ranges and their owners:

    [0, cache_protected_len)         pages of the tree, locked through `last_node`
    [cache_protected_len, computed)  private pages that hold KV
    [computed, capacity)             private pages, not written yet
    """

    tokens: TokenList
    salt: str
    prompt_length: int
    layout: PromptLayout
    match: Match
    pages: Ids  # the token-to-page table: replaced when it changes, never written to
    computed: int
    last_node: Node
    slot: int
    hasher: PrefixHasher
    lineage: Lineage
    page_size: int
    prewarm: Kind | None  # of the mark at its end, if it is one
    linear_state_initialized: bool = False  # whether the live slot's content is valid
    pinned: Checkpoint | None = None  # where a cold slot will be restored from
    proposals: dict[int, Kind] = field(default_factory=dict)  # in the prompt, and not reached yet
    keep: list[Keep] = field(default_factory=list)
    rungs: list[Checkpoint] = field(default_factory=list)  # saved while decoding, to be thinned out
    step_stop: int | None = None  # set from `prepare` until `commit` or `fail`
    step_saves: list[Save] = field(default_factory=list)
    step_spans: list[Span] = field(default_factory=list)
    ended: bool = False

    @property
    def cache_protected_len(self) -> int:
        return self.last_node.end

    def extend(self, tokens: list[int]) -> None:
        """Append generated tokens."""
        self.check_open()
        self.tokens.extend(tokens)

    def check_open(self) -> None:
        if self.ended:
            raise ValueError("the lease was released or has failed, and holds no memory: acquire a new one")
