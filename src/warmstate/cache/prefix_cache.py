"""The prefix cache: a sequence's life from admission to release.

The KV ownership protocol and its names come from SGLang's radix cache.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from warmstate.cache.allocator import Allocator, CacheSpec
from warmstate.cache.checkpoints import CheckpointTable
from warmstate.cache.lease import Lease, Match
from warmstate.cache.matching import MatchResult, match_prefix, survey
from warmstate.cache.policy.eviction import Evictor
from warmstate.cache.policy.eviction_score import POLICIES, IsStored
from warmstate.cache.policy.lineage import lineage_of, record_arrival, record_resumption
from warmstate.cache.policy.placement import DefaultPlacement, Kind, Placement, PromptLayout
from warmstate.cache.policy.reuse import ReuseModel
from warmstate.cache.policy.signs import Ending
from warmstate.cache.promotion import Promoter
from warmstate.cache.spans import NO_SLOT, Span
from warmstate.cache.tokens import Ids, PrefixHasher, TokenList, as_ids
from warmstate.cache.tree import Checkpoint, RadixTree

MIN_BRANCH_TOKENS = 8  # a branch point nearer than this to a checkpoint gets none of its own
GHOST_SHARE = 0.01  # of the budget, on top of it, for the tokens of evicted entries
GHOST_BYTES_RANGE = (256 << 10, 256 << 20)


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
        self.allocator = Allocator(spec)
        self.table = CheckpointTable(self.allocator)
        self._stateful = spec.state_bytes > 0
        self.reuse = ReuseModel()
        self._placement = placement or DefaultPlacement()
        ghost_bytes = int(np.clip(GHOST_SHARE * spec.budget_bytes, *GHOST_BYTES_RANGE))
        self.tree = RadixTree(spec.page_size, ghost_bytes, on_forget=self.reuse.retire)
        self.is_stored: IsStored = lambda key: False  # a disk tier answers this
        valuer = POLICIES[policy](spec, self.reuse, lambda key: self.is_stored(key))
        self.evictor = Evictor(self.allocator, self.tree, self.table, valuer, self.counts)
        self.promoter = Promoter(
            self.allocator, self.tree, self.table, self.evictor, self.reuse, self._placement, self.counts
        )

    def peek(self, tokens: Sequence[int] | Ids, salt: str = "") -> Match:
        """What `acquire` would find. Holds nothing and changes nothing."""
        return survey(self.tree, as_ids(tokens), salt, self._stateful)[0]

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
    ) -> Lease | None:
        """Lock the usable prefix, and take a slot and pages for the rest. None if there is no room now.

        A caller that needs the logits after every token from some position on names it as `must_run_from`.
        """
        tokens = tokens if isinstance(tokens, TokenList) else TokenList(tokens)
        if not 0 < len(tokens) <= self.spec.max_tokens:
            raise ValueError(f"a prompt must have 1 to {self.spec.max_tokens} tokens, not {len(tokens)}")
        is_arrival = resumed_prompt_length is None and not prewarm
        matchable = tokens.ids if must_run_from is None else tokens.ids[: must_run_from + 1]
        found = match_prefix(self.tree, matchable, salt, self._stateful)
        lease = Lease(
            tokens=tokens,
            salt=salt,
            prompt_length=resumed_prompt_length or len(tokens),
            layout=layout or PromptLayout(),
            match=found.match,
            pages=found.indices,
            computed=found.cache_protected_len,
            last_node=found.last_node,
            slot=NO_SLOT,
            hasher=PrefixHasher(salt),
            lineage=lineage_of(found, len(tokens), is_arrival),
            page_size=self.spec.page_size,
            prewarm=prewarm_kind if prewarm else None,
        )
        self.tree.inc_lock_ref(lease.last_node)
        if self._stateful and lease.last_node.checkpoint:
            self.promoter.pin(lease, lease.last_node.checkpoint)
        self.leases[lease] = None
        # Only now is capacity checked: the lock and the pin have shrunk what can be evicted.
        if not self._grow(lease, len(tokens) + headroom, slots=1):
            self._let_go(lease)
            return None
        lease.slot = self.allocator.take_slot()
        if self.enabled:
            # Where two scored prompts part, the logits after their last shared token are needed again.
            self._plan_saves(lease, lease.prompt_length - (must_run_from is not None))
            if is_arrival:
                self._learn_from(lease, found)
            elif not prewarm:
                record_resumption(self.reuse, lease)
        return lease

    def reserve(self, lease: Lease, length: int) -> bool:
        """Make sure that the lease has pages for `length` tokens. False if there is no room now."""
        self._check_held(lease)
        if length <= len(lease.pages) * self.spec.page_size:
            return True
        # A whole extent at a time, so that sequences which decode together do not interleave their pages.
        return length <= self.spec.max_tokens and self._grow(lease, length + self.spec.extent_tokens - 1, 0)

    def reserve_free(self, lease: Lease, length: int) -> int:
        """Like `reserve`, but evicts nothing. Returns how many tokens the lease then has pages for."""
        self._check_held(lease)
        if length > len(lease.pages) * self.spec.page_size:
            pages = self._missing_pages(lease, length + self.spec.extent_tokens - 1)
            if self.allocator.fits(pages, 0):
                lease.pages = np.concatenate([lease.pages, self.allocator.take_pages(pages)])
        return len(lease.pages) * self.spec.page_size

    def propose(self, lease: Lease, position: int, kind: Kind) -> None:
        """Ask for a checkpoint at a position, or the page boundary before it, if that is still ahead."""
        self._check_held(lease)
        position -= position % self.spec.page_size
        if self.enabled and lease.computed < position <= len(lease.tokens):
            lease.proposals[position] = min(kind, lease.proposals.get(position, kind))

    def prepare(self, lease: Lease, stop: int | None = None) -> list[Span]:
        """Build and resolve: the spans that take the sequence to `stop`. Run them in order, then `commit`."""
        self._check_held(lease)
        stop = len(lease.tokens) if stop is None else stop
        capacity = min(len(lease.tokens), len(lease.pages) * self.spec.page_size)
        if lease.step_stop is not None or not lease.computed < stop <= capacity:
            raise ValueError(f"cannot run to {stop}: commit the last step, then extend and reserve first")
        lease.step_stop = stop
        op = self.promoter.build_restore(lease)
        lease.step_saves = self.promoter.build_saves(lease, stop) if self.enabled else []
        lease.step_spans = self.promoter.resolve(lease, op, lease.step_saves, stop)
        return list(lease.step_spans)

    def commit(self, lease: Lease) -> None:
        """The prepared spans ran. This may rewrite `lease.pages`, and give the lease another slot."""
        self._check_held(lease)
        if lease.step_stop is None:
            raise ValueError("nothing was prepared")
        ran_prompt_tokens = lease.computed < lease.prompt_length
        lease.computed = lease.step_stop
        if self.enabled and (lease.step_saves or ran_prompt_tokens):
            self.cache_unfinished_req(lease)
        self.promoter.commit(lease, lease.step_saves, lease.step_spans)
        lease.step_stop = None
        lease.step_saves = []
        lease.step_spans = []
        if lease.proposals:
            lease.proposals = {p: kind for p, kind in lease.proposals.items() if p > lease.computed}
        self._honour_hints(lease)

    def fail(self, lease: Lease, invalidate: bool = True) -> None:
        """A prepared span could not be restored. Ends the lease, and caches nothing of that step."""
        self._check_held(lease)
        self.counts["failed_restores"] += 1
        if invalidate and lease.pinned and lease.pinned.valid:
            self.table.remove(lease.pinned)
            self.evictor.hints.drop(lease.pinned.node)
        self.abandon(lease)

    def abandon(self, lease: Lease) -> None:
        """The prepared spans may have run in part. Ends the lease, and caches nothing of that step."""
        self._check_held(lease)
        self.promoter.cancel(lease.step_saves)
        self._let_go(lease)

    def adopt(self, lease: Lease, length: int) -> None:
        """The lease's pages and live slot were filled up to `length` from outside, such as from disk."""
        self._check_held(lease)
        # As if its last token had just run, so that the state is saved in the usual way.
        lease.computed = length - 1
        lease.linear_state_initialized = self._stateful
        lease.proposals = {p: kind for p, kind in lease.proposals.items() if p >= length}
        lease.proposals.setdefault(length, Kind.BRANCH)
        self.prepare(lease, length)
        self.commit(lease)

    def release(self, lease: Lease, finished: bool = True) -> None:
        """End a lease, and keep its work. `finished` is False for an abort or a preemption."""
        self._check_held(lease)
        if lease.step_stop is not None:
            raise ValueError("commit or fail the prepared step first")
        visit = lease.lineage.visit
        if visit and not lease.prewarm and (visit.ended_at is None or visit.ending == Ending.ABORT):
            self.reuse.returns.end(visit, Ending.ANSWER if finished else Ending.ABORT, self.reuse.now)
        self.cache_finished_req(lease, lease.prewarm or (Kind.REPLY if finished else Kind.RESUME))

    def record_ending(self, lease: Lease, ending: Ending) -> None:
        """How the reply to a prompt with signs ended. Call it before `release`, or straight after."""
        if visit := lease.lineage.visit:
            self.reuse.returns.end(visit, ending, self.reuse.now)
            self.evictor.consider_path(lease.last_node)

    def clear(self, salt_prefix: str = "") -> None:
        """Drop all that no running sequence needs, hints and ghosts too, under the salts with this prefix."""
        for salt, root in list(self.tree.roots.items()):
            if salt.startswith(salt_prefix):
                self.evictor.evict_below(root)

    def set_time(self, seconds: float) -> None:
        """Advance the clock by which hints expire. Nothing else depends on real time."""
        self.evictor.hints.set_time(seconds)

    def hold(self, checkpoint: Checkpoint) -> None:
        """Keep a checkpoint and its KV in place while they are read, until `unhold`."""
        self.tree.inc_lock_ref(checkpoint.node)
        self.table.pin(checkpoint)

    def unhold(self, checkpoint: Checkpoint) -> None:
        self.table.unpin(checkpoint)
        self.tree.dec_lock_ref(checkpoint.node)
        self.evictor.consider_path(checkpoint.node)

    def cache_unfinished_req(self, lease: Lease) -> None:
        """Hand the computed whole pages to the tree, and move the lock to their end."""
        self._check_held(lease)
        page_size, old = self.spec.page_size, lease.last_node
        length = lease.computed - lease.computed % page_size
        if length <= lease.cache_protected_len:
            return
        tokens = lease.tokens.ids[:length]
        lease.last_node, duplicates = self.tree.insert(old, tokens, lease.pages, bool(lease.prewarm))
        if duplicates:
            # Match again, on KV alone: stopping at a checkpoint would leave freed pages in the table.
            lease.pages = lease.pages.copy()
            for node, end in self.tree.walk(old, tokens):
                assert node.pages is not None
                lease.pages[(end - node.length) // page_size : end // page_size] = node.pages
            self.allocator.free_pages(np.concatenate(duplicates))
        self.tree.inc_lock_ref(lease.last_node)
        self.tree.dec_lock_ref(old)

    def cache_finished_req(self, lease: Lease, kind: Kind) -> None:
        """Insert what was forwarded, make the last save, free the rest and unlock."""
        self._check_held(lease)
        if self.enabled:
            self.cache_unfinished_req(lease)
            node = lease.last_node
            holds_state = lease.linear_state_initialized and node.end == lease.computed
            if node.end > lease.match.restored and (holds_state or not self._stateful):
                self.promoter.mark(node, kind, lease)
                self.promoter.promote(lease.hasher.key(lease.tokens.ids, node.end), lease.slot, node)
                lease.slot = NO_SLOT
            elif node.checkpoint and node.end > lease.match.restored:
                self.promoter.mark(node, kind, lease)
                self.promoter.on_save(node.checkpoint)
        self._let_go(lease)

    def _check_held(self, lease: Lease) -> None:
        lease.check_open()
        if lease not in self.leases:
            raise ValueError("the lease belongs to another cache")

    def _let_go(self, lease: Lease) -> None:
        del self.leases[lease]
        lease.ended = True
        self.promoter.unpin(lease)
        self.allocator.free_slot(lease.slot)
        self.allocator.free_pages(lease.pages[lease.cache_protected_len // self.spec.page_size :])
        self.tree.dec_lock_ref(lease.last_node)
        self.evictor.consider_path(lease.last_node)

    def _missing_pages(self, lease: Lease, length: int) -> int:
        return -(-min(length, self.spec.max_tokens) // self.spec.page_size) - len(lease.pages)

    def _grow(self, lease: Lease, length: int, slots: int) -> bool:
        pages = self._missing_pages(lease, length)
        worth = math.inf
        if lease.prewarm:
            worth = self.evictor.policy.worth_of_save(lease.prewarm, lease.lineage, length, lease.last_node)
        alone = len(self.leases) == 1 and not lease.prewarm
        if not self.evictor.make_room(pages, slots, worth, override_hints=alone):
            return False
        lease.pages = np.concatenate([lease.pages, self.allocator.take_pages(pages)])
        return True

    def _plan_saves(self, lease: Lease, length: int) -> None:
        for position, kind in self._placement.in_prompt(length, lease.layout):
            # A prewarm is no prompt: nobody will repeat it, and it ends where the next turn goes on.
            unwanted = lease.prewarm and kind in (Kind.TURN, Kind.PROMPT)
            if not unwanted and (self._stateful or kind != Kind.LADDER):
                self.propose(lease, position, kind)
        if lease.prewarm and (end := length - length % self.spec.page_size) in lease.proposals:
            lease.proposals[end] = lease.prewarm
        if not lease.prewarm and lease.match.seen - lease.computed >= MIN_BRANCH_TOKENS:
            self.propose(lease, lease.match.seen, Kind.BRANCH)
        lease.keep = [
            keep._replace(length=min(keep.length, lease.prompt_length - 1)) for keep in lease.layout.keep
        ]
        for keep in lease.keep:
            self.propose(lease, keep.length, Kind.BRANCH)
        self._honour_hints(lease)

    def _honour_hints(self, lease: Lease) -> None:
        for keep in [keep for keep in lease.keep if keep.length <= lease.computed]:
            lease.keep.remove(keep)
            within = (node for node in lease.last_node.ancestry() if node.end <= keep.length)
            if node := next((node for node in within if node.checkpoint), None):
                self.evictor.hints.keep(node, keep.seconds)

    def _learn_from(self, lease: Lease, found: MatchResult) -> None:
        record_arrival(self.reuse, lease, found)
        self.evictor.refresh_stalest()
        for node in lease.last_node.ancestry():
            if node.prewarmed:
                node.prewarmed = False
                self.counts["prewarm_used_tokens"] += node.length
