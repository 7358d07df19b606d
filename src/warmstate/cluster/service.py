"""Replicas on Ray Serve, behind the interface of one step loop. Ray does membership, health and restarts."""

import asyncio
import contextlib
import logging
import threading
from collections import Counter
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from warmstate.cache.reuse import pool_evidence
from warmstate.cluster.local_ray import start_local_ray
from warmstate.cluster.ray_router import router_config
from warmstate.cluster.replica import Replica
from warmstate.engine.jobs import Cancel, Job, Limits, Listener, Update, check_room
from warmstate.engine.options import EngineOptions
from warmstate.errors import EngineError, ModelError
from warmstate.sizes import available_cores, available_memory, parse_size

log = logging.getLogger("warmstate")

APPLICATION = "warmstate"
ATTEMPTS = 3
NO_REPLICA_SECONDS = 120.0
CONTROL_SECONDS = 30.0
EXCHANGE_SECONDS = 2.0


class Cluster:
    def __init__(self, model: str, options: EngineOptions, replicas: int, address: str | None) -> None:
        self._capacity, self._unfinished = replicas * (options.max_running + options.max_queue), 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._relays: set[asyncio.Task[Any]] = set()
        options = replace(options, progress=False, cache_disk=parse_size(options.cache_disk) // replicas)
        try:
            if address:
                ray.init(address, logging_level=logging.ERROR)
            else:  # the replicas share this machine
                memory = (
                    available_memory() // (4 * replicas)
                    if options.cache_memory is None
                    else options.cache_memory
                )
                options = replace(
                    options,
                    threads=options.threads or max(1, available_cores() // replicas),
                    cache_memory=memory,
                )
                start_local_ray()
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise EngineError(f"cannot start or reach Ray: {_last_line(error)}") from error
        quiet = {"log_level": "ERROR", "enable_access_log": False}
        deployment = serve.deployment(
            Replica,
            num_replicas=replicas,
            max_ongoing_requests=options.max_running + options.max_queue,
            ray_actor_options={
                "num_cpus": (options.threads or 1) if address else 0,
                "num_gpus": int("cuda" in (options.device or "")),
            },
            request_router_config=router_config(),
            health_check_period_s=2,
            logging_config=quiet,
        )
        try:
            serve.start(proxy_location="Disabled", logging_config=quiet)
            self._handle = serve.run(
                deployment.bind(model, options, not address),
                name=APPLICATION,
                route_prefix=None,
                logging_config=quiet,
            )
        except RuntimeError as error:
            serve.delete(APPLICATION)
            ray.shutdown()
            raise ModelError(f"a replica could not start: {_last_line(error)}") from error
        self._streams = self._handle.options(stream=True)
        self.limits: Limits = min(self._ask_all("limits"), key=lambda limits: limits.max_model_len)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="warmstate-relay", daemon=True).start()
        threading.Thread(target=self._pool_evidence, name="warmstate-evidence", daemon=True).start()

    @property
    def ready(self) -> bool:
        application = None if self._closed.is_set() else serve.status().applications.get(APPLICATION)
        return bool(
            application
            and any(each.replica_states.get("RUNNING") for each in application.deployments.values())
        )

    def submit(self, jobs: list[tuple[Job, Listener]]) -> Cancel:
        with self._lock:
            if self._closed.is_set():
                raise EngineError("the engine is closed")
            check_room(len(jobs), self._unfinished, self._capacity)
            self._unfinished += len(jobs)
        relays = [asyncio.run_coroutine_threadsafe(self._relay(*each), self._loop) for each in jobs]
        for relay in relays:
            relay.add_done_callback(self._count_out)

        def cancel() -> None:
            for relay in relays:
                relay.cancel()

        return cancel

    def prewarm(self, job: Job, conversation_length: int) -> None:
        self._ask_all("prewarm", job, conversation_length)

    def status(self, salt_prefix: str | None = None) -> dict[str, Any]:
        parts = self._ask_all("status", salt_prefix)
        numbers = [{name: value for name, value in part.items() if isinstance(value, int)} for part in parts]
        total: dict[str, Any] = {name: sum(part.get(name, 0) for part in numbers) for name in numbers[0]}
        total["counts"] = dict(sum((Counter(part["counts"]) for part in parts), Counter()))
        total["tree"] = [branch for part in parts for branch in part.get("tree", ())]
        return total | {
            "replicas": [own | {"counts": part["counts"]} for own, part in zip(numbers, parts, strict=True)]
        }

    def clear(self, salt_prefix: str = "") -> None:
        self._ask_all("clear", salt_prefix)

    def close(self) -> None:
        with self._lock:
            was_closed = self._closed.is_set()
            self._closed.set()
        if not was_closed:
            self._loop.call_soon_threadsafe(lambda: [relay.cancel() for relay in self._relays])
            serve.delete(APPLICATION)
            ray.shutdown()

    def _pool_evidence(self) -> None:
        pooled = None
        while not self._closed.wait(EXCHANGE_SECONDS):
            with contextlib.suppress(EngineError):
                pooled = pool_evidence(self._ask_all("exchange_evidence", pooled))

    def _count_out(self, _: object) -> None:
        with self._lock:
            self._unfinished -= 1

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        try:
            answers = self._handle.broadcast(method, *arguments).results(
                timeout_s=CONTROL_SECONDS, return_exceptions=True
            )
        except Exception as error:  # Ray has many ways to say that nobody is there
            raise EngineError(f"no replica answers: {_last_line(error)}") from error
        if alive := [answer for answer in answers if not isinstance(answer, BaseException)]:
            return alive
        raise EngineError("no replica answers")

    async def _relay(self, job: Job, listener: Listener) -> None:
        """If a replica dies, another starts the job again.

        It gives the same tokens, so those sent are skipped.
        """
        task, sent, problem = asyncio.current_task(), list[Update](), "no replica is running"
        assert task is not None
        self._relays.add(task)
        task.add_done_callback(self._relays.discard)
        for _ in range(ATTEMPTS):
            stream = self._streams.generate.remote(job)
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
                if update.is_early:  # whether one comes depends on the replica's cache
                    listener(update)
                    continue
                if position == len(sent):
                    sent.append(update)
                    listener(update)
                elif update.parsed != sent[position].parsed:
                    raise EngineError("the replica that took over answers differently")
                position += 1


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
