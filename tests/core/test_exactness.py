"""Whole rows of logits, compared bit for bit with a cold run on one thread."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from warmstate import Engine
from warmstate.core.scheduler.scheduler import Scheduler
from warmstate.executor import executor, runner


def workload():
    pick = random.Random(1)
    prompts = [pick.choices(range(100, 40000), k=260) for _ in range(2)]
    while len(prompts) < 16:  # repeats, forks and extensions
        old = pick.choice(prompts)
        prompts.append(
            old[: pick.choice([len(old), pick.randrange(1, len(old))])]
            + pick.choices(range(100, 999), k=pick.choice([0, 1, 30]))
        )
    return prompts


def logits_seen(folder, at_once, reply=12, poison=False, **options):
    """A digest of the logits at each (request, position), and the engine's counts."""
    seen, sample, schedule, prompts = {}, runner.sample, Scheduler.schedule, workload()

    def recording(logits, rules, position, known):
        seen[rules.sampling.seed, position] = hashlib.sha256(logits.tobytes()).hexdigest()
        return sample(logits, rules, position, known)

    def poisoning(self, now):
        memory, pools = self.cache.allocator, engine._client._worker.core.executor.backend.pools
        free = ~memory.taken.repeat(self.cache.spec.page_size, axis=1)
        pools.kv_rows.transpose(0, 2, 1, 3)[free] = 0xFF  # NaN in both dtypes
        pools.index_rows.transpose(0, 2, 1, 3)[free] = 0xFF
        owned = {lease.slot for lease in self.cache.leases if lease.linear_state_initialized}
        owned |= {checkpoint.slot for checkpoint in self.cache.table.by_digest.values()}
        pools.states.units[[slot for slot in range(self.cache.spec.max_slots) if slot not in owned]] = 0xFF
        return schedule(self, now)

    with (
        pytest.MonkeyPatch.context() as patch,
        Engine(folder, **{"cache_memory": "200MiB"} | options) as engine,
    ):
        patch.setattr(runner, "sample", recording)
        if poison:
            patch.setattr(Scheduler, "schedule", poisoning)
        with ThreadPoolExecutor(at_once) as pool:
            replies = pool.map(
                lambda n: engine.generate(prompts[n], max_tokens=reply, seed=n, ignore_eos=True),
                range(len(prompts)),
            )
            reused = sum(each.cached_tokens for each in replies)
        return seen, engine.cache_info()["counts"] | {"reused": reused}


@pytest.fixture(scope="module")
def cold(model):
    return {
        name: logits_seen(model(name), 1, prefix_cache=False, threads=1)[0]
        for name in ("tiny", "moe", "granite")
    }


@pytest.mark.parametrize("name", ["tiny", "moe", "granite"])
@pytest.mark.parametrize(
    ("at_once", "options"),
    [
        (1, {}),
        (8, {"threads": 3}),
        (1, {"threads": 16, "poison": True, "cache_memory": "1MiB"}),  # keys and values shared out
        (8, {"step_tokens": 7, "page_size": 16}),
        (3, {"step_tokens": 65, "threads": 5, "page_size": 3}),
        (8, {"cache_memory": "1MiB", "poison": True}),
        (8, {"cache_memory": "1MiB", "poison": True, "page_size": 16, "step_tokens": 50}),
    ],
)
def test_logits_do_not_depend_on_cache_batch_chunks_or_threads(model, cold, name, at_once, options):
    seen, counts = logits_seen(model(name), at_once, **options)
    assert seen == cold[name]
    assert counts["reused"] > 0


@pytest.mark.parametrize("name", ["qwen4-exp", "gemma", "gemma-small", "gpt-oss"])
def test_nor_do_they_with_a_window_or_an_indexer(model, name):
    expected, _ = logits_seen(model(name), 1, prefix_cache=False, threads=1)
    for at_once, options in ((1, {"threads": 7}), (8, {"page_size": 3, "step_tokens": 50})):
        seen, counts = logits_seen(
            model(name),
            at_once,
            poison=True,
            cache_memory="4MiB" if name == "gemma-small" else "1MiB",
            **options,
        )
        assert seen == expected
        assert counts["reused"] > 0


def test_rows_sampled_side_by_side_draw_the_same_tokens(model, cold, monkeypatch):
    monkeypatch.setattr(executor, "MIN_SHARED_VOCABULARY", 0)
    assert logits_seen(model("tiny"), 8, threads=3)[0] == cold["tiny"]


def test_one_token_at_a_time_gives_the_same_logits(model, cold):
    assert logits_seen(model("tiny"), 2, step_tokens=1)[0] == cold["tiny"]


def test_small_in_24_mebibytes_evicts_preempts_and_stays_exact(model):
    options = {"reply": 150, "kv_dtype": "float32"}
    expected, _ = logits_seen(model("small"), 16, prefix_cache=False, **options)
    seen, counts = logits_seen(model("small"), 16, cache_memory="24MiB", **options)
    assert seen == expected
    assert counts["evicted_checkpoints"] > 0 and counts["preemptions"] > 0
