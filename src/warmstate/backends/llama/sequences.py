"""Decides which sequences are in the context, and copies between it and the cache only when it must.

A running sequence's newest rows and its state exist only in the context. They are copied to its pages and
its slot when the cache is about to take those. A sequence that has ended stays until its room is needed,
since the conversation's next turn can begin from it.
"""

from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import partial

from warmstate.backends.batch import initial_state, token_indices
from warmstate.backends.llama.context import Context
from warmstate.backends.llama.memory import Memory
from warmstate.backends.llama.pools import HostPools
from warmstate.cache.spans import NO_SLOT
from warmstate.cache.tokens import common_length
from warmstate.core.plan import Chunk

PIECE_BYTES = 64 << 20  # Rows are copied in pieces of about this size, which bounds the buffers.
# A request continues a conversation if it has the last one's prompt but for so many tokens, which the
# template may have written to open the reply.
REPLY_OPENING_TOKENS = 16


@dataclass(eq=False)
class Sequence:
    id: int  # llama.cpp knows the sequence by this.
    chunk: Chunk  # The latest chunk has the sequence's tokens and its page table.
    prompt_length: int
    length: int
    saved_length: int  # The pages hold the rows of so many tokens.
    unsaved_slot: int = NO_SLOT  # The cache believes that this slot holds the state at `length`.
    drafts: int = 0  # The context also holds so many draft tokens, after `length`.


class Sequences:
    def __init__(self, context: Context, memory: Memory, pools: HostPools, page_size: int) -> None:
        self.copied_tokens: Counter[str] = Counter()  # These rows went into the context, or out of it.
        self._context = context
        self._memory = memory
        self._pools = pools
        self._page_size = page_size
        self._piece_tokens = max(1, PIECE_BYTES // max(1, memory.sizes.row_bytes))
        self._running: dict[int, Sequence] = {}  # The key is the number of the sequence's lease.
        self._idle: list[Sequence] = []  # The one that ended longest ago comes first.

    def get(self, chunk: Chunk) -> Sequence:
        """Returns the chunk's sequence, and first brings it into the context if it is new."""
        sequence = self._running.get(chunk.sequence.number) or self._restore(chunk)
        assert sequence.length == chunk.start
        sequence.chunk = chunk
        return sequence

    def end_all_but(self, running: Set[int]) -> None:
        """Saves the sequences whose leases have ended. Nothing else may have used their memory since."""
        for number in [number for number in self._running if number not in running]:
            self._drop_drafts()
            sequence = self._running.pop(number)
            if sequence.chunk.sequence.salt is None:
                self._context.remove(sequence.id)
            else:
                self.save_rows(sequence)
                self.save_state(sequence)
                self._idle.append(sequence)

    def discard(self, chunks: Iterable[Chunk]) -> None:
        """Removes the sequences of a step that failed, which may have run in part."""
        for chunk in chunks:
            if sequence := self._running.pop(chunk.sequence.number, None):
                self._context.remove(sequence.id)

    def discard_idle(self) -> None:
        while self._idle:
            self._evict()

    def make_room(self, tokens: int) -> None:
        """Shared cells count once for each sequence, as they do for the scheduler."""
        self._drop_drafts()
        needed = tokens + sum(sequence.length for sequence in self._running.values())
        while self._idle and needed + sum(sequence.length for sequence in self._idle) > self._context.cells:
            self._evict()

    def save_if_due(self, sequence: Sequence) -> None:
        """Saves the rows that the cache takes after this step, or that have come to fill a piece."""
        request = sequence.chunk.sequence
        is_long = sequence.length - sequence.saved_length >= self._piece_tokens
        if request.is_cached_now or (is_long and request.salt is not None):
            self.save_rows(sequence)

    def save_rows(self, sequence: Sequence) -> None:
        self._drop_drafts()
        start, stop = sequence.saved_length, sequence.length
        if start < stop and self._memory.sizes.row_bytes:
            indices = token_indices(sequence.chunk.pages, self._page_size, start, stop)
            self._pools.write_kv(indices, self._memory.read_rows(sequence.id, start, stop))
            self.copied_tokens["context_saved_tokens"] += stop - start
        sequence.saved_length = stop

    def save_state(self, sequence: Sequence) -> None:
        self._drop_drafts()
        slot, sequence.unsaved_slot = sequence.unsaved_slot, NO_SLOT
        if slot == NO_SLOT:
            return
        self._pools.fill_slot(slot, partial(self._context.save, sequence.id, True))
        if self._memory.sizes.window_bytes:
            # Attention adds up its keys in the order of their cells, and a window's cells form a ring.
            # Loading it puts them where a later restore will, so that going on from here gives the same bits.
            self._context.load(sequence.id, self._pools.read_state(slot), state_only=True)

    def _drop_drafts(self) -> None:
        """Takes back the draft tokens of every sequence. This must come before any other use of the context,
        which could overwrite the cells that the drafts have pushed out of a window.
        """
        for sequence in self._running.values():
            if sequence.drafts:
                sequence.drafts = 0
                self._context.remove(sequence.id, sequence.length)

    def _restore(self, chunk: Chunk) -> Sequence:
        self._drop_drafts()
        source, shared = self._closest(chunk)
        kept = min(shared, chunk.start)
        if source and source in self._idle and shared >= source.prompt_length - REPLY_OPENING_TOKENS:
            self._idle.remove(source)
            own_id = source.id
        else:
            own_id = self._free_id(source)
        sequence = Sequence(own_id, chunk, len(chunk.sequence.tokens), chunk.start, chunk.start)
        self._running[chunk.sequence.number] = sequence
        if source and source.id == own_id and source.length == kept == chunk.start:
            return sequence  # It goes on from the very end, so even the state is in place.

        if source and source.id != own_id:
            self._context.share(source.id, own_id)
        self._memory.truncate(own_id, kept)
        self.make_room(0)
        for start in range(kept, chunk.start if self._memory.sizes.row_bytes else 0, self._piece_tokens):
            stop = min(start + self._piece_tokens, chunk.start)
            indices = token_indices(chunk.pages, self._page_size, start, stop)
            self._memory.append_rows(own_id, self._pools.read_kv(indices))
            self.copied_tokens["context_loaded_tokens"] += stop - start
        if (slot := initial_state(chunk.spans[0])) != NO_SLOT:
            self._context.load(own_id, self._pools.read_state(slot), state_only=True)
        return sequence

    def _closest(self, chunk: Chunk) -> tuple[Sequence | None, int]:
        """Returns the sequence with the same salt that shares most of the request's tokens, and how many."""
        request = chunk.sequence
        best, most = None, 0
        for other in (*self._running.values(), *self._idle):
            if chunk.start and other.chunk.sequence.salt == request.salt:
                shared = common_length(other.chunk.sequence.tokens[: other.length], request.tokens)
                if shared and shared >= most:
                    best, most = other, shared
        return best, most

    def _free_id(self, source: Sequence | None) -> int:
        """Evicts a sequence if every id is taken. If that is the source, the caller gets its cells too."""
        taken = {sequence.id for sequence in (*self._running.values(), *self._idle)}
        if free := set(range(self._context.shape.sequences)) - taken:
            return min(free)
        return self._idle.pop(0).id if self._idle[0] is source else self._evict()

    def _evict(self) -> int:
        sequence = self._idle.pop(0)
        self._context.remove(sequence.id)
        return sequence.id
