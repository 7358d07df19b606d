"""One data-parallel rank: an engine with its own cache, inside a Ray Serve replica."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from ray import serve

from warmstate.api.options import EngineOptions
from warmstate.cache.outline import TokenPath
from warmstate.cache.policy.reuse import Evidence
from warmstate.cache.summary import SUMMARY_KEYS, Summary
from warmstate.cluster.local_ray import confine_replica
from warmstate.cluster.ray_router import REMEMBERED_ORIGINS
from warmstate.core.client import Supervisor
from warmstate.core.memory_estimate import find_model
from warmstate.core.messages import Job, Limits, Submission, Update


class Replica:
    def __init__(self, model: str, options: EngineOptions) -> None:
        confine_replica()
        self._serial = count()
        self._submissions: dict[str, Submission] = {}  # by job id
        self._origins: deque[str] = deque(maxlen=REMEMBERED_ORIGINS)
        if options.cache_dir:
            rank = serve.get_replica_context().rank.rank
            options = replace(options, cache_dir=Path(options.cache_dir) / f"replica-{rank}")
        self._supervisor = Supervisor(find_model(model, options), options, isolated=True)

    async def generate(self, job: Job) -> AsyncIterator[list[Update]]:
        """In batches, since each message costs Ray about a millisecond."""
        loop, updates = asyncio.get_running_loop(), asyncio.Queue[Update]()

        def listen(update: Update) -> None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(updates.put_nowait, update)

        self._origins.append(job.id)
        # The server bounds the jobs of all replicas together.
        submission = await asyncio.to_thread(self._supervisor.submit, [(job, listen)], past_limit=True)
        self._submissions[job.id] = submission
        try:
            while True:
                batch = [await updates.get(), *(updates.get_nowait() for _ in range(updates.qsize()))]
                yield batch
                if batch[-1].finish_reason:
                    return
        finally:
            submission.cancel()
            self._submissions.pop(job.id, None)

    async def set_paused(self, job_ids: list[str], paused: bool) -> None:
        """Every replica is told."""
        for submission in filter(None, map(self._submissions.get, job_ids)):
            if paused:
                submission.pause()
            else:
                submission.resume()

    async def prewarm(self, job: Job, conversation_length: int) -> None:
        """Only the replica that wrote the reply has the conversation."""
        if job.id in self._origins:
            self._supervisor.prewarm(job, conversation_length)

    async def limits(self) -> Limits:
        return self._supervisor.limits

    async def snapshot(self) -> dict[str, Any]:
        return self._supervisor.snapshot()

    async def status(self, salt_prefix: str | None, own_only: bool, path: TokenPath | None) -> dict[str, Any]:
        return await asyncio.to_thread(self._supervisor.status, salt_prefix, own_only, path)

    async def clear(self, salt_prefix: str) -> None:
        await asyncio.to_thread(self._supervisor.clear, salt_prefix)

    async def exchange_evidence(self, pooled: Evidence | None) -> Evidence:
        return await asyncio.to_thread(self._supervisor.exchange_evidence, pooled)

    async def record_routing_stats(self) -> dict[str, Any]:
        return {"serial": next(self._serial), "summary": await asyncio.to_thread(self._summary)}

    def _summary(self) -> Summary:
        """With the cache folder's checkpoints, which are all that there is after a restart."""
        summary = self._supervisor.summary()
        keys = dict.fromkeys(summary.keys + self._supervisor.stored_keys(SUMMARY_KEYS))
        return summary._replace(keys=list(keys)[:SUMMARY_KEYS])

    async def check_health(self) -> None:
        if self._supervisor.failure:
            raise RuntimeError(self._supervisor.failure)

    def __del__(self) -> None:  # Ray Serve calls it on an orderly shutdown
        if hasattr(self, "_supervisor"):  # or the constructor failed
            self._supervisor.close()
