"""A cluster is the `Service` of several replicas on Ray Serve, which does membership, health and restarts."""

import asyncio
import contextlib
import logging
import signal
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray import serve

from warmstate.api.options import EngineOptions
from warmstate.cache.outline import TokenPath
from warmstate.cache.policy.reuse import pool_counts
from warmstate.cluster.local_ray import job_config, start_local_ray
from warmstate.cluster.placement import Placement, local_gpus, place_locally, place_on_cluster
from warmstate.cluster.ray_router import router_config
from warmstate.cluster.replica import Replica
from warmstate.core.client import CoreClient
from warmstate.core.engine_core import EngineCore
from warmstate.core.messages import Update
from warmstate.core.request import Request
from warmstate.core.service import Limits, Listener, QueueLimit, Submission
from warmstate.errors import EngineError, ModelError

log = logging.getLogger("warmstate")

APPLICATION = "warmstate"
ATTEMPTS = 3
NO_REPLICA_SECONDS = 120.0
CONTROL_SECONDS = 30.0
CONTROL_CALLS = 64  # One replica may have this many at once, beside its requests.
EXCHANGE_SECONDS = 2.0


class Cluster:
    def __init__(self, model: str, options: EngineOptions, replicas: int, address: str | None) -> None:
        self.failure: str | None = None  # This stays None, since Ray never gives up replacing a replica.
        self._queue_limit = QueueLimit(replicas * (options.running_limit + options.max_queue))
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._pausing = asyncio.Lock()  # This keeps pauses and resumptions in order.
        options = replace(options, progress=False, replicas=replicas)
        try:
            placement = _join_ray(options, replicas, address) if address else _start_ray(options, replicas)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise EngineError(f"cannot start or reach Ray: {_last_line(error)}") from error
        if threading.current_thread() is threading.main_thread():
            # Ray has put a native handler before Python's. It would abort us while the replicas are stopping.
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        self._handle = _deploy(model, placement, replicas)
        self._streams = self._handle.options(stream=True)
        self.limits: Limits = min(self._call_all("limits"), key=lambda limits: limits.max_model_len)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="warmstate-relay", daemon=True).start()
        threading.Thread(target=self._pool_reuse_counts, name="warmstate-reuse", daemon=True).start()

    @property
    def ready(self) -> bool:
        application = None if self._closed.is_set() else serve.status().applications.get(APPLICATION)
        return bool(
            application
            and any(each.replica_states.get("RUNNING") for each in application.deployments.values())
        )

    def submit(self, requests: Sequence[tuple[Request, Listener]], past_limit: bool = False) -> Submission:
        if self._closed.is_set():
            raise EngineError("the engine is closed")
        self._queue_limit.take(len(requests), past_limit)
        relays = [asyncio.run_coroutine_threadsafe(self._relay(*each), self._loop) for each in requests]
        for relay in relays:
            relay.add_done_callback(lambda _: self._queue_limit.give_back(1))

        def cancel() -> None:
            for relay in relays:
                relay.cancel()

        def set_paused(paused: bool) -> None:
            ids = [request.id for request, _ in requests]
            asyncio.run_coroutine_threadsafe(self._set_paused(ids, paused), self._loop)

        return Submission(cancel, pause=partial(set_paused, True), resume=partial(set_paused, False))

    def prewarm(self, request: Request, conversation_length: int) -> None:
        """Sends the prewarm to the replica that wrote the reply, and waits, so that `clear` can find it."""
        call = self._handle.prewarm.remote(request, conversation_length)
        try:
            call.result(timeout_s=CONTROL_SECONDS)
        except Exception as error:  # Ray has many ways to say that nobody is there.
            call.cancel()
            log.warning("a prewarm was dropped (%s)", _last_line(error))

    def snapshot(self) -> dict[str, Any]:
        return _add_up(self._call_all("snapshot"))

    def status(
        self, salt_prefix: str | None = None, own_only: bool = False, path: TokenPath | None = None
    ) -> dict[str, Any]:
        return _add_up(self._call_all("call_client", CoreClient.status, salt_prefix, own_only, path))

    def erase(self, salt_prefix: str, with_unlabelled: bool) -> None:
        self._call_all("call_client", CoreClient.erase, salt_prefix, with_unlabelled)

    def close(self, flush_seconds: float | None = None) -> None:
        with self._lock:
            was_closed = self._closed.is_set()
            self._closed.set()
        if not was_closed:
            self._loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks()])
            serve.delete(APPLICATION)
            ray.shutdown()

    def _pool_reuse_counts(self) -> None:
        pooled = None
        while not self._closed.wait(EXCHANGE_SECONDS):
            with contextlib.suppress(EngineError):
                parts = self._call_all(
                    "call_client", CoreClient.call, EngineCore.exchange_reuse_counts, pooled
                )
                pooled = pool_counts(parts)

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        try:
            call = self._handle.broadcast(method, *arguments)
            answers = call.results(timeout_s=CONTROL_SECONDS, return_exceptions=True)
        except Exception as error:  # Ray has many ways to say that nobody is there.
            raise EngineError(f"no replica answers: {_last_line(error)}") from error
        if alive := [answer for answer in answers if not isinstance(answer, BaseException)]:
            return alive
        raise EngineError("no replica answers")

    async def _set_paused(self, request_ids: list[str], paused: bool) -> None:
        async with self._pausing:
            try:
                call = self._handle.broadcast("set_paused", request_ids, paused)
                await call.results_async(timeout_s=CONTROL_SECONDS, return_exceptions=True)
            except Exception as error:
                log.warning("the replicas were not told of a slow client (%s)", _last_line(error))

    async def _relay(self, request: Request, listener: Listener) -> None:
        """If a replica dies, another runs the request again, and the tokens already sent are skipped."""
        sent: list[Update] = []
        for _ in range(ATTEMPTS):
            stream = self._streams.generate.remote(request)
            try:
                await self._follow(stream, sent, listener)
                return
            except asyncio.CancelledError:
                stream.cancel()
                listener(Update(finish_reason="error", error="the engine is shutting down"))
                raise
            except Exception as error:
                stream.cancel()
                problem = _last_line(error)
                log.warning("a replica failed (%s)", problem)
                if isinstance(error, EngineError):
                    break
        listener(Update(finish_reason="error", error=f"the replica failed: {problem}"))

    async def _follow(self, stream: Any, sent: list[Update], listener: Listener) -> None:
        position = 0
        while not (sent and sent[-1].finish_reason):
            batch = asyncio.ensure_future(anext(stream))
            try:
                while not (await asyncio.wait([batch], timeout=NO_REPLICA_SECONDS))[0]:
                    if not await asyncio.to_thread(lambda: self.ready):
                        raise EngineError("no replica is running")
            finally:
                batch.cancel()
            for update in batch.result():
                if update.is_early:  # Early updates differ between replicas, as their caches do.
                    listener(update)
                    continue
                if position == len(sent):
                    sent.append(update)
                    listener(update)
                elif update.parsed != sent[position].parsed:
                    raise EngineError("the replica that took over answers differently")
                position += 1


def _start_ray(options: EngineOptions, replicas: int) -> Placement:
    gpus = local_gpus(options)
    placement = place_locally(options, replicas, gpus)
    start_local_ray(gpus)
    return placement


def _join_ray(options: EngineOptions, replicas: int, address: str) -> Placement:
    ray.init(address, job_config=job_config(), logging_level=logging.ERROR)
    placement = place_on_cluster(options, ray.cluster_resources().get("GPU", 0))
    available = ray.available_resources()
    for name, each in (("CPU", placement.cpus), ("GPU", placement.gpus)):
        if (free := available.get(name, 0)) < replicas * each:
            log.warning("waiting for %ss: the replicas need %g, and %g are free", name, replicas * each, free)
    return placement


def _deploy(model: str, placement: Placement, replicas: int) -> Any:
    """Returns the deployment's handle, once every replica is running."""
    options = placement.options
    capacity = options.running_limit + options.max_queue
    quiet = {"log_level": "ERROR", "enable_access_log": False}
    deployment = serve.deployment(
        Replica,
        num_replicas=replicas,
        # Ray holds back every call at this limit, even one that would resume the streams that fill it.
        # So it is out of the requests' reach, and the router keeps them from a full replica.
        max_ongoing_requests=replicas * capacity + CONTROL_CALLS,
        ray_actor_options={"num_cpus": placement.cpus, "num_gpus": placement.gpus},
        request_router_config=router_config(capacity),
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,  # Ray's 2 s would shorten the time for the flush.
        logging_config=quiet,
    )
    try:
        serve.start(proxy_location="Disabled", logging_config=quiet)
        application = deployment.bind(model, options)
        return serve.run(application, name=APPLICATION, route_prefix=None, logging_config=quiet)
    except BaseException as error:  # A signal must not leave the replicas on the cluster either.
        serve.delete(APPLICATION)
        ray.shutdown()
        if isinstance(error, RuntimeError):
            raise ModelError(f"a replica could not start: {_last_line(error)}") from error
        raise


def _add_up(statuses: list[dict[str, Any]]) -> dict[str, Any]:
    numbers = [{name: value for name, value in each.items() if isinstance(value, int)} for each in statuses]
    total: dict[str, Any] = {name: sum(each.get(name, 0) for each in numbers) for name in numbers[0]}
    total["counts"] = dict(sum((Counter(each["counts"]) for each in statuses), Counter()))
    total["tree"] = [branch for each in statuses for branch in each.get("tree", ())]
    replicas = [own | {"counts": each["counts"]} for own, each in zip(numbers, statuses, strict=True)]
    return total | {"replicas": replicas}


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
