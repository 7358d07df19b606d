"""The write queue decides which checkpoints are worth their bytes on disk, and when each is written."""

import math
from dataclasses import dataclass, field
from itertools import islice

from warmstate.cache import Lease, PrefixCache
from warmstate.cache.disk.budget import WriteBudget
from warmstate.cache.disk.index import DiskIndex
from warmstate.cache.layout import Storage
from warmstate.cache.policy.hazard_table import SurvivalCurve
from warmstate.cache.tokens import ANCHOR_TOKENS, PrefixKey
from warmstate.cache.tree import Checkpoint, Node
from warmstate.core.request import Request

MIN_GAIN_TOKENS = 16  # Any write or load must add this many tokens to the prefix that is there already.
WORTHWHILE_TOKENS = 256  # A state is large, so a write that nobody asked for must save this many tokens.
RESTART_TOKENS = 40  # A repeat of a long prompt computes at most this many tokens after a restart.
UNLIKELY_CHANCE = 0.05  # A reply's end is not written if its chance of reuse is lower.
SETTLE_SECONDS = 0.5  # This delay lets a very quick next turn overtake a write that is otherwise due.
IDLE_SECONDS = 15.0
CRASH_SECONDS = 60.0  # Work that would take longer to redo is written without waiting for idleness.
CROWDED_SHARE = 0.5  # Running and unwritten work may take this share of memory, and still be evicted last.
MAX_CONVERSATIONS = 1024


@dataclass(eq=False)
class Conversation:
    """A conversation is a series of requests, each of which continues the one before."""

    start: int  # It shares the tokens before this position with others.
    request_id: str = ""
    prompt_ends: list[Checkpoint] = field(default_factory=list)  # Its next request may resume at these.
    reply_end: Checkpoint | None = None
    is_worthwhile: bool = False
    is_on_disk: bool = False
    first_hints: frozenset[int] = frozenset()  # Later hints only move along with the conversation.
    written: set[PrefixKey] = field(default_factory=set)

    @property
    def ends(self) -> list[Checkpoint]:
        return [*self.prompt_ends, self.reply_end] if self.reply_end else self.prompt_ends


@dataclass(eq=False)
class Write:
    checkpoint: Checkpoint
    gain: int  # The write adds this many tokens to what is stored or queued before it.
    due: float  # This is infinite for a write that only a shutdown would make.
    conversation: Conversation | None = None  # A later turn of this conversation supersedes the entry.
    is_asked_for: bool = False
    waits_for_idleness: bool = False


class WriteQueue:
    def __init__(self, cache: PrefixCache, index: DiskIndex, budget: WriteBudget) -> None:
        self.budget = budget
        self.seconds_per_token = 0.0  # This stays 0 until a step has been timed.
        self._cache, self._index = cache, index
        self._conversations: dict[Conversation, None] = {}  # The least recently active comes first.
        self._writes: dict[Checkpoint, Write] = {}
        self._first_due = math.inf
        self._budget_ready_at = 0.0
        self._is_flushing = False

    @property
    def next_time(self) -> float:
        """Returns when the next write may begin, which is infinite if none is queued."""
        return max(self._first_due, self._budget_ready_at)

    def add(self, request: Request, lease: Lease, now: float) -> None:
        """Queues what a restart would lose of a request's work so far, in place of its earlier turns'."""
        path = [node.checkpoint for node in lease.last_node.ancestry() if node.checkpoint]
        if request.prewarm:
            self._add_prewarm(request, path, now)
        elif path:
            self._add_request(request, path, now)
        self._budget_ready_at = 0.0  # Another write may now be the best, and may be smaller.
        self._tidy()

    def take(self, now: float) -> Write | None:
        """Takes the due write that saves most for its bytes, if the budget allows that one."""
        for write in self._writes.values():
            if write.waits_for_idleness and write.due <= now and _is_in_use(write):
                write.due = now + IDLE_SECONDS
        due = (write for write in self._writes.values() if write.due <= now and write.checkpoint.valid)
        best = max(due, key=self._priority, default=None)
        if best:
            tokens = best.checkpoint.key.length - self._stored_length(best.checkpoint.node)
            self._budget_ready_at = self.budget.ready_at(self._bytes_of(tokens + ANCHOR_TOKENS))
        taken = self._writes.pop(best.checkpoint) if best and self._budget_ready_at <= now else None
        self._tidy()
        return taken

    def put_back(self, write: Write, due: float) -> None:
        write.due = due
        self._writes.setdefault(write.checkpoint, write)
        self._tidy()

    def hurry_for(self, request: Request, now: float) -> bool:
        """Makes one write due at once, if admitting the request might evict unwritten work. Says if so."""
        if self._first_due == math.inf or self._budget_ready_at > now:
            return False
        cache, tokens = self._cache, request.tokens.ids
        own = {node for node in cache.tree.nodes_along(tokens, request.salt) if node.pages is not None}
        needed = cache.spec.bytes_of(len(tokens) - sum(node.length for node in own), states=2)
        if cache.allocator.used_bytes + 2 * needed <= cache.spec.budget_bytes:
            return False
        waiting = [
            write for write in self._writes.values() if write.due < math.inf and write.checkpoint.valid
        ]
        waiting = [write for write in waiting if _first_node(write) not in own and not _is_in_use(write)]
        running = cache.spec.bytes_of(cache.tree.protected_size + len(tokens), 2 * len(cache.leases) + 2)
        unwritten = sum(self._bytes_of(write.checkpoint.key.length - _start(write)) for write in waiting)
        if not waiting or running + unwritten <= CROWDED_SHARE * cache.spec.budget_bytes:
            return False
        self.put_back(waiting[0], now)
        return True

    def flush(self) -> None:
        """Makes every write due, from now on, since a shutdown is near."""
        self._is_flushing = True
        self._tidy()

    def clear(self, salt_prefix: str) -> None:
        self._writes = {
            each: write for each, write in self._writes.items() if not _is_under(each, salt_prefix)
        }
        for conversation in list(self._conversations):
            if any(_is_under(end, salt_prefix) for end in conversation.ends):
                del self._conversations[conversation]
        self._tidy()

    def _add_request(self, request: Request, path: list[Checkpoint], now: float) -> None:
        """`path` has the checkpoints along the request's tokens, deepest first."""
        layout, length = request.layout, request.prompt_length
        turn, prompt = _deepest(path, layout.turn_position(length)), _deepest(path, length - 1)
        system_end = layout.system_end or 0
        system = _deepest(path, system_end)
        shared = [system]
        assert request.match is not None
        conversation = self._continued(path, turn)
        loaded = _deepest(path, request.match.restored) if request.from_disk else None
        if conversation is None and loaded and self._is_turn(loaded):
            conversation = Conversation(0, is_on_disk=True)
        elif conversation is None:
            shared.append(branch_point := _deepest(path, request.match.seen))
            conversation = Conversation(max(_end(branch_point), system_end))
        self._conversations.pop(conversation, None)
        self._conversations[conversation] = None
        self._drop_writes(conversation)

        hints = {min(keep.length, length - 1) for keep in layout.keep}
        conversation.first_hints = conversation.first_hints or frozenset(p for p in hints if p > system_end)
        moving = {position for position in hints - conversation.first_hints if position > system_end}
        asked_for = [_deepest(path, position) for position in sorted(hints - moving)]
        if request.storage == Storage.DISK:
            asked_for += [system, turn, prompt]
        for checkpoint in sorted(filter(None, {*shared, *asked_for}), key=_end):
            self._add_lasting(checkpoint, checkpoint in asked_for, now)

        hinted = _deepest(path, max(moving, default=0))
        conversation.request_id = request.id
        conversation.prompt_ends = sorted(filter(None, {turn, hinted, prompt}), key=_end)
        conversation.reply_end = path[0] if path[0] is not prompt else None
        own_tokens = _end(prompt) - conversation.start
        conversation.is_worthwhile |= bool(hinted) or own_tokens >= WORTHWHILE_TOKENS
        # A long prompt that is new is kept nearly whole, even if most of it is its system message.
        is_new = own_tokens >= RESTART_TOKENS and _end(prompt) - request.match.seen >= WORTHWHILE_TOKENS
        for end in conversation.ends:
            if conversation.is_worthwhile or (is_new and end is not conversation.reply_end):
                self._add_end(end, conversation, now, is_hinted=end is hinted)

    def _add_prewarm(self, request: Request, path: list[Checkpoint], now: float) -> None:
        """A finished prewarm replaces the end of its reply, since the next turn will resume there."""
        conversation = next((each for each in self._conversations if each.request_id == request.id), None)
        if conversation and conversation.is_worthwhile and path:
            if conversation.reply_end:
                self._writes.pop(conversation.reply_end, None)
            conversation.reply_end = path[0]
            self._add_end(path[0], conversation, now)

    def _continued(self, path: list[Checkpoint], turn: Checkpoint | None) -> Conversation | None:
        """Finds the conversation whose latest request lies on this path.

        Tool loops that began with the same message have the same `turn`, and differ only after it.
        """
        nodes = set(path[0].node.ancestry())
        for conversation in reversed(self._conversations):
            first, *later = ends = conversation.ends
            telling = later if later and turn and first.node is turn.node else ends
            if any(end.node in nodes and _end(end) > conversation.start for end in telling):
                return conversation
        return None

    def _add_lasting(self, checkpoint: Checkpoint, is_asked_for: bool, now: float) -> None:
        """Queues an entry that no later turn supersedes. If it is on disk already, only its label goes."""
        gain = self._gain(checkpoint)
        if self._is_turn(checkpoint) or gain >= (MIN_GAIN_TOKENS if is_asked_for else WORTHWHILE_TOKENS):
            earlier = self._writes.get(checkpoint)
            is_asked_for |= bool(earlier and earlier.is_asked_for)
            due = min(now + SETTLE_SECONDS, earlier.due if earlier else math.inf)
            self._writes[checkpoint] = Write(checkpoint, gain, due, is_asked_for=is_asked_for)

    def _add_end(
        self, end: Checkpoint, conversation: Conversation, now: float, is_hinted: bool = False
    ) -> None:
        gain, is_reply = self._gain(end), end is conversation.reply_end
        if gain < MIN_GAIN_TOKENS or end in self._writes:
            return
        if is_reply and self._chance(end) < UNLIKELY_CHANCE:
            return
        write = self._writes[end] = Write(end, gain, math.inf, conversation)
        is_costly = gain >= WORTHWHILE_TOKENS and gain * self.seconds_per_token >= CRASH_SECONDS
        if is_costly or not (conversation.is_on_disk or is_reply):
            write.due = now + SETTLE_SECONDS
        elif gain >= WORTHWHILE_TOKENS or is_hinted:
            write.due, write.waits_for_idleness = now + IDLE_SECONDS, True

    def _drop_writes(self, conversation: Conversation) -> None:
        for end in conversation.ends:
            if end in self._writes and self._writes[end].conversation is conversation:
                del self._writes[end]

    def _tidy(self) -> None:
        """Forgets what has been evicted from memory or is too old, and finds the next due time."""
        self._writes = {each: write for each, write in self._writes.items() if each.valid}
        self._conversations = {each: None for each in self._conversations if any(e.valid for e in each.ends)}
        for oldest in list(islice(self._conversations, max(0, len(self._conversations) - MAX_CONVERSATIONS))):
            del self._conversations[oldest]
            self._drop_writes(oldest)
        for write in self._writes.values() if self._is_flushing else ():
            write.due, write.waits_for_idleness = 0.0, False
        self._first_due = min((write.due for write in self._writes.values()), default=math.inf)

    def _is_turn(self, checkpoint: Checkpoint) -> bool:
        return self._index.end_name(checkpoint.key).turn_label in self._index

    def _gain(self, checkpoint: Checkpoint) -> int:
        """Returns how many tokens the checkpoint adds to the nearest one that is stored or will be soon."""
        node = checkpoint.node
        for above in node.ancestry():
            if above.stored and self._index.has(above.stored):
                return node.end - above.end
            write = self._writes.get(above.checkpoint) if above.checkpoint and above is not node else None
            if write and (write.due < math.inf or node.end - above.end < MIN_GAIN_TOKENS):
                return node.end - above.end
        return node.end

    def _stored_length(self, node: Node) -> int:
        return next((each.end for each in node.ancestry() if each.stored and self._index.has(each.stored)), 0)

    def _bytes_of(self, tokens: int) -> int:
        return self._cache.spec.bytes_of(tokens, states=1)

    def _chance(self, checkpoint: Checkpoint) -> float:
        assert checkpoint.node.record is not None
        return self._cache.reuse.expect(checkpoint.node.record, SurvivalCurve.chance)

    def _priority(self, write: Write) -> tuple[bool, float]:
        return write.is_asked_for, self._chance(write.checkpoint) * write.gain / max(
            1, self._bytes_of(write.gain)
        )


def _deepest(path: list[Checkpoint], position: int) -> Checkpoint | None:
    return next((checkpoint for checkpoint in path if checkpoint.key.length <= position), None)


def _end(checkpoint: Checkpoint | None) -> int:
    return checkpoint.key.length if checkpoint else 0


def _start(write: Write) -> int:
    return write.conversation.start if write.conversation else 0


def _first_node(write: Write) -> Node:
    """Returns the node through which any next request of the write's conversation must pass."""
    return (write.conversation.ends[0] if write.conversation else write.checkpoint).node


def _is_in_use(write: Write) -> bool:
    return _first_node(write).lock_ref > 0


def _is_under(checkpoint: Checkpoint, salt_prefix: str) -> bool:
    return checkpoint.node.salt.startswith(salt_prefix)
