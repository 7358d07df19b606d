"""Decides what goes to disk and what comes back. The worker moves the bytes."""

import logging
import math
from dataclasses import dataclass, replace
from itertools import count

from warmstate.cache import PrefixCache
from warmstate.cache.disk.index import DIRECTORIES_BYTES, DiskIndex
from warmstate.cache.disk.names import HEADER_BYTES, FileName, charged_bytes, parse_name
from warmstate.cache.disk.retention import Retention
from warmstate.cache.disk.writes import MIN_GAIN_TOKENS, WriteQueue
from warmstate.cache.tokens import PrefixKey
from warmstate.cache.tree import Checkpoint
from warmstate.core.plan import Piece, StepPlan, Transfer, TransferResult
from warmstate.core.request import Request

log = logging.getLogger("warmstate")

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
        bytes_per_second: float = math.inf,
    ) -> None:
        self.index = index
        self.writable = writable
        self.flushing = False  # write what is queued without delay
        self.storing: _Store | None = None
        self.loading: dict[int, tuple[Request, list[FileName]]] = {}
        self._cache = cache
        self._queue = WriteQueue(cache, bytes_per_second)
        self._retention = Retention(cache, index)
        self._ids = count()
        self._now = 0.0
        self._read_bytes, self._read_seconds = (
            MIN_TIMED_BYTES,
            MIN_TIMED_BYTES / ASSUMED_READ_BYTES_PER_SECOND,
        )
        self._seconds_per_token: float | None = None
        self._damaged: list[str] = []
        cache.promoter.on_save = self._enqueue
        cache.is_stored = self._is_stored

    @property
    def busy(self) -> bool:
        return bool(self.storing or self.loading or self._queue)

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
        if not chain:
            return
        self.index.ends.move_to_end(chain[-1])  # it is in use, even if memory has it too
        gain = chain[-1].length - lease.computed
        if gain < MIN_GAIN_TOKENS or (self.storing and not set(chain).isdisjoint(self.storing.files)):
            return
        files = [name for name in chain if name.length > lease.computed]
        read_seconds = sum(map(self._file_bytes, files)) * self._read_seconds / self._read_bytes
        if self._seconds_per_token is not None and read_seconds > gain * self._seconds_per_token:
            return
        transfer = Transfer(
            next(self._ids), self._pieces(files), lease.pages, lease.slot, skip=lease.computed
        )
        plan.loads.append(transfer)
        self.loading[transfer.id] = (request, files)
        request.loading = True

    def next_write_time(self) -> float | None:
        if not self._queue:
            return None
        return self._now if self.flushing else self._queue.next_time()

    def start_store(self, plan: StepPlan) -> None:
        while not self.storing and (due := self.next_write_time()) is not None and due <= self._now:
            if checkpoint := self._queue.take(self._now):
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
                self._retention.forget(name)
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
        if self._is_stored(checkpoint.key):
            self._note_stored(checkpoint)
        if self.writable:
            self._queue.add(checkpoint, self._now)

    def _is_stored(self, key: PrefixKey) -> bool:
        return self.index.end_name(key) in self.index

    def _note_stored(self, checkpoint: Checkpoint) -> None:
        checkpoint.node.stored = checkpoint.key
        if mark := checkpoint.node.mark:
            self._retention.watch(self.index.end_name(checkpoint.key), mark)

    def _store(self, checkpoint: Checkpoint, plan: StepPlan) -> None:
        node = checkpoint.node
        assert node.mark is not None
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
        if is_full and is_mostly_new and not self._retention.admits(chain[-1], node.mark, in_use):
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
        self._queue.clear()
        for name in store.files:
            self.index.remove(name)

    def _charged_bytes(self, files: list[FileName]) -> int:
        return sum(charged_bytes(self._file_bytes(name)) for name in files)

    def _file_bytes(self, name: FileName) -> int:
        spec = self._cache.spec
        kv_bytes = (name.length - name.start) * spec.kv_bytes_per_token
        return HEADER_BYTES + kv_bytes + spec.state_bytes * name.is_end

    @staticmethod
    def _pieces(files: list[FileName]) -> list[Piece]:
        return [Piece(name.path, name.start, name.length, name.is_end) for name in files]
