"""The disk tier decides what is written to disk and what is loaded back. The executor moves the bytes."""

import logging
import math
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from warmstate.cache import Lease, PrefixCache
from warmstate.cache.disk.index import DIRECTORIES_BYTES, DiskIndex
from warmstate.cache.disk.names import HEADER_BYTES, FileName, charged_bytes, parse_name
from warmstate.cache.disk.policy import MIN_GAIN_TOKENS, Retention, WriteQueue
from warmstate.cache.tree import Checkpoint
from warmstate.core.plan import Piece, StepPlan, Transfer, TransferResult
from warmstate.core.request import Request

log = logging.getLogger("warmstate")

# The estimate of the disk's speed starts as if one load of this size had been timed at this rate.
ASSUMED_READ_BYTES, ASSUMED_BYTES_PER_SECOND = 64 << 20, 500e6


class _Store(NamedTuple):
    id: int
    checkpoint: Checkpoint
    files: list[FileName]


class DiskTier:
    """Only `start_load` and `finish` see a request. All else works on leases and checkpoints."""

    def __init__(self, cache: PrefixCache, index: DiskIndex, bytes_per_second: float = math.inf) -> None:
        self.index = index
        self.writable = True
        self.flushing = False  # If this is set, what is queued is written without delay.
        self.storing: _Store | None = None
        self.loading: dict[int, tuple[Request, list[FileName]]] = {}
        self._cache = cache
        self._queue = WriteQueue(cache, index, bytes_per_second)
        self._retention = Retention(cache, index)
        self._ids = count()
        self._now = 0.0
        self._read_bytes = ASSUMED_READ_BYTES
        self._read_seconds = ASSUMED_READ_BYTES / ASSUMED_BYTES_PER_SECOND
        self._seconds_per_token = math.inf
        self._damaged: list[str] = []  # The next write deletes these files.
        cache.promoter.on_save = self._enqueue
        cache.evictor.policy.is_stored = index.has

    @property
    def busy(self) -> bool:
        return bool(self.storing or self.loading or self._queue.due)

    def set_time(self, now: float) -> None:
        self._now = now

    def record_step(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_GAIN_TOKENS and seconds > 0:
            self._seconds_per_token = seconds / tokens

    def start_load(self, request: Request, plan: StepPlan) -> None:
        """Fills a newly admitted request's own pages and slot from disk, if that beats computing them."""
        lease = request.lease
        assert lease is not None
        if files := self._files_to_load(lease):
            load = Transfer(next(self._ids), _pieces(files), lease.pages, lease.slot, skip=lease.computed)
            plan.loads.append(load)
            self.loading[load.id] = (request, files)
            request.loading = True

    def next_write_time(self) -> float | None:
        if not self._queue.due:
            return None
        return self._now if self.flushing else self._queue.next_time()

    def start_store(self, plan: StepPlan) -> None:
        while not self.storing and (due := self.next_write_time()) is not None and due <= self._now:
            if checkpoint := self._queue.take(self._now):
                self._store(checkpoint, plan)

    def finish(self, result: TransferResult) -> Request | None:
        """Ends a transfer. If that was a load, it returns the request that was waiting for it."""
        if self.storing and self.storing.id == result.id:
            self._finish_store(self.storing, result)
            return None
        request, files = self.loading.pop(result.id)
        request.loading = False
        assert request.lease is not None
        loaded = self._finish_load(request.lease, files, result)
        if loaded and request.match and not request.generated:
            length = request.lease.computed
            matched, seen = max(length, request.match.matched), max(length, request.match.seen)
            request.match = replace(request.match, restored=length, matched=matched, seen=seen)
            request.loaded_tokens = loaded
        return request

    def _files_to_load(self, lease: Lease) -> list[FileName]:
        chain = self.index.deepest(lease.salt, lease.tokens.ids[:-1], lease.page_size)
        if not chain:
            return []
        self.index.ends.move_to_end(chain[-1])  # The prefix counts as used, even if memory has it too.
        gain = chain[-1].length - lease.computed
        if gain < MIN_GAIN_TOKENS or (self.storing and not set(chain).isdisjoint(self.storing.files)):
            return []
        files = [name for name in chain if name.length > lease.computed]
        read_seconds = sum(map(self._file_bytes, files)) * self._read_seconds / self._read_bytes
        return files if read_seconds <= gain * self._seconds_per_token else []

    def _finish_load(self, lease: Lease, files: list[FileName], result: TransferResult) -> int:
        """Returns how many tokens the lease has gained."""
        if result.error:
            log.warning("cache file %s cannot be used (%s); recomputing", result.path, result.error)
            self._cache.counts["disk_errors"] += 1
            if name := parse_name(result.path or ""):
                self.index.remove(name)
                self._retention.records.pop(name, None)
                self._damaged.append(name.path)
            return 0
        self._read_bytes += sum(map(self._file_bytes, files))
        self._read_seconds += result.seconds
        gain = files[-1].length - lease.computed
        self._cache.adopt(lease, files[-1].length)
        return gain

    def _enqueue(self, checkpoint: Checkpoint) -> None:
        if self.index.has(checkpoint.key):
            self._note_stored(checkpoint)
        if self.writable:
            self._queue.add(checkpoint, self._now)

    def _note_stored(self, checkpoint: Checkpoint) -> None:
        checkpoint.node.stored = checkpoint.key
        if record := checkpoint.node.record:
            self._retention.records[self.index.end_name(checkpoint.key)] = record

    def _store(self, checkpoint: Checkpoint, plan: StepPlan) -> None:
        node = checkpoint.node
        assert node.record is not None
        tokens = node.path_tokens()
        stored = self.index.deepest(node.salt, tokens, self._cache.spec.page_size)
        gain = node.end - (stored[-1].length if stored else 0)
        if gain < self._queue.least_gain(node):
            return
        chain = self.index.names_for(node.salt, tokens, checkpoint.key)
        if self._charged_bytes(chain) + DIRECTORIES_BYTES > self.index.limit_bytes:
            return
        files = [name for name in chain if name not in self.index]
        in_use = {loaded[-1] for _, loaded in self.loading.values()}
        is_full = self.index.used_bytes + self._charged_bytes(files) > self.index.limit_bytes
        is_mostly_new = 2 * gain > node.end
        if is_full and is_mostly_new and not self._retention.admits(node.record, in_use):
            return
        for name in files:
            self.index.add(name, self._file_bytes(name))
        self._queue.charge(sum(map(self._file_bytes, files)), self._now)
        self._note_stored(checkpoint)
        delete = self._damaged + [name.path for name in self._retention.shrink(chain[-1], in_use)]
        self._damaged = []
        self._cache.hold(checkpoint)
        self.storing = _Store(next(self._ids), checkpoint, files)
        pages = node.path_pages()
        plan.stores.append(Transfer(self.storing.id, _pieces(files), pages, checkpoint.slot, delete=delete))

    def _finish_store(self, store: _Store, result: TransferResult) -> None:
        self.storing = None
        self._cache.unhold(store.checkpoint)
        if result.error is None:
            self._cache.counts["disk_written_bytes"] += sum(map(self._file_bytes, store.files))
            return
        log.warning("cannot write to the cache folder (%s); writing is off until restart", result.error)
        self._cache.counts["disk_errors"] += 1
        self.writable = False
        self._queue.due.clear()
        for name in store.files:
            self.index.remove(name)

    def _charged_bytes(self, files: list[FileName]) -> int:
        return sum(charged_bytes(self._file_bytes(name)) for name in files)

    def _file_bytes(self, name: FileName) -> int:
        return HEADER_BYTES + self._cache.spec.bytes_of(name.length - name.start, states=name.is_end)


def _pieces(files: list[FileName]) -> list[Piece]:
    return [Piece(name.path, name.start, name.length, name.is_end) for name in files]
