"""All that touches Ray Serve's custom-router API, which is alpha."""

import asyncio
from collections import OrderedDict
from functools import partial
from typing import Any

from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import RequestRouter

from warmstate.cluster.routing import CheckpointRouter

REPORT_SECONDS = 1.0
REMEMBERED_ORIGINS = 4096


class RayRouter(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, capacity: int) -> None:
        self._router = CheckpointRouter(capacity)
        self._origins: OrderedDict[str, str] = OrderedDict()  # which replica took each job
        self._serials: dict[str, int] = {}
        self._offered: set[str] = set()

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if pending_request is None or not replicas:
            return [candidate_replicas]
        # Otherwise Ray asks again with no pause, for as long as no replica takes the request.
        pending_request.routing_context.should_backoff = True
        sent = pending_request.args[0]
        if pending_request.metadata.call_method == "prewarm":
            origin = replicas.get(self._origins.get(sent.id, ""))
            return [[origin] if origin else candidate_replicas]  # any other drops it
        request = pending_request.metadata.internal_request_id
        if request in self._offered:  # our choice did not answer
            return [candidate_replicas]
        for name, replica in replicas.items():
            report = replica.routing_stats
            if report and report["serial"] != self._serials.get(name):
                self._router.report(name, report["summary"])
        self._serials = {name: replica.routing_stats.get("serial") for name, replica in replicas.items()}
        self._offered.add(request)
        pending_request.future.add_done_callback(partial(self._routed, request, sent.id))
        return [[replicas[self._router.choose(request, sent.prompt, sent.salt, sent.layout, list(replicas))]]]

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        self._router.finished(internal_request_id)

    def _routed(self, request: str, job_id: str, assignment: asyncio.Future[Any]) -> None:
        self._offered.discard(request)
        if assignment.cancelled():
            self._router.finished(request)
            return
        self._origins[job_id] = assignment.result().replica_id.unique_id
        if len(self._origins) > REMEMBERED_ORIGINS:
            self._origins.popitem(last=False)


def router_config(capacity: int) -> Any:
    return RequestRouterConfig(
        request_router_class=f"{__name__}.RayRouter",
        request_router_kwargs={"capacity": capacity},
        request_routing_stats_period_s=REPORT_SECONDS,
    )
