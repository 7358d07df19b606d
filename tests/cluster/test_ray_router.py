"""Ray's own routing loop runs around our router, with replicas that only say how busy they are."""

import asyncio
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import pytest

from warmstate.core.request import Request

# The helpers import Ray, so that collecting the quick suite does not.
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="needs the extra `ray`")]


@dataclass
class Replica:
    replica_id: object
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
    from ray.serve._private.common import DeploymentHandleSource, DeploymentID, ReplicaID

    from warmstate.cluster.ray_router import RayRouter

    deployment = DeploymentID("replica")
    router = RayRouter(deployment, DeploymentHandleSource.UNKNOWN)
    router.initialize_state(capacity)
    replicas = [Replica(ReplicaID(str(number), deployment)) for number in range(count)]
    router.update_replicas(replicas)
    return router, replicas


def new_request(seed):
    return Request(np.random.default_rng(seed).integers(1000, size=500, dtype=np.int32))


async def route(router, method, request):
    from ray.serve._private.common import RequestMetadata
    from ray.serve.request_router import PendingRequest

    metadata = RequestMetadata(request.id, f"{method} {request.id}", call_method=method)
    return await router._choose_replica_for_request(PendingRequest([request], {}, metadata))


def test_a_prewarm_goes_only_to_the_replica_that_wrote_the_reply():
    async def run():
        router, _ = start(4)
        requests = [new_request(seed) for seed in range(8)]
        origins = [await route(router, "generate", request) for request in requests]
        assert len({origin.replica_id for origin in origins}) == 4
        assert [await route(router, "prewarm", request) for request in reversed(requests)] == origins[::-1]
        router.update_replicas([origins[1]])
        assert await route(router, "prewarm", requests[0]) is origins[1]  # Its own has died.

    asyncio.run(run())


def test_the_router_backs_off_while_no_replica_takes_a_request():
    async def run():
        router, (replica,) = start(1)
        replica.ongoing = replica.max_ongoing_requests
        routing = asyncio.ensure_future(route(router, "generate", new_request(0)))
        await asyncio.sleep(0.3)
        assert not routing.done()
        assert 0 < replica.probes < 12
        replica.ongoing = 0
        assert await asyncio.wait_for(routing, 10) is replica

    asyncio.run(run())


def test_a_completed_call_frees_its_place_on_the_replica():
    async def run():
        router, _ = start(2, capacity=1)
        request = new_request(0)
        holder = await route(router, "generate", request)
        assert await route(router, "generate", new_request(0)) is not holder
        router.on_request_completed(holder.replica_id, f"generate {request.id}")
        assert await route(router, "generate", new_request(0)) is holder

    asyncio.run(run())
