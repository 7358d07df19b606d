"""State is saved by promotion: a sequence's live slot becomes the checkpoint, and it goes on in a new one.

Each step has three phases. Build names the prefixes to restore and save, resolve finds slots for them, and
commit hands the slots over. The mechanism and its names come from xLLM's linear-state prefix cache.
"""

from collections import Counter
from dataclasses import dataclass

from warmstate.cache.checkpoints import CheckpointTable
from warmstate.cache.lease import Lease, Save
from warmstate.cache.policy.eviction import Evictor
from warmstate.cache.policy.placement import Kind, Placement, backoff_has_expired
from warmstate.cache.policy.reuse import ReuseModel
from warmstate.cache.spans import NO_SLOT, LinearStateCacheOp, Span
from warmstate.cache.tokens import PrefixKey
from warmstate.cache.tree import Checkpoint, Node, RadixTree


@dataclass(eq=False)
class Promoter:
    tree: RadixTree
    table: CheckpointTable
    evictor: Evictor
    reuse: ReuseModel
    placement: Placement
    counts: Counter[str]

    def __post_init__(self) -> None:
        self._allocator = self.table.allocator
        self._stateful = self._allocator.spec.state_bytes > 0
        self._spec = self._allocator.spec
        self._in_batch: set[bytes] = set()  # Some sequence in the running step will save these prefixes.

    def build_restore(self, lease: Lease) -> LinearStateCacheOp:
        """Returns the first span's op. A cold slot that continues cached tokens asks for their state."""
        op = LinearStateCacheOp(lease.slot)
        if self._stateful and not lease.linear_state_initialized and lease.computed > 0:
            op.restore_prefix_hash = lease.key(lease.computed).digest
        return op

    def build_saves(self, lease: Lease, stop: int) -> list[Save]:
        """Returns the saves that are wanted in (computed, stop]. They have hashes, but no slots yet."""
        start = lease.computed
        kinds = {position: kind for position, kind in lease.proposals.items() if start < position <= stop}
        temporary = set()
        if self._spec.needs_checkpoints and stop > lease.prompt_length:
            start = max(start, lease.prompt_length)
            for position, kind in self.placement.in_reply(lease.tokens.ids, start, stop, lease.layout):
                if position % lease.page_size == 0:
                    kinds[position] = min(kind, kinds.get(position, kind))
            temporary = {position for position, kind in kinds.items() if kind == Kind.LADDER}
            if lease.page_size > 1 and (boundary := lease.page_start(stop)) > start:
                # A reply rarely ends on a page boundary, so the last one that it passed serves as its end.
                kinds[boundary] = Kind.REPLY
                temporary.add(boundary)
        return [Save(lease.key(end), kind, end in temporary) for end, kind in sorted(kinds.items())]

    def resolve(self, lease: Lease, op: LinearStateCacheOp, saves: list[Save], stop: int) -> list[Span]:
        """Turns hashes into slots, and cuts the chunk into spans at the saves that are granted."""
        if source := self.table.by_digest.get(op.restore_prefix_hash):
            op.restore_src_slot_id = source.slot
            if source is not lease.pinned:  # The pinned one was invalidated, and has been computed again.
                self.unpin(lease)
                self.pin(lease, source)
        for save in sorted(saves, key=lambda save: save.kind):
            if refusal := self._reserve(lease, save):
                self.counts[f"skipped_saves_{refusal}"] += 1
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
        """Hands the saved slots to the table, and copies none. The tree must have taken the step's KV."""
        self.unpin(lease)
        lease.linear_state_initialized = self._stateful
        saved_slots = {span.op.save_prefix_hash: span.op.save_dst_slot_id for span in spans}
        nodes = self.tree.split_all(lease.last_node, [save.key.length for save in saves])
        for save, node in zip(saves, nodes, strict=True):
            is_new = node.record is None
            self.watch(node, save.kind, lease)
            if not save.granted:
                continue
            self._in_batch.discard(save.key.digest)
            slot = saved_slots[save.key.digest] if self._stateful else NO_SLOT
            checkpoint = self.promote(save.key, slot, node, lease)
            lease.slot = save.replacement
            if self._stateful and save.key.length == lease.computed:
                lease.linear_state_initialized = False
                self.pin(lease, checkpoint)
            if save.is_temporary and is_new:
                self._thin_out(lease, checkpoint)

    def cancel(self, saves: list[Save]) -> None:
        for save in saves:
            if save.granted:
                self._in_batch.discard(save.key.digest)
                self._allocator.free_slot(save.replacement)

    def promote(self, key: PrefixKey, slot: int, node: Node, lease: Lease) -> Checkpoint:
        if node.checkpoint:  # Another sequence got there in the same step.
            self._allocator.free_slot(slot)
            return node.checkpoint
        window = lease.window.cut(node.end - self._spec.window_tokens, node.end)
        checkpoint = self.table.add(key, slot, node, window)
        self.counts["promotions"] += self._spec.needs_checkpoints
        self.evictor.consider(node)
        return checkpoint

    def watch(self, node: Node, kind: Kind, lease: Lease) -> None:
        """Gives the node a new reuse record, unless its own has been reused or is of a better kind."""
        if node.record is None or not (node.record.reuses or node.record.kind < kind):
            if node.record:
                self.reuse.unwatch(node.record)
            node.record = self.reuse.watch(kind, lease.origin, node.end)

    def pin(self, lease: Lease, checkpoint: Checkpoint) -> None:
        self.table.pin(checkpoint)
        lease.pinned = checkpoint

    def unpin(self, lease: Lease) -> None:
        if checkpoint := lease.pinned:
            lease.pinned = None
            self.table.unpin(checkpoint)
            self.evictor.consider(checkpoint.node)

    def _reserve(self, lease: Lease, save: Save) -> str | None:
        """Finds a replacement slot, or returns why the save is skipped."""
        if save.key.digest in self._in_batch:
            return "duplicate"
        if save.key.digest in self.table.by_digest:
            return "cached"
        if not self._allocator.fits(0, 1):
            policy = self.evictor.policy
            score = policy.score_of_save(save.kind, lease.origin, save.key.length, lease.last_node)
            if not self.evictor.make_room(0, 1, score, spare_only=save.kind.is_opportunistic):
                return "no_slot"
        save.granted, save.replacement = True, self._allocator.take_slot()
        self._in_batch.add(save.key.digest)
        return None

    def _thin_out(self, lease: Lease, newest: Checkpoint) -> None:
        """Removes the reply's expired back-off checkpoints, unless somebody has found a use for them."""
        earlier, lease.temporary = lease.temporary, []
        for checkpoint in earlier:
            node = checkpoint.node
            if not checkpoint.valid or checkpoint.pins or node.record is None or node.record.reuses:
                continue
            if node in self.evictor.hints.expiry or node.record.kind not in (Kind.LADDER, Kind.REPLY):
                continue
            self.reuse.unwatch(node.record)
            if backoff_has_expired(node.end, newest.key.length):
                node.record = None
                self.table.remove(checkpoint)
                self.tree.merge_into_child(node)
            else:
                node.record = self.reuse.watch(Kind.LADDER, lease.origin, node.end)
                lease.temporary.append(checkpoint)
            self.evictor.consider(node)
        lease.temporary.append(newest)
