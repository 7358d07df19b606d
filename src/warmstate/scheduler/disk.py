"""Decides what goes to disk and what comes back. The worker moves the bytes."""

import logging
import math
from collections import OrderedDict
from dataclasses import dataclass, replace
from itertools import count

from warmstate.cache import Kind, PrefixCache
from warmstate.cache.tree import Checkpoint
from warmstate.plan import Piece, StepPlan, Transfer, TransferResult
from warmstate.scheduler.request import Request
from warmstate.storage.index import DIRECTORIES_BYTES, DiskIndex
from warmstate.storage.names import HEADER_BYTES, FileName, charged_bytes, parse_name

log = logging.getLogger("warmstate")

STORED_KINDS = (Kind.TURN, Kind.PREWARM, Kind.SYSTEM, Kind.BRANCH, Kind.REPLY, Kind.RESUME)
SHARED_KINDS = (Kind.SYSTEM, Kind.BRANCH)
SETTLE_SECONDS = 0.5  # lets a quick next turn supersede an entry before it is written
CROWDED_SHARE = 0.25  # of the budget; above it, entries are written without that delay
MIN_GAIN_TOKENS = 16  # over the deepest stored prefix
MIN_SUPERSEDED_GAIN_TOKENS = 1024
MAX_QUEUED = 256
WRITE_BYTES_PER_SECOND = 100 << 20
WRITE_BURST_BYTES = 1 << 30
ASSUMED_READ_BYTES_PER_SECOND = 500e6  # until loads have been timed
MIN_TIMED_BYTES = 64 << 20


@dataclass
class _Store:
    id: int
    checkpoint: Checkpoint
    files: list[FileName]


class DiskTier:
    def __init__(
        self,
        cache: PrefixCache,
        index: DiskIndex,
        writable: bool = True,
        bytes_per_second: float = WRITE_BYTES_PER_SECOND,
    ) -> None:
        self.index = index
        self.writable = writable
        self.flushing = False  # write what is queued without delay
        self.storing: _Store | None = None
        self.loading: dict[int, tuple[Request, list[FileName]]] = {}
        self._cache = cache
        self._queued: OrderedDict[Checkpoint, float] = OrderedDict()  # with the time when each is due
        self._ids = count()
        self._now = 0.0
        self._bytes_per_second = bytes_per_second
        self._paid_until = -math.inf  # the time by which the rate allows all that has been written
        self._read_bytes, self._read_seconds = (
            MIN_TIMED_BYTES,
            MIN_TIMED_BYTES / ASSUMED_READ_BYTES_PER_SECOND,
        )
        self._seconds_per_token: float | None = None
        self._damaged: list[str] = []
        cache.promoter.on_save = self._enqueue

    @property
    def busy(self) -> bool:
        return bool(self.storing or self.loading or self._queued)

    def set_time(self, now: float) -> None:
        self._now = now

    def record_step(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_GAIN_TOKENS and seconds > 0:
            self._seconds_per_token = seconds / tokens

    def start_load(self, request: Request, plan: StepPlan) -> None:
        """Fill a newly admitted request's own pages and slot from disk, if that beats computing them."""
        lease = request.lease
        assert lease is not None
        chain = self.index.deepest(request.salt, lease.tokens.ids[:-1], self._cache.spec.page_size)
        gain = chain[-1].length - lease.computed if chain else 0
        if gain < MIN_GAIN_TOKENS or (self.storing and not set(chain).isdisjoint(self.storing.files)):
            return
        files = [name for name in chain if name.length > lease.computed]
        read_seconds = sum(map(self._file_bytes, files)) * self._read_seconds / self._read_bytes
        if self._seconds_per_token is not None and read_seconds > gain * self._seconds_per_token:
            return
        self.index.ends.move_to_end(chain[-1])
        transfer = Transfer(
            next(self._ids), self._pieces(files), lease.pages, lease.slot, skip=lease.computed
        )
        plan.loads.append(transfer)
        self.loading[transfer.id] = (request, files)
        request.loading = True

    def next_write_time(self) -> float | None:
        if not self._queued:
            return None
        if self.flushing:
            return self._now
        may_be_evicted = self._cache.allocator.used_bytes > CROWDED_SHARE * self._cache.spec.budget_bytes
        return max(self._paid_until, self._now if may_be_evicted else next(iter(self._queued.values())))

    def start_store(self, plan: StepPlan) -> None:
        while not self.storing and (due := self.next_write_time()) is not None and due <= self._now:
            checkpoint, _ = self._queued.popitem(last=False)
            if checkpoint.valid:
                self._store(checkpoint, plan)

    def finish(self, result: TransferResult) -> Request | None:
        """Returns the request, if this was its load."""
        if self.storing and self.storing.id == result.id:
            self._finish_store(self.storing, result)
            return None
        request, files = self.loading.pop(result.id)
        lease, request.loading = request.lease, False
        assert lease is not None
        if result.error:
            log.warning("cache file %s cannot be used (%s); recomputing", result.path, result.error)
            self._cache.counts["disk_errors"] += 1
            if name := parse_name(result.path or ""):
                self.index.remove(name)
                self._damaged.append(name.path)
            return request
        self._read_bytes += sum(map(self._file_bytes, files))
        self._read_seconds += result.seconds
        length = files[-1].length
        loaded = length - lease.computed
        self._cache.adopt(lease, length)
        if request.match and not request.generated:
            matched, seen = max(length, request.match.matched), max(length, request.match.seen)
            request.match = replace(request.match, restored=length, matched=matched, seen=seen)
            request.loaded_tokens = loaded
        return request

    def _enqueue(self, checkpoint: Checkpoint) -> None:
        mark = checkpoint.node.mark
        if self.writable and mark and mark.kind in STORED_KINDS:
            self._queued[checkpoint] = self._now + SETTLE_SECONDS
            if len(self._queued) > MAX_QUEUED:
                self._queued.popitem(last=False)

    def _store(self, checkpoint: Checkpoint, plan: StepPlan) -> None:
        node, mark = checkpoint.node, checkpoint.node.mark
        if mark is None or mark.kind not in STORED_KINDS:
            return
        tokens = node.path_tokens()
        stored = self.index.deepest(node.salt, tokens, self._cache.spec.page_size)
        superseded = mark.kind not in SHARED_KINDS and any(
            later.valid and later.node.mark and later.node.mark.lineage.turn > mark.lineage.turn
            for later in self._queued
            if node in later.node.ancestry()
        )
        gain = node.end - (stored[-1].length if stored else 0)
        if gain < (MIN_SUPERSEDED_GAIN_TOKENS if superseded else MIN_GAIN_TOKENS):
            return
        chain = self.index.names_for(node.salt, tokens, checkpoint.key)
        needed = sum(charged_bytes(self._file_bytes(name)) for name in chain)
        if needed + DIRECTORIES_BYTES > self.index.limit_bytes:
            return
        files = [name for name in chain if name not in self.index]
        for name in files:
            self.index.add(name, self._file_bytes(name))
        saved_up = self._now - WRITE_BURST_BYTES / self._bytes_per_second
        self._paid_until = (
            max(self._paid_until, saved_up) + sum(map(self._file_bytes, files)) / self._bytes_per_second
        )
        delete = self._damaged + [name.path for name in self.index.shrink(spare=chain[-1])]
        self._damaged = []
        self._cache.hold(checkpoint)
        self.storing = _Store(next(self._ids), checkpoint, files)
        pages = node.path_pages()
        plan.stores.append(Transfer(self.storing.id, self._pieces(files), pages, checkpoint.slot, 0, delete))

    def _finish_store(self, store: _Store, result: TransferResult) -> None:
        self.storing = None
        self._cache.unhold(store.checkpoint)
        if result.error is None:
            self._cache.counts["disk_written_bytes"] += sum(map(self._file_bytes, store.files))
            return
        log.warning("cannot write to the cache folder (%s); writing is off until restart", result.error)
        self._cache.counts["disk_errors"] += 1
        self.writable = False
        self._queued.clear()
        for name in store.files:
            self.index.remove(name)

    def _file_bytes(self, name: FileName) -> int:
        spec = self._cache.spec
        kv_bytes = (name.length - name.start) * spec.kv_bytes_per_token
        return HEADER_BYTES + kv_bytes + spec.state_bytes * name.is_end

    @staticmethod
    def _pieces(files: list[FileName]) -> list[Piece]:
        return [Piece(name.path, name.start, name.length, name.is_end) for name in files]
