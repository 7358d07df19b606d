"""The disk tier plans the cache folder's loads, writes and deletions. The executor moves the bytes."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import date
from itertools import count

from warmstate.cache import Lease, PrefixCache
from warmstate.cache.disk.budget import WriteBudget
from warmstate.cache.disk.index import DIRECTORIES_BYTES, DiskIndex
from warmstate.cache.disk.names import HEADER_BYTES, FileName, charged_bytes, owner_label, parse_name
from warmstate.cache.disk.queue import CRASH_SECONDS, IDLE_SECONDS, MIN_GAIN_TOKENS, Write, WriteQueue
from warmstate.cache.disk.retention import Retention
from warmstate.cache.layout import Storage
from warmstate.cache.tree import Checkpoint
from warmstate.core.plan import Piece, StepPlan, Transfer, TransferResult, Upkeep
from warmstate.core.request import Request

log = logging.getLogger("warmstate")

# The estimate of the disk's speed starts as if one load of this size had been timed at this rate.
ASSUMED_READ_BYTES, ASSUMED_BYTES_PER_SECOND = 64 << 20, 500e6
SOON_SECONDS = 2.0  # A write that is due later than this neither keeps the loop busy nor delays a shutdown.
INSPECTION_SECONDS = 60.0  # The tier looks this often for expired entries and for a drive that is filling.


@dataclass
class _Store:
    id: int
    upkeep: Upkeep
    write: Write | None  # A store without a write only does the upkeep.
    files: list[FileName]


class DiskTier:
    def __init__(
        self,
        cache: PrefixCache,
        index: DiskIndex,
        budget: WriteBudget,
        expiry_seconds: float = math.inf,
        spare_bytes: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """`spare_bytes` returns how far the drive's free space is above its floor, and may be negative."""
        self.index = index
        self.limit_bytes = index.limit_bytes  # The index's own limit is lower while the drive is full.
        self.queue = WriteQueue(cache, index, budget)
        self.writable = True
        self.deletion_error: str | None = None
        self.storing: _Store | None = None
        self.loading: dict[int, tuple[Request, list[FileName]]] = {}
        self._cache = cache
        self._retention = Retention(cache, index)
        self._expiry_seconds, self._spare_bytes = expiry_seconds, spare_bytes
        self._upkeep = Upkeep()  # The next store does this first.
        self._ids = count()
        self._now = 0.0
        self._written_by_day: Counter[date] = Counter()
        self._inspected_at = -math.inf
        self._read_bytes = ASSUMED_READ_BYTES
        self._read_seconds = ASSUMED_READ_BYTES / ASSUMED_BYTES_PER_SECOND
        cache.evictor.policy.is_stored = index.has

    @property
    def next_write_time(self) -> float:
        return self._now if self._upkeep else self.queue.next_time

    @property
    def busy(self) -> bool:
        return bool(self.storing or self.loading) or self.next_write_time <= self._now + SOON_SECONDS

    @property
    def written_today_bytes(self) -> int:
        return self._written_by_day[date.today()]

    @property
    def is_deleting(self) -> bool:
        return bool(self._upkeep.delete or (self.storing and self.storing.upkeep.delete))

    @property
    def held(self) -> list[Checkpoint]:
        """Returns the checkpoint that is being written, if any."""
        return [self.storing.write.checkpoint] if self.storing and self.storing.write else []

    def set_time(self, now: float) -> None:
        self._now = now
        if abs(now - self._inspected_at) >= INSPECTION_SECONDS and not (self.storing or self._upkeep):
            self._inspected_at = now
            self._delete(self.index.expire(used_before=now - self._expiry_seconds))
            self._fit_drive()
            self._delete(self._retention.shrink(None, self._in_use()))

    def record_step(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_GAIN_TOKENS and seconds > 0:
            self.queue.seconds_per_token = seconds / tokens

    def record_chunk(self, request: Request, lease: Lease, start: int) -> None:
        """Records a prompt's work about once a minute, so that a crash does not lose all of a long one."""
        minutes_per_token = self.queue.seconds_per_token / CRASH_SECONDS
        is_new_minute = int(start * minutes_per_token) != int(lease.computed * minutes_per_token)
        if is_new_minute and not (request.generated or request.prewarm):
            self.record_work(request, lease)

    def record_work(self, request: Request, lease: Lease) -> None:
        """Queues the writes that a request's work deserves. The lease may have just been released."""
        for node in lease.last_node.ancestry():
            if node.checkpoint and self.index.has(node.checkpoint.key):
                self._note_stored(node.checkpoint)
        if self.writable and request.storage > Storage.MEMORY:
            self.queue.add(request, lease, self._now)

    def delays(self, request: Request, plan: StepPlan) -> bool:
        """Tells whether a request must wait for writes, because it might evict work that is not on disk."""
        while self.queue.hurry_for(request, self._now):
            self.start_store(plan)
            if self.storing:
                return True
        return False

    def start_load(self, request: Request, plan: StepPlan) -> None:
        """Fills a newly admitted request's own pages and slot from disk, if that beats computing them."""
        lease = request.lease
        assert lease is not None and request.match is not None
        tokens = lease.tokens.ids[:-1]
        chain = self.index.deepest(lease.salt, tokens, lease.page_size)
        stored = max(chain[-1].length if chain else 0, self.index.tokens_in_segments(lease.salt, tokens))
        if stored > request.match.seen and not request.has_begun:  # A file does not say what came after it.
            request.match = replace(
                request.match, forgotten=max(stored, request.match.forgotten), is_unsure=True
            )
        if not chain:
            return
        self.index.use(chain[-1], self._now)  # The prefix counts as used, even if memory has it too.
        self._upkeep.used.append(chain[-1].path)
        self._add_label(owner_label(self.index.fingerprint, lease.salt))
        files = [name for name in chain if name.length > lease.computed]
        if (
            files and not request.needs_scores and self._is_worth_loading(files, lease)
        ):  # Files have no scores.
            load = Transfer(next(self._ids), _pieces(files), lease.pages, lease.slot, skip=lease.computed)
            load.window = self._cache.window_to_adopt(lease, files[-1].length)
            plan.loads.append(load)
            self.loading[load.id] = (request, files)
            request.loading = True

    def start_store(self, plan: StepPlan) -> None:
        while not self.storing and self.next_write_time <= self._now:
            # Deletions go first, since the drive's free space does not show them yet.
            write = None if self._upkeep.delete else self.queue.take(self._now)
            files = self._make_room_for(write) if write else []
            if files or self._upkeep:
                self._begin(write if files else None, files, plan)

    def finish(self, result: TransferResult) -> Request | None:
        """Ends a transfer. If that was a load, it returns the request that was waiting for it."""
        if self.storing and self.storing.id == result.id:
            self._finish_store(self.storing, result)
            return None
        request, files = self.loading.pop(result.id)
        request.loading = False
        assert request.lease is not None
        loaded = self._finish_load(request.lease, files, result)
        if loaded and request.match and not request.has_begun:
            length = request.lease.computed
            matched, seen = max(length, request.match.matched), max(length, request.match.seen)
            request.match = replace(request.match, restored=length, matched=matched, seen=seen)
            request.loaded_tokens = loaded
        return request

    def erase(self, salt_prefix: str, with_unlabelled: bool) -> None:
        """Deletes one API key's entries. They are gone once `is_deleting` is false."""
        self.queue.clear(salt_prefix)
        self._delete(self.index.erase(salt_prefix, with_unlabelled))

    def _is_worth_loading(self, files: list[FileName], lease: Lease) -> bool:
        gain = files[-1].length - lease.computed
        if gain < MIN_GAIN_TOKENS or (self.storing and not set(files).isdisjoint(self.storing.files)):
            return False
        read_seconds = self._bytes_of(files) * self._read_seconds / self._read_bytes
        return read_seconds <= gain * (self.queue.seconds_per_token or math.inf)

    def _finish_load(self, lease: Lease, files: list[FileName], result: TransferResult) -> int:
        """Returns how many tokens the lease has gained."""
        if result.error:
            if (name := parse_name(result.path or "")) and name in self.index:
                log.warning("cache file %s cannot be used (%s); recomputing", result.path, result.error)
                self._cache.counts["disk_errors"] += 1
                self._delete(self.index.remove(name) + self.index.sweep())
            return 0
        self._read_bytes += self._bytes_of(files)
        self._read_seconds += result.seconds
        gain = files[-1].length - lease.computed
        self._cache.adopt(lease, files[-1].length)
        return gain

    def _make_room_for(self, write: Write) -> list[FileName]:
        """Adds a write's files to the index, and evicts for them. Returns none if the write is dropped."""
        node, index = write.checkpoint.node, self.index
        assert node.record is not None
        end, tokens = index.end_name(write.checkpoint.key), node.path_tokens()
        if not write.conversation:
            self._delete(index.remove(end.turn_label))
        stored = index.deepest(node.salt, tokens, self._cache.spec.page_size)
        gain = node.end - (stored[-1].length if stored else 0)
        if gain < MIN_GAIN_TOKENS:
            return []
        self._fit_drive()
        labels = [
            owner_label(index.fingerprint, node.salt),
            *([end.turn_label] if write.conversation else []),
        ]
        chain = [*labels, *index.names_for(node.salt, tokens, write.checkpoint.key)]
        if self._charged_bytes(chain) + DIRECTORIES_BYTES > index.limit_bytes:
            return []
        files = [name for name in chain if name not in index]
        is_full = index.used_bytes + self._charged_bytes(files) > index.limit_bytes
        must_compete = is_full and 2 * gain > node.end and not write.is_asked_for
        if must_compete and not self._retention.admits(node.record, self._in_use()):
            return []
        for name in files:
            index.add(name, self._bytes_of([name]))
        index.use(end, self._now)
        self._note_stored(write.checkpoint)
        self._delete(self._retention.shrink(end, self._in_use()))
        return files

    def _begin(self, write: Write | None, files: list[FileName], plan: StepPlan) -> None:
        upkeep, self._upkeep = self._upkeep, Upkeep()
        self.storing = _Store(next(self._ids), upkeep, write, files)
        transfer = Transfer(self.storing.id, _pieces(files), upkeep=upkeep)
        if write:
            self.queue.budget.charge(self._bytes_of(files), self._now)
            upkeep.budget_level = round(self.queue.budget.level_bytes)
            upkeep.labels += [name.path for name in files if name.kind.is_label]
            self._cache.hold(write.checkpoint)
            transfer.pages, transfer.slot = write.checkpoint.node.path_pages(), write.checkpoint.slot
            transfer.window = write.checkpoint.window
            if write.conversation:
                write.conversation.is_on_disk = True
                write.conversation.written.add(write.checkpoint.key)
        plan.stores.append(transfer)

    def _finish_store(self, store: _Store, result: TransferResult) -> None:
        self.storing = None
        self.deletion_error = self.deletion_error or result.deletion_error
        if store.write is None:
            return
        self._cache.unhold(store.write.checkpoint)
        if result.error is None:
            written_bytes = self._bytes_of(store.files)
            self._cache.counts["disk_written_bytes"] += written_bytes
            self._written_by_day[date.today()] += written_bytes
            self._supersede(store.write)
            return
        self._cache.counts["disk_errors"] += 1
        was_erased = store.files[-1] not in self.index
        self._delete(self.index.remove_with_unused_parents(store.files[-1]))
        if not result.is_drive_full:
            log.warning("cannot write to the cache folder (%s); writing is off until restart", result.error)
            self.writable = False
            self.queue.clear("")
        elif self.index.ends and not was_erased:  # A quota, or another program, has taken the room.
            log.warning("cannot write to the cache folder (%s); evicting for room", result.error)
            self.index.limit_bytes = self.index.used_bytes - self._charged_bytes(store.files)
            self._delete(self._retention.shrink(None, self._in_use()))
            self.queue.put_back(store.write, self._now + IDLE_SECONDS)

    def _supersede(self, write: Write) -> None:
        """Deletes a conversation's earlier entries, but for the deepest that each of its ends can use."""
        if not (conversation := write.conversation):
            return
        node, index = write.checkpoint.node, self.index
        earlier = {
            *index.ends_along(node.salt, node.path_tokens()),
            *map(index.end_name, conversation.written),
        }
        needed = self._in_use()
        for end in conversation.ends:
            needed.update(index.ends_along(node.salt, end.node.path_tokens())[-1:])
        for name in earlier - needed:
            if name.turn_label in index:
                self._delete(index.remove_with_unused_parents(name))
        conversation.written = set(filter(index.has, conversation.written))

    def _fit_drive(self) -> None:
        self.index.limit_bytes = int(min(self.limit_bytes, self.index.used_bytes + self._spare_bytes()))

    def _note_stored(self, checkpoint: Checkpoint) -> None:
        checkpoint.node.stored = checkpoint.key
        if record := checkpoint.node.record:
            self._retention.records[self.index.end_name(checkpoint.key)] = record

    def _add_label(self, label: FileName) -> None:
        if label not in self.index and self.index.used_bytes + charged_bytes(0) <= self.index.limit_bytes:
            self.index.add(label, 0)
            self._upkeep.labels.append(label.path)

    def _delete(self, files: Iterable[FileName]) -> None:
        for name in files:
            self._retention.records.pop(name, None)
            self._upkeep.delete.append(name.path)
            if name.path in self._upkeep.labels:
                self._upkeep.labels.remove(name.path)

    def _in_use(self) -> set[FileName]:
        return {files[-1] for _, files in self.loading.values()}

    def _charged_bytes(self, files: list[FileName]) -> int:
        return sum(charged_bytes(self._bytes_of([name])) for name in files)

    def _bytes_of(self, files: list[FileName]) -> int:
        spec, full = self._cache.spec, (name for name in files if not name.kind.is_label)
        return sum(HEADER_BYTES + spec.bytes_of(name.length - name.start, name.is_end) for name in full)


def _pieces(files: list[FileName]) -> list[Piece]:
    return [
        Piece(name.path, name.start, name.length, name.is_end) for name in files if not name.kind.is_label
    ]
