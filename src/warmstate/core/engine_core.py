"""The core's loop takes messages, runs a step, turns its tokens into text, and sends that without waiting."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from warmstate.api.options import EngineOptions
from warmstate.cache import CacheSpec, PrefixCache
from warmstate.cache.disk.budget import WriteBudget
from warmstate.cache.disk.folder import spare_bytes
from warmstate.cache.disk.index import DiskIndex
from warmstate.cache.disk.tier import DiskTier
from warmstate.cache.outline import TokenPath, outline
from warmstate.cache.policy.placement import SparsePlacement
from warmstate.cache.policy.reuse import ReuseCounts
from warmstate.cache.summary import SUMMARY_KEYS, Summary, summary
from warmstate.core.messages import Add, Answer, Call, Outputs, Status, Update
from warmstate.core.output_reader import OutputReader
from warmstate.core.plan import ExecutorLimits
from warmstate.core.request import Request
from warmstate.core.scheduler.scheduler import Progress, Scheduler
from warmstate.core.speculative.drafter import Drafter
from warmstate.core.status import status_under, whole_status
from warmstate.core.turns import Turns
from warmstate.errors import EngineError, StorageError, WarmstateError, first_line
from warmstate.executor.setup import AnyExecutor, PoolSetup
from warmstate.frontend.tokenizer_bundle import TokenizerBundle

log = logging.getLogger("warmstate")

POLL_SECONDS = 0.005  # The loop sleeps so long while only a timer or a disk transfer is pending.
IDLE_SECONDS = 1.0  # An idle loop still turns this often, which shows the watchdog that it is not frozen.
SEND_SECONDS = 0.05  # The tokens of quicker steps go out together, at least once in so long.
MAX_FAULTS = 8  # When more steps than this fail in a row, no request is to blame.
SHUTTING_DOWN = "the engine is shutting down"


@dataclass(frozen=True)
class DiskSetup:
    files: Path
    index: DiskIndex
    budget: WriteBudget
    expiry_seconds: float


@dataclass(frozen=True)
class CoreSetup:
    options: EngineOptions
    spec: CacheSpec
    pools: PoolSetup
    disk: DiskSetup | None
    bundle: TokenizerBundle
    limits: ExecutorLimits
    turns: Path | None = None


def may_hold(updates: list[tuple[int, Update]], gap_seconds: float) -> bool:
    """Says whether updates may wait for the next step's, if that puts so long between two messages.

    Each message wakes the server, which takes a core from the kernels. A reply's start and end never wait.
    """
    are_midway = [update.timings.predicted_n > 1 and not update.finish_reason for _, update in updates]
    return gap_seconds < SEND_SECONDS and bool(are_midway) and all(are_midway)


class EngineCore:
    """Only `receive` and `progress` may be called from another thread than the one in `run`."""

    def __init__(
        self, executor: AnyExecutor, setup: CoreSetup, send: Callable[[Outputs | Answer], None]
    ) -> None:
        options = setup.options
        executor.allocate(setup.pools)
        placement = SparsePlacement() if setup.limits.copies_checkpoints else None
        cache = PrefixCache(setup.spec, placement=placement, enabled=options.prefix_cache)
        disk = None
        if folder := setup.disk:
            spare = partial(spare_bytes, folder.files)
            disk = DiskTier(cache, folder.index, folder.budget, folder.expiry_seconds, spare)
        drafter = Drafter(executor.has_mtp_head) if options.drafts and setup.limits.drafts else None
        self.scheduler = Scheduler(
            cache, options.step_tokens, options.running_limit, disk, drafter, setup.limits
        )
        self.executor = executor
        self._loops = 0
        self._turns = Turns(setup.turns)
        self._bundle = setup.bundle
        self._send = send
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._readers: dict[Request, OutputReader] = {}
        self._requests: dict[int, Request] = {}
        self._updates: list[tuple[int, Update]] = []
        self._sent_status: Status | None = None
        self._sent_time = 0.0
        self._faults = 0
        self._flush_deadline: float | None = None

    def receive(self, message: Add | Call) -> None:
        if isinstance(message, Call):
            self._inbox.put(partial(self._answer, message))
        elif message.in_background:
            threading.Thread(target=self._add, args=(message,), name="warmstate-grammar", daemon=True).start()
        else:
            self._add(message)

    def run(self) -> None:
        """Returns after `shut_down`. After an exception the core may not be used again."""
        wait_seconds = 0.0
        while not self._has_shut_down():
            self._loops += 1
            with suppress(queue.Empty):
                self._inbox.get(timeout=wait_seconds)()
                while True:
                    self._inbox.get_nowait()()
            started = time.monotonic()
            worked = self._step()
            ended = time.monotonic()
            next_end = ended + (ended - started)
            if not (worked and may_hold(self._updates, next_end - self._sent_time)):
                self._send_outputs()
            wait_seconds = 0.0 if worked else POLL_SECONDS if self.scheduler.has_work else IDLE_SECONDS

    def progress(self) -> object:
        """Returns a value that changes unless the core is frozen. Waiting for another core counts as life."""
        return self._loops, self.executor.progress(), self._turns.is_waiting and time.monotonic()

    # The client calls the public methods below through a `Call`.

    def abort(self, number: int) -> None:
        if request := self._requests.get(number):
            self._forget(request)
            self.scheduler.finish(request, "abort")

    def set_paused(self, number: int, paused: bool) -> None:
        if request := self._requests.get(number):
            (self.scheduler.pause if paused else self.scheduler.resume)(request)

    def prewarm(self, request: Request, conversation_length: int) -> None:
        self.scheduler.prewarms.add(request, conversation_length)

    def status(self, salt_prefix: str | None, own_only: bool, path: TokenPath | None) -> Status:
        if salt_prefix is None:
            return whole_status(self.scheduler)
        self._send_prompt_progress()  # Otherwise the page would show its requests a step behind its tree.
        status = status_under(self.scheduler, salt_prefix) if own_only else whole_status(self.scheduler)
        return status | outline(self.scheduler.cache, salt_prefix, path)

    def clear(self, salt_prefix: str) -> None:
        self._bundle.vocabulary.forget(salt_prefix)
        self.executor.release(self.scheduler.clear(salt_prefix))
        self._send_outputs()

    def erase(self, salt_prefix: str, with_unlabelled: bool) -> bool:
        """Clears the disk too. Returns False while files are being deleted, and must then be called again."""
        disk = self.scheduler.disk
        if disk:
            disk.erase(salt_prefix, with_unlabelled)
        self.clear(salt_prefix)
        if disk and disk.deletion_error:
            raise StorageError(f"some files in the cache folder cannot be deleted: {disk.deletion_error}")
        return not (disk and disk.is_deleting)

    def use_drafter(self, drafter: Drafter | None) -> Drafter | None:
        earlier = self.scheduler.speculation.drafter
        self.scheduler.speculation.drafter = drafter
        return earlier

    def summary(self) -> Summary:
        """Tells a router what is cached. After a restart, the cache folder's checkpoints are all there is."""
        in_memory = summary(self.scheduler.cache)
        keys = in_memory.keys
        if disk := self.scheduler.disk:
            stored = (
                end.key for end in reversed(disk.index.ends) if end.fingerprint == disk.index.fingerprint
            )
            keys = list(dict.fromkeys([*keys, *islice(stored, SUMMARY_KEYS)]))
        return in_memory._replace(keys=keys[:SUMMARY_KEYS])

    def exchange_reuse_counts(self, pooled: ReuseCounts | None) -> ReuseCounts:
        return self.scheduler.cache.reuse.exchange(pooled)

    def wind_down(self) -> bool:
        """Returns whether the disk has nothing left to do."""
        self.scheduler.wind_down()
        return not (self.scheduler.disk and self.scheduler.disk.busy)

    def shut_down(self, flush_seconds: float) -> None:
        """Ends every request, and leaves so long for the queued disk writes."""
        for number in list(self._requests):
            self.abort(number)
            self._updates.append((number, Update(finish_reason="error", error=SHUTTING_DOWN)))
        self._send_outputs()
        self.scheduler.wind_down()
        self._flush_deadline = time.monotonic() + flush_seconds

    def _has_shut_down(self) -> bool:
        deadline = self._flush_deadline
        return deadline is not None and (not self.scheduler.has_work or time.monotonic() > deadline)

    def _answer(self, call: Call) -> None:
        value = error = None
        try:
            value = call.function(self, *call.arguments)
        except StorageError as refusal:
            error = refusal
        if call.number is not None:
            self._send(Answer(call.number, value, error))

    def _add(self, message: Add) -> None:
        """Compiles the requests' grammars, which is why it does not run on the loop's thread."""
        error = None
        try:
            readers = [OutputReader(new, self._bundle) for new in message.requests]
            self._inbox.put(partial(self._enqueue, readers))
        except WarmstateError as refusal:
            error = refusal
        except BaseException as fault:  # A panic in Rust is no Exception.
            log.exception("a request could not be added")
            error = EngineError(f"the request could not be added: {first_line(fault)}")
        self._send(Answer(message.number, error=error))

    def _enqueue(self, readers: list[OutputReader]) -> None:
        if self._flush_deadline is None:
            for reader in readers:
                self._readers[reader.request] = reader
                self._requests[reader.number] = reader.request
                self.scheduler.add(reader.request)

    def _forget(self, request: Request) -> None:
        del self._requests[self._readers.pop(request).number]

    def _step(self) -> bool:
        """Runs one forward pass and verifies its draft tokens. Returns whether there was anything to do."""
        worked = self._run_plan()
        while self.scheduler.is_verifying:
            self._run_plan()
        return worked

    def _run_plan(self) -> bool:
        # This is the clock of the cache folder's files, which unlike a monotonic one runs during a suspend.
        plan = self.scheduler.schedule(time.time())
        self._send_prompt_progress()
        if plan.chunks or plan.images:
            self._turns.take()
        elif not (plan.verifications or plan.replays):
            self._turns.give_up()
        result = self.executor.run(plan)
        if result.fault is not None:
            self._faults += 1
            if self._faults > MAX_FAULTS:
                raise EngineError(f"every step fails: {result.fault}")
        elif plan.chunks:
            self._faults = 0
        for progress in self.scheduler.commit(result, time.time()):
            self._read(progress)
        return bool(result.chunks or plan.images or plan.spare_slots or result.transfers)

    def _read(self, progress: Progress) -> None:
        request = progress.request
        reader = self._readers[request]
        (sample,) = progress.samples or (None,)
        try:
            update = reader.read(sample, self.scheduler)
        except Exception as error:
            log.exception("a reply could not be read")
            update = Update(finish_reason="error", error=f"the reply could not be read: {first_line(error)}")
            self.scheduler.finish(request, "abort")
        if update.finish_reason:
            self._forget(request)
        self._updates.append((reader.number, update))

    def _send_prompt_progress(self) -> None:
        readers = (self._readers[request] for request in self.scheduler.running if request in self._readers)
        if updates := [(each.number, update) for each in readers if (update := each.early_update())]:
            self._updates += updates
            self._send_outputs()

    def _send_outputs(self) -> None:
        status = whole_status(self.scheduler)
        if self._updates or status != self._sent_status:
            self._send(Outputs(self._updates, status))
            self._updates = []
            self._sent_status = status
            self._sent_time = time.monotonic()
