"""The core's client sends it requests, hands out its updates, and replaces it when it fails."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import Any, TypeVar

from warmstate.api.options import EngineOptions
from warmstate.cache.outline import TokenPath
from warmstate.core.engine_core import POLL_SECONDS, SHUTTING_DOWN, EngineCore
from warmstate.core.launcher import Launcher, Sharing
from warmstate.core.messages import Add, Answer, Call, NewRequest, Outputs, Status, Update
from warmstate.core.request import Request
from warmstate.core.service import Listener, QueueLimit, Submission
from warmstate.core.speculative.drafter import Drafter
from warmstate.core.worker import WorkerDiedError
from warmstate.errors import EngineError, ModelError, RequestError, WarmstateError, first_line
from warmstate.frontend.tokenizer_bundle import TokenizerBundle
from warmstate.models.model import ModelMetadata

log = logging.getLogger("warmstate")

FLUSH_SECONDS = 10.0  # At shutdown, queued disk writes get so long.
ERASE_POLL_SECONDS = 0.05
MAX_RESTARTS_PER_REQUEST = 2  # A request that sees more crashes may be their cause.
MAX_FAILED_STARTS = 3  # So many workers in a row may die before they have sent any output.

T = TypeVar("T")


@dataclass
class _Unfinished:
    """The client keeps this of each request, and it is all that a new core needs to take over."""

    request: Request
    listener: Listener
    generated: list[int] = field(default_factory=list)
    last_update: Update | None = None
    paused: bool = False
    restarts: int = 0


class CoreClient:
    """This is the `Service` of one core."""

    def __init__(
        self,
        model: ModelMetadata,
        options: EngineOptions,
        isolated: bool = False,
        meanwhile: Callable[[], object] = lambda: None,
        cache_subfolder: str = "",
        sharing: Sharing | None = None,
    ) -> None:
        """An `isolated` core has a process of its own. `meanwhile` is called while that loads the weights."""
        self._launcher = Launcher(model, options, isolated, cache_subfolder, sharing)

        @cache
        def load_bundle() -> TokenizerBundle:
            meanwhile()
            return TokenizerBundle(model)

        try:
            self._worker, self._status = self._launcher.start(load_bundle, self._receive)
        except BaseException as error:
            self._launcher.close()
            if isinstance(error, WorkerDiedError):
                raise ModelError(f"{error} while loading the model") from error
            raise
        self.bundle = load_bundle()
        self.limits = self._launcher.limits
        self.ready = True
        self.failure: str | None = None
        self._max_running = options.running_limit
        self._queue_limit = QueueLimit(options.running_limit + options.max_queue)
        # The lock is re-entrant, since the garbage collector may close an engine on any thread.
        self._lock = threading.Condition(threading.RLock())
        self._refusal: str | None = None  # This says why no more work is taken.
        self._numbers = count()
        self._unfinished: dict[int, _Unfinished] = {}
        self._answers: dict[int, Future[Any]] = {}
        self._earlier_counts: Counter[str] = Counter()  # These are the counts of cores that have died.
        self._failed_starts = 0
        self._thread = threading.Thread(target=self._supervise, name="warmstate-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[tuple[Request, Listener]], past_limit: bool = False) -> Submission:
        has_grammar = any(request.output.has_grammar for request, _ in requests)
        with self._lock:
            if self._refusal:
                raise EngineError(self._refusal)
            self._queue_limit.take(len(requests), past_limit)
            added = {next(self._numbers): _Unfinished(*each) for each in requests}
            self._unfinished |= added
            answer = self._add(list(added), in_background=has_grammar) if self.ready else None
        if answer and has_grammar:
            with suppress(WorkerDiedError):  # The next core gets the requests.
                answer.result()
        return Submission(
            cancel=partial(self._cancel, list(added)),
            pause=partial(self._set_paused, list(added), True),
            resume=partial(self._set_paused, list(added), False),
        )

    def prewarm(self, request: Request, conversation_length: int) -> None:
        self._post(EngineCore.prewarm, request, conversation_length)

    def snapshot(self) -> Status:
        status = self._with_earlier_counts(self._status)
        # Requests that arrived during the running step are waiting too.
        return status | {"waiting": max(0, self._queue_limit.taken - status["running"])}

    def status(
        self, salt_prefix: str | None = None, own_only: bool = False, path: TokenPath | None = None
    ) -> Status:
        status = self.call(EngineCore.status, salt_prefix, own_only, path)
        return status if own_only else self._with_earlier_counts(status)

    def clear(self, salt_prefix: str = "") -> None:
        self.call(EngineCore.clear, salt_prefix)

    def erase(self, salt_prefix: str, with_unlabelled: bool) -> None:
        while not self.call(EngineCore.erase, salt_prefix, with_unlabelled):
            time.sleep(ERASE_POLL_SECONDS)

    def use_drafter(self, drafter: Drafter | None) -> Drafter | None:
        """Replaces the drafter until the next restart, for checks and benchmarks. Returns the earlier one."""
        return self.call(EngineCore.use_drafter, drafter)

    def flush(self) -> None:
        """Waits until all that is meant for the disk is there. From then on, writes are not delayed."""
        while not self.call(EngineCore.wind_down):
            time.sleep(POLL_SECONDS)

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        """Has the core run one of its methods between two steps. If the core dies, the next one is asked."""
        for _ in range(1 + MAX_RESTARTS_PER_REQUEST):
            with self._lock:
                self._lock.wait_for(lambda: self.ready or self._refusal)
                if self._refusal:
                    raise EngineError(self._refusal)
                answer: Future[T] = self._ask(Call(next(self._numbers), method, arguments))
            with suppress(WorkerDiedError):
                return answer.result()
        raise EngineError("the worker keeps failing")

    def close(self, flush_seconds: float | None = None) -> None:
        """Ends what still runs, and writes what is queued for the disk, within a bound."""
        flush_seconds = flush_seconds or FLUSH_SECONDS
        with self._lock:
            self._post(EngineCore.shut_down, flush_seconds)
            self._refuse("the engine is closed")
        if threading.current_thread() is not self._thread:
            self._thread.join(flush_seconds)
            while self._thread.is_alive():  # The worker is in a step, frozen, or still loading.
                self._launcher.kill()
                self._thread.join(1)

    def _with_earlier_counts(self, status: Status) -> Status:
        return status | {"counts": dict(self._earlier_counts + Counter(status["counts"]))}

    def _post(self, method: Callable[..., None], *arguments: Any) -> None:
        """Sends a call that needs no answer. While no core is ready, the call is dropped."""
        with self._lock:
            if self.ready:
                self._worker.send(Call(None, method, arguments))

    def _ask(self, message: Add | Call) -> Future[Any]:
        assert message.number is not None
        answer = self._answers[message.number] = Future()
        self._worker.send(message)
        return answer

    def _add(self, numbers: list[int], in_background: bool = False) -> Future[None]:
        def fail_if_refused(answer: Future[None]) -> None:
            if isinstance(error := answer.exception(), WarmstateError):
                self._fail(numbers, str(error), is_grammar_error=isinstance(error, RequestError))

        requests = []
        for number in numbers:
            each = self._unfinished[number]
            requests.append(NewRequest(number, each.request, tuple(each.generated), each.last_update))
        answer = self._ask(Add(next(self._numbers), requests, in_background))
        answer.add_done_callback(fail_if_refused)
        return answer

    def _cancel(self, numbers: list[int]) -> None:
        with self._lock:
            for number in numbers:
                if self._unfinished.pop(number, None):
                    self._queue_limit.give_back(1)
                    self._post(EngineCore.abort, number)

    def _set_paused(self, numbers: list[int], paused: bool) -> None:
        with self._lock:
            for number in self._unfinished.keys() & numbers:
                self._unfinished[number].paused = paused
                self._post(EngineCore.set_paused, number, paused)

    def _receive(self, message: Outputs | Answer) -> None:
        if isinstance(message, Outputs):
            self._failed_starts = 0
            self._status = message.status
            for number, update in message.updates:
                self._deliver(number, update)
            return
        with self._lock:
            answer = self._answers.pop(message.number, None)
        if answer and message.error:
            answer.set_exception(message.error)
        elif answer:
            answer.set_result(message.value)

    def _deliver(self, number: int, update: Update) -> None:
        with self._lock:
            if (unfinished := self._unfinished.get(number)) is None:  # The request was cancelled.
                return
            unfinished.last_update = update
            if update.sample:
                unfinished.generated.append(update.sample.token)
            if update.finish_reason:
                del self._unfinished[number]
                self._queue_limit.give_back(1)
        try:
            unfinished.listener(update)
        except Exception:
            log.exception("an update could not be delivered")
            self._cancel([number])

    def _fail(self, numbers: list[int], error: str, is_grammar_error: bool = False) -> None:
        for number in numbers:
            self._deliver(
                number, Update(finish_reason="error", error=error, is_grammar_error=is_grammar_error)
            )

    def _refuse(self, reason: str) -> None:
        with self._lock:
            self._refusal = self._refusal or reason
            self.ready = False
            self._lock.notify_all()

    def _supervise(self) -> None:
        """Runs one worker after another, until the client is closed or no new worker will start."""
        try:
            while error := self._run_worker():
                if self._refusal:
                    log.warning("not every queued write reached the cache folder: %s", error)
                    break
                log.error("%s; restarting the worker", error, exc_info=_traceback_of(error))
                self._fail_suspects(error)
                if not self._restart(error):
                    break
        except Exception as error:
            self.failure = first_line(error)
            log.error("the engine has stopped: %s", self.failure, exc_info=_traceback_of(error))
        finally:
            self._refuse(self.failure or SHUTTING_DOWN)
            self._fail(list(self._unfinished), self.failure or SHUTTING_DOWN)
            self._launcher.close()

    def _run_worker(self) -> Exception | None:
        """Returns why the worker failed, or None if it has shut down."""
        try:
            self._worker.run()
        except Exception as error:
            return error
        finally:
            with self._lock:
                self.ready = False
                while self._answers:
                    self._answers.popitem()[1].set_exception(WorkerDiedError())
        return None

    def _fail_suspects(self, error: Exception) -> None:
        """Counts a crash against the requests that may have been running, and ends those with too many."""
        with self._lock:
            for place, (number, each) in enumerate(list(self._unfinished.items())):
                # A crash may lose the update which says that a request has begun, so the oldest count too.
                if not each.paused and (each.last_update or place < self._max_running):
                    each.restarts += 1
                if each.restarts > MAX_RESTARTS_PER_REQUEST:
                    self._fail([number], f"the worker failed: {error}")

    def _restart(self, error: Exception) -> bool:
        """Starts a worker with an empty cache, in which requests go on from their tokens to the same answers.

        Returns False if the client was closed meanwhile.
        """
        while not self._refusal:
            if self._failed_starts == MAX_FAILED_STARTS:
                raise ModelError(f"the worker cannot be restarted: {error}")
            self._failed_starts += 1
            try:
                worker, status = self._launcher.start(lambda: self.bundle, self._receive)
            except WorkerDiedError as death:
                log.error("%s while loading", death)
                error = death
                continue
            except WarmstateError as refusal:
                raise ModelError(f"the worker cannot be restarted: {refusal}") from refusal
            with self._lock:
                if self._refusal:
                    break
                self._earlier_counts += Counter(self._status["counts"], worker_restarts=1)
                self._worker, self._status, self.ready = worker, status, True
                for number, each in list(self._unfinished.items()):
                    self._add([number])
                    self._set_paused([number], each.paused)
                self._lock.notify_all()
                return True
        return False


def _traceback_of(error: Exception) -> Exception | None:
    """Returns the error for the log's traceback, unless its message says enough."""
    return None if isinstance(error, WorkerDiedError | WarmstateError) else error
