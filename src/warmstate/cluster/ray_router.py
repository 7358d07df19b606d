"""All that touches Ray Serve's custom-router API, which is alpha."""

from typing import Any

from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import RequestRouter

from warmstate.cluster.routing import CheckpointRouter
from warmstate.engine.jobs import Job

REPORT_SECONDS = 1.0


class RayRouter(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, **options: Any) -> None:
        self._router = CheckpointRouter()
        self._serials: dict[str, int] = {}
        self._offered: set[str] = set()

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        job = pending_request.args[0] if pending_request and pending_request.args else None
        if not isinstance(job, Job) or not replicas:
            return [candidate_replicas]
        request = pending_request.metadata.internal_request_id
        if request in self._offered:  # our choice did not answer
            return [candidate_replicas]
        for name, replica in replicas.items():
            report = replica.routing_stats
            if report and report["serial"] != self._serials.get(name):
                self._router.report(name, report["summary"])
        self._serials = {name: replica.routing_stats.get("serial") for name, replica in replicas.items()}
        self._offered.add(request)
        pending_request.future.add_done_callback(lambda future: self._routed(request, future.cancelled()))
        return [[replicas[self._router.choose(request, job.tokens, job.salt, job.layout, list(replicas))]]]

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        self._router.finished(internal_request_id)

    def _routed(self, request: str, cancelled: bool) -> None:
        self._offered.discard(request)
        if cancelled:
            self._router.finished(request)


def router_config() -> Any:
    return RequestRouterConfig(
        request_router_class=f"{__name__}.RayRouter", request_routing_stats_period_s=REPORT_SECONDS
    )
