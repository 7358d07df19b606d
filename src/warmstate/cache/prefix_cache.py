"""The prefix cache takes a sequence from admission to release.

The KV ownership protocol and its names come from SGLang's radix cache.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from warmstate.cache.allocator import Allocator, CacheSpec
from warmstate.cache.checkpoints import CheckpointTable
from warmstate.cache.layout import Ending, PromptLayout
from warmstate.cache.lease import Lease
from warmstate.cache.policy.conversations import (
    origin_of,
    record_arrival,
    record_ending,
    record_release,
    record_resumption,
)
from warmstate.cache.policy.eviction import Evictor
from warmstate.cache.policy.eviction_score import POLICIES
from warmstate.cache.policy.placement import DefaultPlacement, Kind, Placement
from warmstate.cache.policy.reuse import ReuseModel
from warmstate.cache.promotion import Promoter
from warmstate.cache.sliding import SlidingWindows
from warmstate.cache.spans import NO_SLOT, Span
from warmstate.cache.tokens import Ids, TokenList, as_ids
from warmstate.cache.tree import Checkpoint, Match, MatchResult, RadixTree
from warmstate.cache.windows import NO_WINDOW, Window

MIN_BRANCH_TOKENS = 8  # A branch point nearer than this to a checkpoint gets none of its own.
GHOST_SHARE = 0.01  # The tokens of evicted entries may take this share of the budget, on top of it.
GHOST_BYTES_RANGE = (256 << 10, 256 << 20)
EARLIER_TOKENS = 96  # A match keeps so many tokens of the sequence that its prompt diverged from.
BYPASSED = MatchResult(Match(is_bypassed=True), None, None)


class PrefixCache:
    """Decides who owns which KV page and state slot. It holds no tensors, and is not thread-safe."""

    def __init__(
        self,
        spec: CacheSpec,
        *,
        policy: str = "value",
        placement: Placement | None = None,
        enabled: bool = True,
    ) -> None:
        if policy not in POLICIES:
            raise ValueError(f"unknown policy {policy!r}: choose from {', '.join(POLICIES)}")
        self.spec = spec
        self.enabled = enabled
        self.counts: Counter[str] = Counter()
        self.leases: dict[Lease, None] = {}
        self._lease_numbers = count()
        self.allocator = Allocator(spec)
        self.table = CheckpointTable(self.allocator)
        self._windows = SlidingWindows(self.allocator)
        self.reuse = ReuseModel()
        ghost_bytes = int(np.clip(GHOST_SHARE * spec.budget_bytes, *GHOST_BYTES_RANGE))
        self.tree = RadixTree(spec.page_size, ghost_bytes, on_forget=self.reuse.unwatch)
        self.evictor = Evictor(self.tree, self.table, POLICIES[policy](self.table, self.reuse), self.counts)
        placement = placement or DefaultPlacement()
        self.promoter = Promoter(self.tree, self.table, self.evictor, self.reuse, placement, self.counts)

    def peek(self, tokens: Sequence[int] | Ids, salt: str = "") -> Match:
        """Returns what `acquire` would find, but holds nothing and changes nothing."""
        return self._match(as_ids(tokens), salt).match

    def restorable(self, tokens: Ids, salt: str) -> int:
        """Returns `peek(...).restored`, without the cost of explaining it."""
        return self.tree.match_prefix(tokens, salt, self.spec.needs_checkpoints).match.restored

    def acquire(
        self,
        tokens: Sequence[int] | Ids | TokenList,
        salt: str = "",
        layout: PromptLayout | None = None,
        *,
        headroom: int = 0,
        resumed_prompt_length: int | None = None,
        prewarm: bool = False,
        prewarm_kind: Kind = Kind.PREWARM,
        must_run_from: int | None = None,
        bypass: bool = False,
    ) -> Lease | None:
        """Locks the usable prefix, and takes a slot and pages for the rest. Returns None if there is no room.

        A caller that needs the logits after every token from some position on names it as `must_run_from`.
        With `bypass`, the sequence neither reads the cache nor adds to it.
        """
        tokens = tokens if isinstance(tokens, TokenList) else TokenList(tokens)
        if not 0 < len(tokens) <= self.spec.max_tokens:
            raise ValueError(f"a prompt must have 1 to {self.spec.max_tokens} tokens, not {len(tokens)}")
        is_arrival = resumed_prompt_length is None and not prewarm
        matchable = tokens.ids if must_run_from is None else tokens.ids[: must_run_from + 1]
        uses_cache = self.enabled and not bypass
        match, last_node, record = self._match(matchable, salt) if uses_cache else BYPASSED
        lease = Lease(
            number=next(self._lease_numbers),
            tokens=tokens,
            salt=salt,
            prompt_length=resumed_prompt_length or len(tokens),
            layout=layout or PromptLayout(),
            match=match,
            # The split lets the lock cover exactly the usable prefix.
            last_node=self.tree.split(last_node, match.restored) if last_node else self.tree.root(salt),
            origin=origin_of(record, len(tokens) - match.seen, is_arrival),
            page_size=self.spec.page_size,
            prewarm=prewarm_kind if prewarm else None,
            uses_cache=uses_cache,
        )
        self.tree.inc_lock_ref(lease.last_node)
        source = lease.last_node.checkpoint if self.spec.needs_checkpoints else None
        if source:
            self.promoter.pin(lease, source)
            self._windows.begin(lease, source.window)
        self.leases[lease] = None
        # Capacity is checked only now, because the lock and the pin have shrunk what can be evicted.
        length = len(tokens) + headroom
        blocks = min(self._windows.missing(lease, length), self.spec.window_blocks)
        if not self._grow(lease, self._missing_pages(lease, length), 1, blocks):
            self._end(lease)
            return None
        lease.slot = self.allocator.take_slot()
        if uses_cache:
            # Where two scored prompts diverge, the logits after their last shared token are needed again.
            self._plan_saves(lease, lease.prompt_length - (must_run_from is not None))
            if not prewarm:
                self._count_prewarm_hit(lease)
            if is_arrival:
                record_arrival(self.reuse, lease, record)
                self.evictor.refresh_stalest()
            elif not prewarm:
                record_resumption(self.reuse, lease)
        return lease

    def reserve(self, lease: Lease, length: int) -> bool:
        """Makes sure that the lease has pages for `length` tokens. Returns False if there is no room now.

        With sliding windows it also makes sure of a block for the next token, and `prepare` takes the rest.
        """
        self._check_held(lease)
        pages, blocks = self._pages_to_reach(lease, length), self._windows.missing(lease, lease.computed + 1)
        return length <= self.spec.max_tokens and (
            not (pages or blocks) or self._grow(lease, pages, 0, blocks)
        )

    def reserve_free(self, lease: Lease, length: int) -> int:
        """Acts like `reserve`, but evicts nothing. Returns how many tokens the lease then has room for."""
        self._check_held(lease)
        pages, blocks = self._pages_to_reach(lease, length), self._windows.missing(lease, length)
        if (pages or blocks) and self.allocator.fits(pages, 0, blocks):
            self._take(lease, pages, blocks)
        return self._windows.reach(lease, lease.capacity)

    def propose(self, lease: Lease, position: int, kind: Kind) -> None:
        """Asks for a checkpoint at a position, or at the page boundary before it, if that is still ahead."""
        self._check_held(lease)
        position = lease.page_start(position)
        if lease.uses_cache and lease.computed < position <= len(lease.tokens):
            lease.proposals[position] = min(kind, lease.proposals.get(position, kind))

    def prepare(self, lease: Lease, stop: int | None = None) -> list[Span]:
        """Returns the spans that take the sequence to `stop`. Run them in order, and then `commit`.

        The spans end sooner if there is no room for so many rows of a sliding window.
        """
        self._check_held(lease)
        stop = len(lease.tokens) if stop is None else stop
        if lease.step_spans or not lease.computed < stop <= min(len(lease.tokens), lease.capacity):
            raise ValueError(f"cannot run to {stop}: commit the last step, then extend and reserve first")
        blocks = self._windows.missing(lease, stop)
        while blocks and not self._grow(lease, 0, 0, blocks, is_essential=False):
            blocks //= 2
        if (stop := self._windows.reach(lease, stop)) == lease.computed:
            raise ValueError("there is no block for the next token's window: reserve first")
        op = self.promoter.build_restore(lease)
        lease.step_saves = self.promoter.build_saves(lease, stop) if lease.uses_cache else []
        lease.step_spans = self.promoter.resolve(lease, op, lease.step_saves, stop)
        return list(lease.step_spans)

    def commit(self, lease: Lease) -> None:
        """Records that the prepared spans ran. This may replace `lease.pages` and the lease's slot."""
        self._check_held(lease)
        if not lease.step_spans:
            raise ValueError("nothing was prepared")
        inserts = lease.inserts_at_commit
        lease.computed = lease.step_spans[-1].stop
        if inserts:
            self.cache_unfinished_req(lease)
        self.promoter.commit(lease, lease.step_saves, lease.step_spans)
        self._windows.slide(lease)
        lease.step_saves, lease.step_spans = [], []
        if lease.proposals:
            lease.proposals = {end: kind for end, kind in lease.proposals.items() if end > lease.computed}
        self._honour_hints(lease)

    def fail(self, lease: Lease, invalidate: bool = True) -> None:
        """Ends a lease whose prepared span could not be restored, and caches nothing of that step."""
        self._check_held(lease)
        self.counts["failed_restores"] += 1
        if invalidate and lease.pinned and lease.pinned.valid:
            self.table.remove(lease.pinned)
            self.evictor.hints.drop(lease.pinned.node)
        self.abandon(lease)

    def abandon(self, lease: Lease) -> None:
        """Ends a lease whose prepared spans may have run in part, and caches nothing of that step."""
        self._check_held(lease)
        self.promoter.cancel(lease.step_saves)
        self._end(lease)

    def window_to_adopt(self, lease: Lease, length: int) -> Window:
        """Returns where to put the window at `length`, for a lease that has not run yet."""
        return self._windows.after_jump(lease, length)

    def adopt(self, lease: Lease, length: int) -> None:
        """Records that the lease's memory was filled up to `length` from outside, as from disk."""
        self._check_held(lease)
        self._windows.move(lease, self.window_to_adopt(lease, length))
        # Pretending that the last token has just run saves the state in the usual way.
        lease.computed = length - 1
        lease.linear_state_initialized = self.spec.state_bytes > 0
        lease.proposals = {end: kind for end, kind in lease.proposals.items() if end >= length}
        lease.proposals.setdefault(length, Kind.BRANCH)
        self.prepare(lease, length)
        self.commit(lease)

    def release(self, lease: Lease, finished: bool = True) -> None:
        """Ends a lease, and keeps its work. `finished` is False for an abort or a preemption."""
        self._check_held(lease)
        if lease.step_spans:
            raise ValueError("commit or fail the prepared step first")
        if not lease.prewarm:
            record_release(self.reuse, lease, finished)
        self.cache_finished_req(lease, lease.prewarm or (Kind.REPLY if finished else Kind.RESUME))

    def record_ending(self, lease: Lease, ending: Ending) -> None:
        """Records the finish type of a request with features. Call it before `release`, or straight after."""
        record_ending(self.reuse, lease, ending)
        self.evictor.consider_path(lease.last_node)

    def clear(self, salt_prefix: str = "") -> None:
        """Drops all that no running sequence needs under the salts with this prefix, hints and ghosts too."""
        for root in self.tree.roots_under(salt_prefix):
            self.evictor.evict_below(root)
        self.tree.forgotten.clear(salt_prefix)

    def set_time(self, seconds: float) -> None:
        """Advances the clock by which hints expire. Nothing else depends on real time."""
        self.evictor.set_time(seconds)

    def hold(self, checkpoint: Checkpoint) -> None:
        """Keeps a checkpoint and its KV in place while they are read, until `unhold`."""
        self.tree.inc_lock_ref(checkpoint.node)
        self.table.pin(checkpoint)

    def unhold(self, checkpoint: Checkpoint) -> None:
        self.table.unpin(checkpoint)
        self.tree.dec_lock_ref(checkpoint.node)
        self.evictor.consider_path(checkpoint.node)

    def cache_unfinished_req(self, lease: Lease) -> None:
        """Hands the whole pages that have been computed to the tree, and moves the lock to their end."""
        self._check_held(lease)
        page_size, old = self.spec.page_size, lease.last_node
        tokens = lease.tokens.ids[: lease.page_start(lease.computed)]
        if len(tokens) <= lease.cache_protected_len:
            return
        lease.last_node, duplicates = self.tree.insert(old, tokens, lease.pages, lease.prewarm)
        if duplicates:
            self._count_duplicates(old.end, lease, sum(map(len, duplicates)) * page_size)
            # This match is on KV alone, since stopping at a checkpoint would leave freed pages in the table.
            lease.pages = lease.pages.copy()
            for node, end in self.tree.walk(old, tokens):
                assert node.pages is not None
                lease.pages[(end - node.length) // page_size : end // page_size] = node.pages
            self.allocator.free_pages(np.concatenate(duplicates))
        self.tree.inc_lock_ref(lease.last_node)
        self.tree.dec_lock_ref(old)

    def cache_finished_req(self, lease: Lease, kind: Kind) -> None:
        """Inserts what was computed, saves the last state, frees the rest and unlocks."""
        self._check_held(lease)
        if lease.uses_cache:
            self.cache_unfinished_req(lease)
            node = lease.last_node
            holds_state = node.end == lease.computed and (
                lease.linear_state_initialized or lease.slot == NO_SLOT
            )
            if node.end > lease.match.restored and (holds_state or not self.spec.needs_checkpoints):
                self.promoter.watch(node, kind, lease)
                self.promoter.promote(lease.key(node.end), lease.slot, node, lease)
                lease.slot = NO_SLOT
            elif node.checkpoint and node.end > lease.match.restored:
                self.promoter.watch(node, kind, lease)
        self._end(lease)

    def _match(self, tokens: Ids, salt: str) -> MatchResult:
        found = self.tree.match_prefix(tokens, salt, self.spec.needs_checkpoints)
        forgotten, is_unsure = self.tree.forgotten.search(salt, tokens[: found.match.limit], found.match.seen)
        match = replace(found.match, forgotten=forgotten, is_unsure=is_unsure)
        if match.diverged:
            match = replace(match, earlier=self.tree.continuation(salt, tokens[: match.seen], EARLIER_TOKENS))
        return found._replace(match=match)

    def _check_held(self, lease: Lease) -> None:
        lease.check_open()
        if lease not in self.leases:
            raise ValueError("the lease belongs to another cache")

    def _end(self, lease: Lease) -> None:
        del self.leases[lease]
        lease.ended = True
        if lease.prewarm:
            self.counts["prewarm_wasted_tokens"] += lease.computed - lease.cache_protected_len
        self.promoter.unpin(lease)
        self.allocator.free_slot(lease.slot)
        self._windows.move(lease, NO_WINDOW)
        self.allocator.free_pages(lease.pages[lease.cache_protected_len // self.spec.page_size :])
        self.tree.dec_lock_ref(lease.last_node)
        self.evictor.consider_path(lease.last_node)

    def _missing_pages(self, lease: Lease, length: int) -> int:
        return -(-min(length, self.spec.max_tokens) // self.spec.page_size) - len(lease.pages)

    def _pages_to_reach(self, lease: Lease, length: int) -> int:
        # Taking a whole extent keeps sequences that decode together from interleaving their pages.
        return (
            self._missing_pages(lease, length + self.spec.extent_tokens - 1) if length > lease.capacity else 0
        )

    def _grow(self, lease: Lease, pages: int, slots: int, blocks: int, is_essential: bool = True) -> bool:
        score = math.inf
        if lease.prewarm:  # A prewarm may only evict what scores lower than its own result will.
            length = len(lease.tokens)
            score = self.evictor.policy.score_of_save(lease.prewarm, lease.origin, length, lease.last_node)
        alone = is_essential and len(self.leases) == 1 and not lease.prewarm
        if not self.evictor.make_room(pages, slots, score, blocks=blocks, override_hints=alone):
            return False
        self._take(lease, pages, blocks)
        return True

    def _take(self, lease: Lease, pages: int, blocks: int) -> None:
        if pages:
            lease.pages = np.concatenate([lease.pages, self.allocator.take_pages(pages)])
        if blocks:
            self._windows.grow(lease, blocks)

    def _plan_saves(self, lease: Lease, length: int) -> None:
        for position, kind in self.promoter.placement.in_prompt(length, lease.layout):
            if position <= lease.computed:  # A long history proposes thousands of these.
                continue
            # Nobody will repeat a prewarm, and the next turn resumes at its very end.
            unwanted = lease.prewarm and kind in (Kind.TURN, Kind.PROMPT)
            if not unwanted and (self.spec.needs_checkpoints or kind not in (Kind.LADDER, Kind.PARAGRAPH)):
                self.propose(lease, position, kind)
        if lease.prewarm and (end := lease.page_start(length)) in lease.proposals:
            lease.proposals[end] = lease.prewarm
        if not lease.prewarm and lease.match.seen - lease.computed >= MIN_BRANCH_TOKENS:
            self.propose(lease, lease.match.seen, Kind.BRANCH)
        for keep in lease.layout.keep:
            lease.keep.append(keep._replace(length=min(keep.length, lease.prompt_length - 1)))
            self.propose(lease, lease.keep[-1].length, Kind.BRANCH)
        self._honour_hints(lease)

    def _honour_hints(self, lease: Lease) -> None:
        for keep in [keep for keep in lease.keep if keep.length <= lease.computed]:
            lease.keep.remove(keep)
            within = (node for node in lease.last_node.ancestry() if node.end <= keep.length)
            if node := next((node for node in within if node.checkpoint), None):
                self.evictor.hints.keep(node, keep.seconds)

    def _count_prewarm_hit(self, lease: Lease) -> None:
        for node in lease.last_node.ancestry():
            if node.prewarmed:
                node.prewarm = None
                self.counts["prewarm_used_tokens"] += node.length

    def _count_duplicates(self, start: int, lease: Lease, tokens: int) -> None:
        """Counts a prewarm's work as wasted where the tree had it already, or a request has done it again."""
        if lease.prewarm:
            self.counts["prewarm_wasted_tokens"] += tokens
            return
        for node in lease.last_node.ancestry():
            if node.prewarmed and node.end > start:
                node.prewarm = None
                self.counts["prewarm_wasted_tokens"] += node.length
