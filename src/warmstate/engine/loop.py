"""The step loop: schedule, run, commit, on a thread of its own. Other threads post commands to it."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from warmstate.cache import Match, accounts
from warmstate.cache.accounts import Summary, outline, summary
from warmstate.cache.reuse import Evidence
from warmstate.cache.tokens import TokenList
from warmstate.daemons import resolve
from warmstate.engine.assets import Assets
from warmstate.engine.jobs import Cancel, Job, Limits, Listener, Update, check_room
from warmstate.engine.options import EngineOptions
from warmstate.engine.output import Output
from warmstate.engine.runtime import Runtime
from warmstate.errors import EngineError, ModelError, RequestError
from warmstate.models.model import Model
from warmstate.plan import Sample
from warmstate.scheduler.request import Request
from warmstate.worker.protocol import WorkerDiedError

log = logging.getLogger("warmstate")

POLL_SECONDS = 0.005  # while only a timer or a transfer is pending
PING_SECONDS = 1.0  # how soon an idle worker's death is noticed
FLUSH_SECONDS = 10.0
MAX_CRASHES = 2  # that a request may sit through: it may be their cause

T = TypeVar("T")


@dataclass
class _Client:
    listener: Listener
    output: Output
    knows_reuse: bool = False
    crashes: int = 0


class StepLoop:
    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        isolated: bool = False,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        """`meanwhile` is called while the worker loads."""
        self._options = options
        self._runtime = Runtime(model, options, isolated)
        assets = cache(lambda: Assets(model))

        def while_loading() -> int:
            meanwhile()
            return assets().tokenizer.size

        try:
            self._runtime.start(while_loading)
        except BaseException as error:
            self._runtime.close()
            if isinstance(error, WorkerDiedError):
                raise ModelError(f"{error} while loading the model") from error
            raise
        self.assets = assets()
        self.ready = True
        self._commands: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._clients: dict[Request, _Client] = {}
        self._earlier_counts: Counter[str] = Counter()
        self._lock = threading.Lock()  # for the two below, and for posting
        self._unfinished = 0
        self._refusal: str | None = None
        self._flush_deadline: float | None = None
        self._thread = threading.Thread(target=self._run, name="warmstate-engine", daemon=True)
        self._thread.start()

    @property
    def limits(self) -> Limits:
        return self._runtime.limits

    @property
    def stopped(self) -> bool:
        return not self._thread.is_alive()

    def submit(self, jobs: list[tuple[Job, Listener]]) -> Cancel:
        clients = dict(self._prepare(job, listener) for job, listener in jobs)
        with self._lock:
            if self._refusal:
                raise EngineError(self._refusal)
            check_room(len(jobs), self._unfinished, self._options.max_running + self._options.max_queue)
            self._unfinished += len(jobs)
            self._commands.put(lambda: self._add(clients))
        return lambda: self._commands.put(lambda: self._abort(list(clients)))

    def prewarm(self, job: Job, conversation_length: int) -> None:
        request = Request(TokenList(job.tokens), 0, job.salt, job.layout, prewarm=True)
        self._commands.put(lambda: self._runtime.scheduler.prewarms.add(request, conversation_length))

    def status(self, salt_prefix: str | None = None) -> dict[str, Any]:
        return self._call(lambda: self._status(salt_prefix))

    def clear(self, salt_prefix: str = "") -> None:
        self._call(lambda: self._runtime.scheduler.clear(salt_prefix))

    def flush(self) -> None:
        """Waits until all that is meant for the disk is there. From then on, writes are not delayed."""
        self._call(lambda: self._runtime.scheduler.wind_down())
        while self.status().get("disk_pending"):
            time.sleep(POLL_SECONDS)

    def summary(self) -> Summary:
        return self._call(lambda: summary(self._runtime.scheduler.cache))

    def exchange_evidence(self, pooled: Evidence | None) -> Evidence:
        return self._call(lambda: self._runtime.scheduler.cache.reuse.exchange(pooled))

    def close(self) -> None:
        """Ends what still runs, and writes what is queued for the disk, within a bound."""
        with self._lock:
            self._refusal = self._refusal or "the engine is closed"
            self._commands.put(self._begin_closing)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _call(self, function: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        with self._lock:
            if self._refusal:
                raise EngineError(self._refusal)
            self._commands.put(lambda: resolve(answer, function))
        return answer.result()

    def _prepare(self, job: Job, listener: Listener) -> tuple[Request, _Client]:
        output = Output(job, self.assets)
        allowed = output.allowed()
        if output.error:
            raise RequestError(f"the grammar cannot be enforced: {output.error}")
        request = Request(
            TokenList(job.tokens),
            job.max_tokens,
            job.salt,
            job.layout,
            job.sampling,
            output.stop_tokens,
            allowed,
        )
        return request, _Client(listener, output)

    def _run(self) -> None:
        wait = 0.0
        try:
            while not self._is_over():
                try:
                    self._obey(wait)
                    wait = self._step()
                except Exception as error:
                    self._recover(error)
        finally:
            with self._lock:
                self._refusal = self._refusal or "the engine has stopped"
            self.ready = False
            self._obey(0.0)
            self._fail(list(self._clients), self._refusal)
            self._runtime.close()

    def _is_over(self) -> bool:
        deadline = self._flush_deadline
        return deadline is not None and (not self._runtime.scheduler.has_work or time.monotonic() > deadline)

    def _obey(self, wait: float) -> None:
        try:
            if wait:
                self._commands.get(timeout=wait)()
            while True:
                self._commands.get_nowait()()
        except queue.Empty:
            return

    def _step(self) -> float:
        """Returns how long the loop may sleep."""
        scheduler = self._runtime.scheduler
        plan = scheduler.schedule(time.monotonic())
        result = self._runtime.worker.run(plan)
        for request, sample in scheduler.commit(result, time.monotonic()):
            self._deliver(request, sample)
        self._tell_reuse()
        if plan.chunks or plan.spare_slots or result.transfers:
            return 0.0
        return POLL_SECONDS if scheduler.has_work else PING_SECONDS

    def _deliver(self, request: Request, sample: Sample | None) -> None:
        client, scheduler = self._clients[request], self._runtime.scheduler
        output = client.output
        parsed = output.push(sample.token if sample else None, request.finish_reason)
        if output.is_over:
            scheduler.finish(request, "stop")
            request.finish_reason = "stop"
        elif not request.finish_reason:
            request.allowed = output.allowed()
            if output.error:
                request.error = f"the grammar failed: {output.error}"
                scheduler.finish(request, "error")
        if request.finish_reason:
            self._forget(request)
        ending = (request.finish_reason, output.stopped_by, request.error)
        client.listener(
            Update(parsed, sample, request.match or Match(), request.from_disk, *ending, output.in_text)
        )

    def _tell_reuse(self) -> None:
        for request in self._runtime.scheduler.running:
            client = self._clients.get(request)
            if client and not client.knows_reuse and request.computed_tokens and not request.generated:
                client.knows_reuse = True
                client.listener(Update(match=request.match or Match(), from_disk=request.from_disk))

    def _add(self, clients: dict[Request, _Client]) -> None:
        self._clients |= clients
        for request in clients:
            self._runtime.scheduler.add(request)

    def _abort(self, requests: list[Request]) -> None:
        for request in requests:
            if request in self._clients:
                self._forget(request)
                self._runtime.scheduler.finish(request, "abort")

    def _forget(self, request: Request) -> _Client:
        with self._lock:
            self._unfinished -= 1
        return self._clients.pop(request)

    def _fail(self, requests: list[Request], message: str) -> None:
        for request in requests:
            self._forget(request).listener(Update(finish_reason="error", error=message))

    def _begin_closing(self) -> None:
        scheduler, requests = self._runtime.scheduler, list(self._clients)
        self.ready, self._flush_deadline = False, time.monotonic() + FLUSH_SECONDS
        self._fail(requests, "the engine is shutting down")
        for request in requests:
            scheduler.finish(request, "abort")
        scheduler.wind_down()

    def _recover(self, error: Exception) -> None:
        """A new worker and an empty cache. Requests go on from their tokens, and get the same answers."""
        log.error(
            "%s; restarting the worker", error, exc_info=not isinstance(error, WorkerDiedError | ModelError)
        )
        self.ready = False
        if self._flush_deadline is not None:
            self._flush_deadline = 0.0
            return
        self._earlier_counts += self._runtime.scheduler.cache.counts + Counter(worker_restarts=1)
        for request, client in self._clients.items():
            client.crashes += request.lease is not None
        self._fail(
            [r for r, c in self._clients.items() if c.crashes > MAX_CRASHES or r.finish_reason],
            f"the worker failed: {error}",
        )
        try:
            self._runtime.start(lambda: self.assets.tokenizer.size)
        except WorkerDiedError as failure:
            # The old scheduler stays, so its next step fails and brings us here again.
            self._fail(list(self._clients), f"the worker cannot be restarted: {failure}")
            time.sleep(PING_SECONDS)
            return
        except Exception as failure:
            log.error("the worker cannot be restarted: %s", failure)
            self._refusal, self._flush_deadline = f"the worker cannot be restarted: {failure}", 0.0
            return
        for request in self._clients:
            request.lease, request.leader, request.loading = None, None, False
            request.match = request.match if request.generated else None
            self._runtime.scheduler.add(request)
        self.ready = True

    def _status(self, salt_prefix: str | None) -> dict[str, Any]:
        scheduler = self._runtime.scheduler
        status: dict[str, Any] = accounts(scheduler.cache)
        status |= {"running": len(scheduler.running), "waiting": len(scheduler.waiting.requests)}
        status["pending_prewarms"] = len(scheduler.prewarms)
        status["counts"] = dict(self._earlier_counts + scheduler.cache.counts)
        if disk := scheduler.disk:
            status |= {"disk_bytes": disk.index.used_bytes, "disk_limit_bytes": disk.index.limit_bytes}
            status |= {
                "disk_entries": len(disk.index.ends),
                "disk_pending": int(disk.busy),
                "disk_writable": int(disk.writable),
            }
        if salt_prefix is not None:
            status["tree"] = outline(scheduler.cache, salt_prefix)
        return status
