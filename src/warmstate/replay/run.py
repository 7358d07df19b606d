"""A replay runs a trace, one request at a time, through the scheduler and cache that `serve` uses."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from warmstate.api.options import EngineOptions
from warmstate.cache import CacheSpec, Ending, Match, PrefixCache
from warmstate.cache.disk.budget import WriteBudget
from warmstate.cache.disk.index import DiskIndex
from warmstate.cache.disk.tier import DiskTier
from warmstate.cache.policy.reuse import pool_counts
from warmstate.cache.summary import summary
from warmstate.cache.tokens import Ids
from warmstate.cache.tree import RadixTree
from warmstate.cluster.routing import ROUTERS
from warmstate.core.plan import ChunkResult, Sample, StepResult, TransferResult
from warmstate.core.request import Request
from warmstate.core.scheduler.scheduler import Scheduler
from warmstate.replay.traces import TraceRequest

LOSSES = ("kv_evicted", "checkpoint_evicted", "no_checkpoint", "too_long")
EXCHANGE_REQUESTS = 4  # Replicas pool their reuse counts after this many requests each.


class Disk(NamedTuple):
    limit_bytes: int
    bytes_per_second: float | None = None  # This limits writes, in place of the daily budget.


@dataclass(frozen=True)
class Outcome:
    """`warmstate replay --json` prints these fields."""

    cache_bytes: int  # Each replica has this budget.
    hit_rate: float
    ceiling: float  # Unlimited memory would give this hit rate. Both leave out what prewarm adds.
    requests: int
    prompt_tokens: int
    reused_tokens: int
    lost_tokens: dict[str, int]
    policy: str
    replicas: int
    router: str
    load_spread: float  # This is the busiest replica's computed tokens over the mean.
    request_spread: float
    disk_bytes: int  # The replicas divide this.
    reused_by_tier: dict[str, int]
    written_bytes: int
    seconds: float | None  # The trace lasts this long, if it has timestamps.
    computed_median: int  # Half of the requests compute at most this many prompt tokens.
    computed_p99: int
    saved_seconds: float | None  # The reused tokens would take this long at the given prefill speed.


class SimulatedReplica:
    """The scheduler, cache and disk tier are real, but steps take no time and transfers move no bytes."""

    def __init__(
        self,
        spec: CacheSpec,
        policy: str = "value",
        disk_bytes: int = 0,
        budget: WriteBudget | None = None,
        prefill_speed: float | None = None,
    ) -> None:
        """The prefill speed, in tokens a second, tells the disk tier what a crash would cost."""
        self.cache = PrefixCache(spec, policy=policy)
        self.disk = None
        if disk_bytes:
            self.disk = DiskTier(
                self.cache, DiskIndex("0" * 32, disk_bytes, ()), budget or WriteBudget.of(None)
            )
            self.disk.queue.seconds_per_token = 1 / prefill_speed if prefill_speed else 0.0
        # Long steps are faster to simulate, but a step holds the window rows of all its tokens.
        step_tokens = EngineOptions.step_tokens if spec.window_tokens else 1 << 30
        self._scheduler = Scheduler(self.cache, step_tokens, disk=self.disk)
        self._now = 0.0

    def run(self, request: Request, reply: Ids, finish_type: Ending) -> Match:
        self._scheduler.add(request)
        samples = list(map(cache(Sample), reply.tolist()))  # A trace's tokens come in long runs of one id.
        while request.finish_reason is None:
            # The whole reply but its last token is sampled at once, and is then run as one chunk.
            self._step(samples[request.generated : -1] or samples[-1:])
        self._scheduler.record_ending(request, finish_type)
        assert request.match is not None
        return request.match

    def idle_until(self, seconds: float) -> None:
        """Makes the disk writes that fall due by then."""
        while self.disk and (due := self.disk.next_write_time) <= seconds:
            self._now = max(self._now, due)
            self._step([])
        self._now = max(self._now, seconds)

    def shut_down(self) -> None:
        self._scheduler.wind_down()
        self.idle_until(self._now)

    def _step(self, samples: list[Sample]) -> None:
        plan = self._scheduler.schedule(self._now)
        transfers = [TransferResult(transfer.id) for transfer in plan.loads + plan.stores]
        result = StepResult(
            [ChunkResult(samples if chunk.rules else []) for chunk in plan.chunks], transfers=transfers
        )
        self._scheduler.commit(result, self._now)


def replay(
    trace: list[TraceRequest],
    spec: CacheSpec,
    policy: str = "value",
    replicas: int = 1,
    router_name: str = "checkpoint",
    on_request: Callable[[], object] = lambda: None,
    disk: Disk | None = None,
    prefill_speed: float | None = None,
) -> Outcome:
    """Each replica gets the budget of `spec`, but they divide the disk among them, as a server's do."""
    clock, disk = clock_of(trace), disk or Disk(0)
    rate = disk.bytes_per_second if clock else math.inf
    members = {
        str(number): SimulatedReplica(
            spec, policy, disk.limit_bytes // replicas, WriteBudget.of(rate, replicas), prefill_speed
        )
        for number in range(replicas)
    }
    names, router, ceilings = list(members), ROUTERS[router_name](), _reusable_tokens(trace)
    lost, reused = dict.fromkeys(LOSSES, 0), {"memory": 0, "disk": 0}
    computed, served = Counter[str](), Counter[str]()
    computed_in_prompts = []
    pooled = None
    for number, (traced, ceiling) in enumerate(zip(trace, ceilings, strict=True)):
        tokens = traced.tokens()
        prompt, reply = tokens[: traced.input_length], tokens[traced.input_length :]
        request = Request(prompt, len(reply), traced.salt, traced.layout)
        name = router.choose(request.id, request, names) if replicas > 1 else names[0]
        if len(tokens) > spec.max_tokens:
            match = Match()
            lost["too_long"] += ceiling
        else:
            members[name].idle_until(clock[number] if clock else number)
            match = members[name].run(request, reply, traced.finish_type)
            reused["memory"] += match.restored - request.loaded_tokens
            reused["disk"] += request.loaded_tokens
            lost["kv_evicted"] += ceiling - match.matched
            cause = "checkpoint_evicted" if match.checkpoint_evicted else "no_checkpoint"
            lost[cause] += match.matched - match.restored
        computed[name] += len(tokens) - match.restored
        computed_in_prompts.append(len(prompt) - match.restored)
        served[name] += 1
        if replicas > 1:
            router.finished(request.id)
            reporter = names[number % replicas]  # They take turns, so that reports lag as real ones do.
            router.report(reporter, summary(members[reporter].cache))
            if number % (EXCHANGE_REQUESTS * replicas) == 0:
                pooled = pool_counts([each.cache.reuse.exchange(pooled) for each in members.values()])
        on_request()
    for member in members.values():
        member.idle_until(clock[-1] if clock else len(trace))
        member.shut_down()
    median, p99 = np.percentile(computed_in_prompts, (50, 99), method="inverted_cdf").tolist()
    total = sum(request.input_length for request in trace)
    return Outcome(
        cache_bytes=spec.budget_bytes,
        hit_rate=sum(reused.values()) / total,
        ceiling=sum(ceilings) / total,
        requests=len(trace),
        prompt_tokens=total,
        reused_tokens=sum(reused.values()),
        lost_tokens=lost,
        policy=policy,
        replicas=replicas,
        router=router_name,
        load_spread=max(computed.values()) * replicas / computed.total(),
        request_spread=max(served.values()) * replicas / served.total(),
        disk_bytes=disk.limit_bytes,
        reused_by_tier=reused,
        written_bytes=sum(member.cache.counts["disk_written_bytes"] for member in members.values()),
        seconds=clock[-1] if clock else None,
        computed_median=median,
        computed_p99=p99,
        saved_seconds=sum(reused.values()) / prefill_speed if prefill_speed else None,
    )


def clock_of(trace: list[TraceRequest]) -> list[float] | None:
    """Returns each request's seconds since the first. One without a timestamp comes with the one before."""
    first = next((request.seconds for request in trace if request.seconds is not None), None)
    if first is None:
        return None
    return list(accumulate((max(0.0, (request.seconds or 0) - first) for request in trace), max))


def _reusable_tokens(trace: list[TraceRequest]) -> list[int]:
    """Returns, for each request, the tokens that unlimited memory would let it reuse."""
    tree, reusable = RadixTree(1, 0, on_forget=lambda record: None), []
    for request in trace:
        root = tree.root(request.salt)
        runs = max((matched for _, matched in tree.walk(root, request.ids)), default=0)
        reusable.append(min(int(request.lengths[:runs].sum()), request.input_length - 1))
        tree.insert(root, request.ids, request.ids, prewarm=None)
    return reusable
