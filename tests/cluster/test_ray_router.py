"""Ray's own routing loop around our router, with replicas that only say how busy they are."""

import asyncio
from dataclasses import dataclass

import numpy as np
import pytest

from warmstate.core.request import Request

pytest.importorskip("ray.serve")
from ray.serve._private.common import DeploymentHandleSource, DeploymentID, ReplicaID, RequestMetadata
from ray.serve.request_router import PendingRequest

from warmstate.cluster.ray_router import RayRouter

DEPLOYMENT = DeploymentID("replica")


@dataclass
class Replica:
    replica_id: ReplicaID
    max_ongoing_requests: int = 100
    ongoing: int = 0
    probes: int = 0

    @property
    def routing_stats(self):
        return {}

    async def get_queue_len(self, deadline_s):
        self.probes += 1
        return self.ongoing


def start(count, capacity=100):
    router = RayRouter(DEPLOYMENT, DeploymentHandleSource.UNKNOWN)
    router.initialize_state(capacity)
    replicas = [Replica(ReplicaID(str(number), DEPLOYMENT)) for number in range(count)]
    router.update_replicas(replicas)
    return router, replicas


def new_job(seed):
    return Request(np.random.default_rng(seed).integers(1000, size=500, dtype=np.int32))


async def route(router, method, job):
    metadata = RequestMetadata(job.id, f"{method} {job.id}", call_method=method)
    return await router._choose_replica_for_request(PendingRequest([job], {}, metadata))


def test_a_prewarm_goes_only_to_the_replica_that_wrote_the_reply():
    async def run():
        router, _ = start(4)
        jobs = [new_job(seed) for seed in range(8)]
        origins = [await route(router, "generate", job) for job in jobs]
        assert len({origin.replica_id for origin in origins}) == 4
        assert [await route(router, "prewarm", job) for job in reversed(jobs)] == origins[::-1]
        router.update_replicas([origins[1]])
        assert await route(router, "prewarm", jobs[0]) is origins[1]  # rather than wait for the dead

    asyncio.run(run())


def test_the_router_backs_off_while_no_replica_takes_a_request():
    async def run():
        router, (replica,) = start(1)
        replica.ongoing = replica.max_ongoing_requests
        routing = asyncio.ensure_future(route(router, "generate", new_job(0)))
        await asyncio.sleep(0.3)
        assert not routing.done()
        assert 0 < replica.probes < 12
        replica.ongoing = 0
        assert await asyncio.wait_for(routing, 10) is replica

    asyncio.run(run())


def test_a_full_replica_is_passed_over_until_a_request_ends():
    async def run():
        router, _ = start(2, capacity=1)
        job = new_job(0)
        holder = await route(router, "generate", job)
        assert await route(router, "generate", new_job(0)) is not holder
        router.on_request_completed(holder.replica_id, f"generate {job.id}")
        assert await route(router, "generate", new_job(0)) is holder

    asyncio.run(run())
