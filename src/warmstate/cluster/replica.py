"""A replica is one data-parallel rank: a core with its own cache, inside a Ray Serve actor."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from itertools import count
from typing import Any

from ray import serve

from warmstate.api.options import EngineOptions
from warmstate.cluster.local_ray import confine_replica
from warmstate.cluster.ray_router import REMEMBERED_ORIGINS
from warmstate.core.backend_choice import find_model
from warmstate.core.client import CoreClient
from warmstate.core.engine_core import EngineCore
from warmstate.core.messages import Update
from warmstate.core.request import Request
from warmstate.core.service import Limits, Submission
from warmstate.errors import RequestError


class Replica:
    def __init__(self, model: str, options: EngineOptions) -> None:
        confine_replica()
        self._serial = count()
        self._submissions: dict[str, Submission] = {}  # The keys are requests' ids.
        self._origins: deque[str] = deque(maxlen=REMEMBERED_ORIGINS)
        subfolder = f"replica-{serve.get_replica_context().rank.rank}"
        self._client = CoreClient(
            find_model(model, options), options, isolated=True, cache_subfolder=subfolder
        )

    async def generate(self, request: Request) -> AsyncIterator[list[Update]]:
        """Yields the request's updates in batches, since each message costs Ray about a millisecond."""
        loop, updates = asyncio.get_running_loop(), asyncio.Queue[Update]()

        def listen(update: Update) -> None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(updates.put_nowait, update)

        self._origins.append(request.id)
        try:
            # The server bounds the requests of all replicas together.
            submission = await asyncio.to_thread(self._client.submit, [(request, listen)], past_limit=True)
        except RequestError as error:  # If this were raised, the server would try another replica.
            yield [Update(finish_reason="error", error=str(error), is_grammar_error=True)]
            return
        self._submissions[request.id] = submission
        try:
            while True:
                batch = [await updates.get(), *(updates.get_nowait() for _ in range(updates.qsize()))]
                yield batch
                if batch[-1].finish_reason:
                    return
        finally:
            submission.cancel()
            self._submissions.pop(request.id, None)

    async def set_paused(self, request_ids: list[str], paused: bool) -> None:
        """Every replica gets this call, and ignores the requests that it does not have."""
        for submission in filter(None, map(self._submissions.get, request_ids)):
            if paused:
                submission.pause()
            else:
                submission.resume()

    async def prewarm(self, request: Request, conversation_length: int) -> None:
        """Only the replica that wrote the reply has the conversation."""
        if request.id in self._origins:
            self._client.prewarm(request, conversation_length)

    async def limits(self) -> Limits:
        return self._client.limits

    async def snapshot(self) -> dict[str, Any]:
        return self._client.snapshot()

    async def call_client(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of `CoreClient` that waits for the core, without blocking the event loop."""
        return await asyncio.to_thread(method, self._client, *arguments)

    async def record_routing_stats(self) -> dict[str, Any]:
        summary = await self.call_client(CoreClient.call, EngineCore.summary)
        return {"serial": next(self._serial), "summary": summary}

    async def check_health(self) -> None:
        if self._client.failure:
            raise RuntimeError(self._client.failure)

    def __del__(self) -> None:  # Ray Serve calls this on an orderly shutdown.
        if hasattr(self, "_client"):  # The constructor may have failed.
            self._client.close()
