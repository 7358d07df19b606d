"""Saving state by promotion: the scheduler's side of build, resolve and commit.

The mechanism and its names come from xLLM's linear-state prefix cache.
"""

from collections import Counter
from collections.abc import Callable

from warmstate.cache.checkpoints import CheckpointTable
from warmstate.cache.eviction import Evictor
from warmstate.cache.lease import Lease, Save
from warmstate.cache.placement import Kind, Placement, rung_has_expired
from warmstate.cache.pools import Memory
from warmstate.cache.reuse import ReuseModel, cohort_of
from warmstate.cache.tokens import PrefixKey
from warmstate.cache.tree import Checkpoint, Node, RadixTree
from warmstate.plan import NO_SLOT, LinearStateCacheOp, Span


class Promoter:
    def __init__(
        self,
        memory: Memory,
        tree: RadixTree,
        table: CheckpointTable,
        evictor: Evictor,
        reuse: ReuseModel,
        placement: Placement,
        counts: Counter[str],
    ) -> None:
        self._memory, self._tree, self._table, self._evictor = memory, tree, table, evictor
        self._reuse, self._placement, self._counts = reuse, placement, counts
        self._stateful = memory.spec.state_bytes > 0
        self._in_batch: set[bytes] = set()
        self.on_save: Callable[[Checkpoint], None] = lambda checkpoint: None

    def build(self, lease: Lease, stop: int) -> list[Save]:
        """The saves wanted in (computed, stop]. Tokens give their hashes; no slot is known yet."""
        page_size, start = self._memory.spec.page_size, lease.computed
        kinds = {position: kind for position, kind in lease.proposals.items() if start < position <= stop}
        rolling = set()
        if self._stateful and stop > lease.prompt_length:
            start = max(start, lease.prompt_length)
            proposed = list(self._placement.in_reply(lease.tokens.ids, start, stop, lease.layout))
            for position, kind in proposed:
                if position % page_size == 0:
                    kinds[position] = min(kind, kinds.get(position, kind))
            rolling = {position for position, kind in kinds.items() if kind == Kind.LADDER}
            boundary = stop - stop % page_size
            if page_size > 1 and boundary > start:
                # A reply rarely ends on a page boundary, so the last one that it passed stands in.
                kinds[boundary] = Kind.REPLY
                rolling.add(boundary)
        return [
            Save(lease.hasher.key(lease.tokens.ids, position), kind, rolling=position in rolling)
            for position, kind in sorted(kinds.items())
        ]

    def resolve(self, lease: Lease, saves: list[Save], stop: int) -> list[Span]:
        """Grant what saves can be had, and cut the chunk into rows at them."""
        for save in sorted(saves, key=lambda save: save.kind):
            if refusal := self._reserve(lease, save):
                self._counts[f"skipped_saves_{refusal}"] += 1
        op = LinearStateCacheOp(lease.slot)
        if lease.pinned:
            op.restore_prefix_hash = lease.pinned.key.digest
            source = self._table.by_digest.get(op.restore_prefix_hash)
            op.restore_src_slot_id = source.slot if source is lease.pinned else NO_SLOT
        spans = [Span(lease.computed, stop, op, lease.linear_state_initialized)]
        for save in saves:
            if not (save.granted and self._stateful):
                continue
            row = spans[-1]
            row.stop = save.key.length
            row.op.save_prefix_hash = save.key.digest
            row.op.save_dst_slot_id = save.slot = row.op.linear_state_id
            if row.stop < stop:
                op = LinearStateCacheOp(save.replacement, save.key.digest, save.slot)
                spans.append(Span(row.stop, stop, op, linear_state_initialized=False))
        return spans

    def commit(self, lease: Lease, saves: list[Save]) -> None:
        """After the forward pass, and after the tree took the step's KV: slots change hands, none
        is copied.
        """
        self.unpin(lease)
        lease.linear_state_initialized = self._stateful
        for save in saves:
            node = self._tree.split(lease.last_node, save.key.length)
            fresh = node.mark is None
            self.mark(node, save.kind, lease)
            if not save.granted:
                continue
            self._in_batch.discard(save.key.digest)
            checkpoint = self.promote(save.key, save.slot, node)
            lease.slot = save.replacement
            if self._stateful and save.key.length == lease.computed:
                lease.linear_state_initialized = False
                self.pin(lease, checkpoint)
            if save.rolling and fresh:
                self._roll(lease, checkpoint)

    def cancel(self, saves: list[Save]) -> None:
        for save in saves:
            if save.granted:
                self._in_batch.discard(save.key.digest)
                self._memory.free_slot(save.replacement)

    def promote(self, key: PrefixKey, slot: int, node: Node) -> Checkpoint:
        if node.checkpoint:  # another sequence got there in the same step
            self._memory.free_slot(slot)
            return node.checkpoint
        checkpoint = self._table.add(key, slot, node)
        self._counts["promotions"] += self._stateful
        self._evictor.consider(node)
        self.on_save(checkpoint)
        return checkpoint

    def mark(self, node: Node, kind: Kind, lease: Lease) -> None:
        """A mark that has proved itself stays as it is."""
        if node.mark is None or not (node.mark.reuses or node.mark.kind < kind):
            if node.mark:
                self._reuse.retire(node.mark)
            node.mark = self._reuse.new_mark(kind, lease.lineage)

    def pin(self, lease: Lease, checkpoint: Checkpoint) -> None:
        self._table.pin(checkpoint)
        lease.pinned = checkpoint

    def unpin(self, lease: Lease) -> None:
        if checkpoint := lease.pinned:
            lease.pinned = None
            self._table.unpin(checkpoint)
            self._evictor.consider(checkpoint.node)

    def _reserve(self, lease: Lease, save: Save) -> str | None:
        """Find a replacement slot, or say why the save is skipped."""
        if save.key.digest in self._in_batch:
            return "duplicate"
        if save.key.digest in self._table.by_digest:
            return "cached"
        if not self._memory.fits(0, 1):
            cohort = cohort_of(save.kind, lease.lineage)
            worth = self._evictor.policy.worth_of_save(cohort, save.key.length, lease.last_node)
            if not self._evictor.make_room(0, 1, worth, speculative=save.kind.speculative):
                return "no_slot"
        save.granted, save.replacement = True, self._memory.take_slot()
        self._in_batch.add(save.key.digest)
        return None

    def _roll(self, lease: Lease, newest: Checkpoint) -> None:
        """Thin out the checkpoints that this reply left behind."""
        earlier, lease.rungs = lease.rungs, []
        for rung in earlier:
            node = rung.node
            if not rung.valid or rung.pins or node.mark is None or node.mark.reuses:
                continue
            if node in self._evictor.hints.expiry or node.mark.kind not in (Kind.LADDER, Kind.REPLY):
                continue
            self._reuse.retire(node.mark)
            if rung_has_expired(node.end, newest.key.length):
                node.mark = None
                self._table.remove(rung)
                self._tree.merge_into_child(node)
            else:
                node.mark = self._reuse.new_mark(Kind.LADDER, lease.lineage)
                lease.rungs.append(rung)
            self._evictor.consider(node)
        lease.rungs.append(newest)
