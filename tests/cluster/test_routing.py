"""These tests run the router without Ray, on a seeded trace of chats."""

import json
import random
from dataclasses import replace

from warmstate.cache import CacheSpec, Kind
from warmstate.cache.policy.reuse import Origin, ReuseModel, pool_counts
from warmstate.cache.tokens import as_ids
from warmstate.cluster.routing import CheckpointRouter
from warmstate.core.request import Request
from warmstate.replay.run import replay
from warmstate.replay.traces import TraceReader


def chats(path, count=24, turns=5):
    """Returns chats on one system message, each a few blocks longer at every turn, in a shuffled order."""
    pick, histories, rows = random.Random(0), [["system"] for _ in range(count)], []
    for chat in pick.sample(list(range(count)) * turns, count * turns):
        history = histories[chat]
        history += [f"{len(rows)}.{block}" for block in range(pick.randint(1, 3))]
        rows.append({"input_length": 512 * len(history) + 9, "output_length": 5, "hash_ids": list(history)})
    path.write_text(json.dumps(rows))
    return TraceReader().read(path)


def test_routing_by_checkpoint_comes_near_one_large_cache(tmp_path):
    trace, spec = chats(tmp_path / "trace"), CacheSpec(100, 50_000, 3 << 20)
    single = replay(trace, replace(spec, budget_bytes=4 * spec.budget_bytes))
    routed, by_text, blind = (
        replay(trace, spec, replicas=4, router_name=name) for name in ("checkpoint", "text", "round-robin")
    )
    assert routed.hit_rate >= 0.9 * single.hit_rate > blind.hit_rate
    assert by_text.hit_rate > blind.hit_rate
    assert max(routed.load_spread, routed.request_spread) <= 1.5


def test_a_full_replica_is_passed_over_until_a_request_ends():
    router, request = CheckpointRouter(capacity=1), Request(as_ids(range(500)))
    holder = router.choose("first", request, ["a", "b"])
    assert router.choose("second", request, ["a", "b"]) != holder
    router.finished("first")
    assert router.choose("third", request, ["a", "b"]) == holder


def test_a_replica_learns_from_the_traffic_of_another():
    def rate(model):
        return model.expect(model.trial_record(Kind.STRIDE, Origin(), 1024))

    busy, idle = ReuseModel(), ReuseModel()
    for _ in range(64):
        record = busy.watch(Kind.STRIDE, Origin(), 1024)
        busy.tick()
        busy.count_reuse(record)
    pooled = pool_counts([busy.exchange(None), idle.exchange(None)])
    busy.exchange(pooled), idle.exchange(pooled)
    assert idle.now == 32
    assert rate(idle) == rate(busy) > 100 * rate(ReuseModel())
