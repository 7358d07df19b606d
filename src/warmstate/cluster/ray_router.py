"""Only this module touches Ray Serve's custom-router API, which is alpha."""

import asyncio
from functools import partial
from typing import Any

from cachetools import FIFOCache
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import RequestRouter

from warmstate.cluster.routing import CheckpointRouter

REPORT_SECONDS = 1.0
REMEMBERED_ORIGINS = 4096


class RayRouter(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, capacity: int) -> None:
        self._router = CheckpointRouter(capacity)
        self._origins: FIFOCache[str, str] = FIFOCache(REMEMBERED_ORIGINS)  # This maps requests to replicas.
        self._serials: dict[str, int] = {}
        self._offered: set[str] = set()

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[Any]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if pending_request is None or not replicas:
            return [candidate_replicas]
        # Otherwise Ray asks again with no pause, for as long as no replica takes the request.
        pending_request.routing_context.should_backoff = True
        request = pending_request.args[0]
        if pending_request.metadata.call_method == "prewarm":
            origin = replicas.get(self._origins.get(request.id, ""))
            return [[origin] if origin else candidate_replicas]  # Any other replica drops the prewarm.
        call_id = pending_request.metadata.internal_request_id
        if call_id in self._offered:  # The replica that was chosen did not answer.
            return [candidate_replicas]
        for name, replica in replicas.items():
            report = replica.routing_stats
            if report and report["serial"] != self._serials.get(name):
                self._router.report(name, report["summary"])
        self._serials = {name: replica.routing_stats.get("serial") for name, replica in replicas.items()}
        self._offered.add(call_id)
        pending_request.future.add_done_callback(partial(self._routed, call_id, request.id))
        return [[replicas[self._router.choose(call_id, request, list(replicas))]]]

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        self._router.finished(internal_request_id)

    def _routed(self, call_id: str, request_id: str, assignment: asyncio.Future[Any]) -> None:
        self._offered.discard(call_id)
        if assignment.cancelled():
            self._router.finished(call_id)
        else:
            self._origins[request_id] = assignment.result().replica_id.unique_id


def router_config(capacity: int) -> Any:
    return RequestRouterConfig(
        request_router_class=f"{__name__}.RayRouter",
        request_router_kwargs={"capacity": capacity},
        request_routing_stats_period_s=REPORT_SECONDS,
    )
