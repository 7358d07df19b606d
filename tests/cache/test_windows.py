"""Checkpoints share their sliding windows, so a chat holds little more than its tokens' keys and values."""

import pytest

from tests.support.scheduling.traffic import Traffic
from tests.support.servers import words
from warmstate import Engine
from warmstate.cache import CacheSpec, PrefixCache, accounts
from warmstate.replay.run import SimulatedReplica

GEMMA_4 = {
    "kv_bytes_per_token": 20_480,
    "state_bytes": 0,
    "window_tokens": 1024,
    "window_bytes_per_token": 204_800,
}


def held_over_kv(info, spec, tokens):
    return info["used_bytes"] / (tokens * (spec.kv_bytes_per_token + spec.window_bytes_per_token))


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(("turns", "message"), [(1, 30), (1, 380), (8, 25), (30, 3), (3, 2000)])
def test_a_chat_at_gemma_4s_sizes_holds_at_most_three_times_its_tokens_kv(turns, message, page_size):
    traffic, spec = Traffic(), CacheSpec(**GEMMA_4, budget_bytes=64 << 30, page_size=page_size)
    traffic.replica = SimulatedReplica(spec)
    chat = traffic.conversation()
    for _ in range(turns):
        assert chat.send(traffic.text(message)) < page_size
    assert held_over_kv(accounts(traffic.replica.cache), spec, turns * (message + 21)) <= 3


@pytest.mark.parametrize("name", ["gemma", "gpt-oss"])
def test_so_does_a_chat_on_a_real_engine(model, name):
    messages = []
    with Engine(model(name), cache_memory="256MiB") as engine:
        for _ in range(4):
            messages.append({"role": "user", "content": words(30)})
            reply = engine.chat(messages, max_tokens=20, temperature=0)
            messages.append({"role": "assistant", "content": reply.text})
        info, spec = engine.cache_info(), engine._client._worker.core.scheduler.cache.spec
        assert info["checkpoints"] >= 8 and held_over_kv(info, spec, reply.prompt_tokens + 20) <= 3
        engine.clear_cache()
        assert engine.cache_info()["used_bytes"] == 0


def test_the_longest_prompt_runs_in_shorter_steps_where_its_window_rows_do_not_fit():
    spec = CacheSpec(8, 0, 20_000, window_tokens=40, window_bytes_per_token=100)
    cache, steps = PrefixCache(spec), 0
    lease = cache.acquire(range(spec.max_tokens))
    while lease.computed < spec.max_tokens:
        assert cache.reserve(lease, spec.max_tokens) and cache.prepare(lease)
        cache.commit(lease)
        steps += 1
    assert 1 < steps <= spec.max_tokens // 32
