"""Steps the core on a thread of its own, replaces it when it fails, and keeps a snapshot of its status."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from itertools import islice

from warmstate.api.options import EngineOptions
from warmstate.cache.outline import TokenPath, outline
from warmstate.cache.policy.reuse import Evidence
from warmstate.cache.summary import Summary, summary
from warmstate.cache.tokens import PrefixKey, TokenList
from warmstate.core.commands import Commands
from warmstate.core.launcher import Launcher
from warmstate.core.messages import Job, Limits, Listener, Room, Submission, Update
from warmstate.core.output_reader import Client
from warmstate.core.scheduler.request import Request
from warmstate.core.scheduler.scheduler import Progress, Scheduler
from warmstate.core.speculative.drafter import Drafter
from warmstate.core.status import Status, status_under, whole_status
from warmstate.errors import ModelError, WarmstateError, first_line
from warmstate.executor.setup import WorkerDiedError
from warmstate.frontend.tokenizer_bundle import TokenizerBundle
from warmstate.models.model import Model

log = logging.getLogger("warmstate")

POLL_SECONDS = 0.005  # while only a timer or a transfer is pending
PING_SECONDS = 1.0  # how soon an idle worker's death is noticed
FLUSH_SECONDS = 10.0
MAX_RESTARTS_PER_REQUEST = 2  # it may be their cause
MAX_FRUITLESS_STARTS = 3  # of workers that die before their first step ends, one after another


class Supervisor:
    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        isolated: bool = False,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        """An `isolated` worker has a process of its own. `meanwhile` is called while it loads."""
        self._launcher = Launcher(model, options, isolated)
        bundle = cache(lambda: TokenizerBundle(model))

        def while_loading() -> int:
            meanwhile()
            return bundle().tokenizer.size

        try:
            self._core = self._launcher.start(while_loading)
        except BaseException as error:
            self._launcher.close()
            if isinstance(error, WorkerDiedError):
                raise ModelError(f"{error} while loading the model") from error
            raise
        self.bundle = bundle()
        self.ready = True
        self.failure: str | None = None
        self._commands = Commands()
        self._room = Room(options.max_running + options.max_queue)
        self._clients: dict[Request, Client] = {}
        self._outbox: list[tuple[Client, Update]] = []
        self._earlier_counts: Counter[str] = Counter()
        self._fruitless_starts = 0
        self._flush_deadline: float | None = None
        self._snapshot = whole_status(self._scheduler, self._earlier_counts)
        self._thread = threading.Thread(target=self._run, name="warmstate-engine", daemon=True)
        self._thread.start()

    @property
    def limits(self) -> Limits:
        return self._launcher.limits

    @property
    def _scheduler(self) -> Scheduler:
        return self._core.scheduler

    def submit(self, jobs: list[tuple[Job, Listener]], past_limit: bool = False) -> Submission:
        clients = [Client(job, listener, self.bundle) for job, listener in jobs]
        self._room.take(len(clients), past_limit)
        try:
            self._commands.require(lambda: self._add(clients))
        except WarmstateError:
            self._room.give_back(len(clients))
            raise

        def for_each(action: Callable[[Request], None]) -> None:
            for client in clients:
                if client.request in self._clients:
                    action(client.request)

        # The scheduler is looked up when the command runs, since a restart replaces it.
        return Submission(
            cancel=lambda: self._commands.post(lambda: for_each(self._abort)),
            pause=lambda: self._commands.post(lambda: for_each(self._scheduler.pause)),
            resume=lambda: self._commands.post(lambda: for_each(self._scheduler.resume)),
        )

    def prewarm(self, job: Job, conversation_length: int) -> None:
        request = Request(
            TokenList(job.tokens),
            0,
            job.salt,
            job.layout,
            prewarm=True,
            prewarm_kind=job.prewarm_kind,
            images=job.images,
        )
        self._commands.post(lambda: self._scheduler.prewarms.add(request, conversation_length))

    def snapshot(self) -> Status:
        snapshot = self._snapshot
        # Requests that arrived during the running step are waiting too.
        return snapshot | {"waiting": max(0, self._room.taken - snapshot["running"])}

    def status(
        self, salt_prefix: str | None = None, own_only: bool = False, path: TokenPath | None = None
    ) -> Status:
        def read() -> Status:
            if salt_prefix is None:
                return whole_status(self._scheduler, self._earlier_counts)
            self._send_progress()  # or the page would show its requests a step behind its tree
            tree = {"tree": outline(self._scheduler.cache, salt_prefix, path)}
            if own_only:
                return status_under(self._scheduler, salt_prefix) | tree
            return whole_status(self._scheduler, self._earlier_counts) | tree

        return self._commands.call(read)

    def clear(self, salt_prefix: str = "") -> None:
        def clear() -> None:
            self._scheduler.clear(salt_prefix)
            self._take_snapshot()

        self._commands.call(clear)

    def use_drafter(self, drafter: Drafter | None) -> Drafter | None:
        """For checks and benchmarks; it lasts until the worker restarts. Returns the one before."""

        def swap() -> Drafter | None:
            drafting = self._scheduler.drafting
            earlier = drafting.drafter
            drafting.drafter = drafter
            return earlier

        return self._commands.call(swap)

    def flush(self) -> None:
        """Waits until all that is meant for the disk is there. From then on, writes are not delayed."""
        self._commands.call(lambda: self._scheduler.wind_down())
        while self.status().get("disk_pending"):
            time.sleep(POLL_SECONDS)

    def summary(self) -> Summary:
        return self._commands.call(lambda: summary(self._scheduler.cache))

    def stored_keys(self, count: int) -> list[PrefixKey]:
        """Of the checkpoints in the cache folder that were used last."""

        def read() -> list[PrefixKey]:
            if not (disk := self._scheduler.disk):
                return []
            own = (end for end in reversed(disk.index.ends) if end.fingerprint == disk.index.fingerprint)
            return [end.key for end in islice(own, count)]

        return self._commands.call(read)

    def exchange_evidence(self, pooled: Evidence | None) -> Evidence:
        return self._commands.call(lambda: self._scheduler.cache.reuse.exchange(pooled))

    def close(self) -> None:
        """Ends what still runs, and writes what is queued for the disk, within a bound."""
        if self._flush_deadline is None:
            self._flush_deadline = time.monotonic() + FLUSH_SECONDS
        self._commands.refuse("the engine is closed")
        self._commands.post(lambda: None)  # wakes the thread
        if threading.current_thread() is self._thread:
            return
        self._thread.join(FLUSH_SECONDS)
        while self._thread.is_alive():  # in a step, or loading a new worker
            self._launcher.interrupt()
            self._thread.join(PING_SECONDS)

    def _run(self) -> None:
        try:
            self._serve()
            self._flush()
        except Exception as error:
            self.failure = first_line(error)
            log.error("the engine has stopped: %s", self.failure, exc_info=not _is_expected(error))
        finally:
            self.ready = False
            reason = self.failure or "the engine is shutting down"
            self._commands.refuse(reason)
            try:
                self._commands.run_pending()
            finally:
                self._fail(list(self._clients), reason)
                self._launcher.close()

    def _serve(self) -> None:
        wait_seconds = 0.0
        while self._flush_deadline is None:
            try:
                self._commands.run_pending(wait_seconds)
                if self._flush_deadline is None:
                    wait_seconds = self._step()
            except Exception as error:
                self._restart(error)

    def _flush(self) -> None:
        if not self.ready:  # closed during a restart, so nothing is cached
            return
        self.ready = False
        self._commands.run_pending()
        requests = list(self._clients)
        self._fail(requests, "the engine is shutting down")
        for request in requests:
            self._scheduler.finish(request, "abort")
        self._scheduler.wind_down()
        assert self._flush_deadline is not None
        try:
            while self._scheduler.has_work and time.monotonic() < self._flush_deadline:
                if not self._core.step().worked:
                    time.sleep(POLL_SECONDS)
        except WorkerDiedError as error:
            log.warning("not every queued write reached the cache folder: %s", error)

    def _step(self) -> float:
        """Returns how long the thread may sleep."""
        worked = self._step_core(meanwhile=self._send_progress)
        while self._scheduler.is_checking:  # checks take no time, so their tokens go out together
            worked = self._step_core()
        self._take_snapshot()
        if worked:  # the updates go out once the next step has begun, which they would otherwise delay
            return 0.0
        self._send_updates()
        return POLL_SECONDS if self._scheduler.has_work else PING_SECONDS

    def _send_progress(self) -> None:
        """With the updates that are waiting."""
        for request in self._scheduler.running:
            client = self._clients.get(request)
            if client and (update := client.early_update()):
                self._outbox.append((client, update))
        self._send_updates()

    def _step_core(self, meanwhile: Callable[[], None] = lambda: None) -> bool:
        step = self._core.step(meanwhile)
        self._fruitless_starts = 0
        for progress in step.progress:
            self._read(progress)
        return step.worked

    def _read(self, progress: Progress) -> None:
        request = progress.request
        client = self._clients[request]
        (sample,) = progress.samples or (None,)
        try:
            update = client.read(sample, self._scheduler)
        except Exception as error:
            log.exception("a reply could not be read")
            update = Update(finish_reason="error", error=f"the reply could not be read: {first_line(error)}")
            self._scheduler.finish(request, "abort")
        if update.finish_reason:
            self._forget(request)
        self._outbox.append((client, update))

    def _take_snapshot(self) -> None:
        """Before updates are sent, so that whoever has an answer also finds it counted."""
        self._snapshot = whole_status(self._scheduler, self._earlier_counts)

    def _send_updates(self) -> None:
        outbox = self._outbox
        self._outbox = []
        for client, update in outbox:
            try:
                client.listener(update)
            except Exception:
                log.exception("an update could not be delivered")
                self._commands.post(partial(self._abort, client.request))  # a step may be under way

    def _add(self, clients: list[Client]) -> None:
        self._clients |= {client.request: client for client in clients}
        for client in clients:
            self._scheduler.add(client.request)

    def _abort(self, request: Request) -> None:
        if request in self._clients:
            self._forget(request)
            self._scheduler.finish(request, "abort")

    def _forget(self, request: Request) -> Client:
        self._room.give_back(1)
        return self._clients.pop(request)

    def _fail(self, requests: list[Request], message: str) -> None:
        self._outbox += [
            (self._forget(request), Update(finish_reason="error", error=message)) for request in requests
        ]
        self._send_updates()

    def _restart(self, error: Exception) -> None:
        """A new worker and an empty cache. Requests go on from their tokens, and get the same answers."""
        self.ready = False
        if self._flush_deadline is not None:
            return
        log.error("%s; restarting the worker", error, exc_info=not _is_expected(error))
        self._earlier_counts += self._scheduler.cache.counts
        self._earlier_counts["worker_restarts"] += 1
        lost = []
        for request, client in self._clients.items():
            if request.lease:
                client.restarts += 1
            if client.restarts > MAX_RESTARTS_PER_REQUEST or not client.is_up_to_date:
                lost.append(request)
        self._fail(lost, f"the worker failed: {error}")
        while self._flush_deadline is None:
            if self._fruitless_starts == MAX_FRUITLESS_STARTS:
                raise ModelError(f"the worker cannot be restarted: {error}")
            self._fruitless_starts += 1
            try:
                self._core = self._launcher.start(lambda: self.bundle.tokenizer.size)
            except WorkerDiedError as death:
                log.error("%s while loading", death)
                error = death
                continue
            except WarmstateError as refusal:
                raise ModelError(f"the worker cannot be restarted: {refusal}") from refusal
            for request in self._clients:
                self._scheduler.take_over(request)
            self._take_snapshot()
            self.ready = True
            return


def _is_expected(error: Exception) -> bool:
    """Whether its message says enough, with no traceback."""
    return isinstance(error, WorkerDiedError | WarmstateError)
