"""Runs a trace, one request at a time, through the scheduler and cache that `serve` uses."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from warmstate.cache import CacheSpec, Match, PrefixCache
from warmstate.cache.reuse import pool_evidence
from warmstate.cache.summary import summary
from warmstate.cache.tokens import Ids, TokenList
from warmstate.cache.tree import RadixTree
from warmstate.cluster.routing import ROUTERS
from warmstate.plan import ChunkResult, Sample, StepResult
from warmstate.replay.traces import TraceRequest
from warmstate.scheduler.request import Request
from warmstate.scheduler.scheduler import Scheduler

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
) -> Outcome:
    schedulers = {
        str(n): Scheduler(PrefixCache(spec, policy=policy), step_tokens=1 << 30) for n in range(replicas)
    }
    names, router, possible = list(schedulers), ROUTERS[router_name](), ceilings(trace)
    lost, reused = dict.fromkeys(LOSSES, 0), 0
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
            match = _run_one(schedulers[name], traced, tokens)
            lost["kv_evicted"] += ceiling - match.matched
            lost["checkpoint_evicted" if match.checkpoint_evicted else "no_checkpoint"] += (
                match.matched - match.restored
            )
        reused += match.restored
        computed[name] += len(tokens) - match.restored
        served[name] += 1
        if replicas > 1:
            router.finished(str(number))
            reporter = names[number % replicas]  # in turn, so that reports lag as real ones do
            router.report(reporter, summary(schedulers[reporter].cache))
            if number % (EXCHANGE_REQUESTS * replicas) == 0:
                pooled = pool_evidence([each.cache.reuse.exchange(pooled) for each in schedulers.values()])
        on_request()
    total = sum(request.input_length for request in trace)
    spreads = [max(counts.values()) * replicas / counts.total() for counts in (computed, served)]
    return Outcome(
        spec.budget_bytes,
        reused / total,
        sum(possible) / total,
        len(trace),
        total,
        reused,
        lost,
        policy,
        replicas,
        router_name,
        *spreads,
    )


def _run_one(scheduler: Scheduler, traced: TraceRequest, tokens: Ids) -> Match:
    prompt, reply = tokens[: traced.input_length], tokens[traced.input_length :]
    request = Request(TokenList(prompt), len(reply), traced.salt, traced.layout)
    scheduler.add(request)
    samples = list(map(cache(Sample), reply.tolist()))  # a trace's tokens come in long runs of one id
    # The whole reply but its last token comes at once, and is then run as one chunk.
    for part in (samples[:-1], samples[-1:]):
        if part:
            scheduler.schedule()
            scheduler.commit(StepResult([ChunkResult(part)]))
    assert request.match is not None
    return request.match
