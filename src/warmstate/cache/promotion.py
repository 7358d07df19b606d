"""Saving state by promotion: the scheduler's side of build, resolve and commit.

The mechanism and its names come from xLLM's linear-state prefix cache.
"""

from collections import Counter
from collections.abc import Callable

from warmstate.cache.allocator import Allocator
from warmstate.cache.checkpoints import CheckpointTable
from warmstate.cache.lease import Lease, Save
from warmstate.cache.policy.eviction import Evictor
from warmstate.cache.policy.placement import Kind, Placement, rung_has_expired
from warmstate.cache.policy.reuse import ReuseModel
from warmstate.cache.spans import NO_SLOT, LinearStateCacheOp, Span
from warmstate.cache.tokens import PrefixKey
from warmstate.cache.tree import Checkpoint, Node, RadixTree


class Promoter:
    def __init__(
        self,
        allocator: Allocator,
        tree: RadixTree,
        table: CheckpointTable,
        evictor: Evictor,
        reuse: ReuseModel,
        placement: Placement,
        counts: Counter[str],
    ) -> None:
        self._allocator = allocator
        self._tree = tree
        self._table = table
        self._evictor = evictor
        self._reuse = reuse
        self._placement = placement
        self._counts = counts
        self._stateful = allocator.spec.state_bytes > 0
        self._in_batch: set[bytes] = set()
        self.on_save: Callable[[Checkpoint], None] = lambda checkpoint: None

    def build_restore(self, lease: Lease) -> LinearStateCacheOp:
        """A cold slot that goes on from cached tokens asks for their state. Its slot is not known yet."""
        op = LinearStateCacheOp(lease.slot)
        if self._stateful and not lease.linear_state_initialized and lease.computed > 0:
            op.restore_prefix_hash = lease.hasher.key(lease.tokens.ids, lease.computed).digest
        return op

    def build_saves(self, lease: Lease, stop: int) -> list[Save]:
        """The saves wanted in (computed, stop]. Tokens give their hashes; no slot is known yet."""
        page_size = self._allocator.spec.page_size
        start = lease.computed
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

    def resolve(self, lease: Lease, op: LinearStateCacheOp, saves: list[Save], stop: int) -> list[Span]:
        """Turn hashes into slots, and cut the chunk into spans at the saves that are granted."""
        if source := self._table.by_digest.get(op.restore_prefix_hash):
            op.restore_src_slot_id = source.slot
            if source is not lease.pinned:  # the pinned one was invalidated, and has been computed again
                self.unpin(lease)
                self.pin(lease, source)
        for save in sorted(saves, key=lambda save: save.kind):
            if refusal := self._reserve(lease, save):
                self._counts[f"skipped_saves_{refusal}"] += 1
        spans = [Span(lease.computed, stop, op, lease.linear_state_initialized)]
        for save in saves if self._stateful else ():
            span = spans[-1]
            if save.granted or save.key.length == stop:
                span.stop = save.key.length
                span.op.save_prefix_hash = save.key.digest
            if save.granted:
                span.op.save_dst_slot_id = span.op.linear_state_id
            if span.stop < stop:
                op = LinearStateCacheOp(save.replacement, span.op.save_prefix_hash, span.op.save_dst_slot_id)
                spans.append(Span(span.stop, stop, op, linear_state_initialized=False))
        return spans

    def commit(self, lease: Lease, saves: list[Save], spans: list[Span]) -> None:
        """Slots change hands, and none is copied. The tree must have taken the step's KV."""
        self.unpin(lease)
        lease.linear_state_initialized = self._stateful
        saved_slots = {span.op.save_prefix_hash: span.op.save_dst_slot_id for span in spans}
        nodes = self._tree.split_all(lease.last_node, [save.key.length for save in saves])
        for save, node in zip(saves, nodes, strict=True):
            fresh = node.mark is None
            self.mark(node, save.kind, lease)
            if not save.granted:
                continue
            self._in_batch.discard(save.key.digest)
            slot = saved_slots[save.key.digest] if self._stateful else NO_SLOT
            checkpoint = self.promote(save.key, slot, node)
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
                self._allocator.free_slot(save.replacement)

    def promote(self, key: PrefixKey, slot: int, node: Node) -> Checkpoint:
        if node.checkpoint:  # another sequence got there in the same step
            self._allocator.free_slot(slot)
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
        if not self._allocator.fits(0, 1):
            policy = self._evictor.policy
            worth = policy.worth_of_save(save.kind, lease.lineage, save.key.length, lease.last_node)
            if not self._evictor.make_room(0, 1, worth, speculative=save.kind.speculative):
                return "no_slot"
        save.granted, save.replacement = True, self._allocator.take_slot()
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
