"""A lease is all that one running sequence holds in the cache."""

from dataclasses import dataclass, field

from warmstate.cache.layout import Keep, PromptLayout
from warmstate.cache.policy.placement import Kind
from warmstate.cache.policy.reuse import Origin
from warmstate.cache.spans import NO_SLOT, Span
from warmstate.cache.tokens import PrefixHasher, PrefixKey, TokenList
from warmstate.cache.tree import Checkpoint, Match, Node
from warmstate.cache.windows import NO_WINDOW, Window


@dataclass(slots=True)
class Save:
    """A save is a proposed checkpoint that the running step will pass."""

    key: PrefixKey
    kind: Kind
    is_temporary: bool  # The checkpoint is thinned out as the reply grows.
    granted: bool = False
    replacement: int = NO_SLOT  # The sequence goes on in this slot, since the checkpoint takes its own.


@dataclass(eq=False)
class Lease:
    """A lease's tokens fall into three ranges:

    [0, cache_protected_len)         The tree owns these pages, and `last_node` locks them.
    [cache_protected_len, computed)  These pages are private, and hold KV.
    [computed, capacity)             These pages are private, and are not written yet.
    """

    number: int  # No other lease of the cache has had this number.
    tokens: TokenList
    salt: str
    prompt_length: int
    layout: PromptLayout
    match: Match
    last_node: Node
    origin: Origin
    page_size: int
    prewarm: Kind | None  # A prewarm saves its last checkpoint as this kind.
    uses_cache: bool  # If this is not set, the lease neither reads the cache nor adds to it.
    slot: int = NO_SLOT
    linear_state_initialized: bool = False  # The live slot's content is valid.
    pinned: Checkpoint | None = None  # A cold slot will be restored from this.
    window: Window = NO_WINDOW  # This covers the window at `computed`, and some tokens after it.
    block_copy: tuple[int, int] | None = None  # The next step must first copy this block to that one.
    proposals: dict[int, Kind] = field(default_factory=dict)  # These prompt positions are still ahead.
    keep: list[Keep] = field(default_factory=list)
    temporary: list[Checkpoint] = field(default_factory=list)  # The reply will thin these out.
    step_saves: list[Save] = field(default_factory=list)
    step_spans: list[Span] = field(default_factory=list)  # This is empty except from `prepare` to `commit`.
    ended: bool = False

    def __post_init__(self) -> None:
        self.pages = self.last_node.path_pages()  # The page table is replaced on a change, never written to.
        self.computed = self.last_node.end
        self._hasher = PrefixHasher(self.salt)

    @property
    def cache_protected_len(self) -> int:
        return self.last_node.end

    @property
    def capacity(self) -> int:
        return len(self.pages) * self.page_size

    @property
    def inserts_at_commit(self) -> bool:
        """Tells whether the tree takes the KV once the prepared spans have run, and not only at release."""
        return self.uses_cache and (bool(self.step_saves) or self.computed < self.prompt_length)

    def page_start(self, position: int) -> int:
        return position - position % self.page_size

    def key(self, length: int) -> PrefixKey:
        """Returns the key of the first `length` tokens. The length must never be less than the last one."""
        return self._hasher.key(self.tokens.ids, length)

    def extend(self, tokens: list[int]) -> None:
        """Appends generated tokens."""
        self.check_open()
        self.tokens.extend(tokens)

    def check_open(self) -> None:
        if self.ended:
            raise ValueError("the lease was released or has failed, and holds no memory: acquire a new one")
