"""Runs a trace, one request at a time, through the scheduler and cache that `serve` uses."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from warmstate.cache import CacheSpec, Match
from warmstate.cache.policy.reuse import pool_evidence
from warmstate.cache.summary import summary
from warmstate.cache.tree import RadixTree
from warmstate.cluster.routing import ROUTERS
from warmstate.replay.replica import Disk, Replica
from warmstate.replay.traces import TraceRequest

LOSSES = ("kv_evicted", "checkpoint_evicted", "no_checkpoint", "too_long")
EXCHANGE_REQUESTS = 4  # for each replica: how often they pool their reuse statistics


@dataclass(frozen=True)
class Outcome:
    cache_bytes: int  # of each replica
    hit_rate: float
    ceiling: float
    requests: int
    prompt_tokens: int
    reused_tokens: int
    lost_tokens: dict[str, int]
    policy: str
    replicas: int
    router: str
    load_spread: float  # the busiest replica's computed tokens over the mean
    request_spread: float
    disk_bytes: int  # of all replicas
    reused_by_tier: dict[str, int]
    written_bytes: int
    seconds: float | None  # that the trace spans, if it has timestamps


def ceilings(trace: list[TraceRequest]) -> list[int]:
    """For each request, the tokens that unlimited memory would let it reuse."""
    tree, reusable = RadixTree(1, 0, on_forget=lambda mark: None), []
    for request in trace:
        root = tree.root(request.salt)
        runs = max((matched for _, matched in tree.walk(root, request.ids)), default=0)
        reusable.append(min(int(request.lengths[:runs].sum()), request.input_length - 1))
        tree.insert(root, request.ids, request.ids, prewarmed=False)
    return reusable


def replay(
    trace: list[TraceRequest],
    spec: CacheSpec,
    policy: str = "value",
    replicas: int = 1,
    router_name: str = "checkpoint",
    on_request: Callable[[], object] = lambda: None,
    disk: Disk | None = None,
) -> Outcome:
    """Replicas divide the disk among them, as a server's do."""
    clock = clock_of(trace)
    own_disk = disk and Disk(
        disk.limit_bytes // replicas, disk.bytes_per_second / replicas if clock else math.inf
    )
    members = {str(number): Replica(spec, policy, own_disk) for number in range(replicas)}
    names, router, possible = list(members), ROUTERS[router_name](), ceilings(trace)
    lost, reused = dict.fromkeys(LOSSES, 0), {"memory": 0, "disk": 0}
    computed: Counter[str] = Counter()
    served: Counter[str] = Counter()
    pooled = None
    for number, (traced, ceiling) in enumerate(zip(trace, possible, strict=True)):
        tokens, name = traced.tokens(), names[0]
        if replicas > 1:
            name = router.choose(
                str(number), tokens[: traced.input_length], traced.salt, traced.layout, names
            )
        if len(tokens) > spec.max_tokens:
            match = Match()
            lost["too_long"] += ceiling
        else:
            members[name].idle_until(clock[number] if clock else number)
            request = members[name].run(traced, tokens)
            assert request.match is not None
            match = request.match
            reused["memory"] += match.restored - request.loaded_tokens
            reused["disk"] += request.loaded_tokens
            lost["kv_evicted"] += ceiling - match.matched
            lost["checkpoint_evicted" if match.checkpoint_evicted else "no_checkpoint"] += (
                match.matched - match.restored
            )
        computed[name] += len(tokens) - match.restored
        served[name] += 1
        if replicas > 1:
            router.finished(str(number))
            reporter = names[number % replicas]  # in turn, so that reports lag as real ones do
            router.report(reporter, summary(members[reporter].cache))
            if number % (EXCHANGE_REQUESTS * replicas) == 0:
                pooled = pool_evidence([each.cache.reuse.exchange(pooled) for each in members.values()])
        on_request()
    for member in members.values():
        member.idle_until(clock[-1] if clock else len(trace))
    total = sum(request.input_length for request in trace)
    spreads = [max(counts.values()) * replicas / counts.total() for counts in (computed, served)]
    return Outcome(
        cache_bytes=spec.budget_bytes,
        hit_rate=sum(reused.values()) / total,
        ceiling=sum(possible) / total,
        requests=len(trace),
        prompt_tokens=total,
        reused_tokens=sum(reused.values()),
        lost_tokens=lost,
        policy=policy,
        replicas=replicas,
        router=router_name,
        load_spread=spreads[0],
        request_spread=spreads[1],
        disk_bytes=disk.limit_bytes if disk else 0,
        reused_by_tier=reused,
        written_bytes=sum(member.cache.counts["disk_written_bytes"] for member in members.values()),
        seconds=clock[-1] if clock else None,
    )


def clock_of(trace: list[TraceRequest]) -> list[float] | None:
    """Each request's seconds since the first. One without a timestamp comes with the one before."""
    first = next((request.seconds for request in trace if request.seconds is not None), None)
    if first is None:
        return None
    return [
        seconds - first for seconds in accumulate((each.seconds or 0 for each in trace), max, initial=first)
    ][1:]
