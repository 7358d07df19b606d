"""Hits, batches, chunks, threads, draft tokens and the disk give the bits of a cold run on one thread."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from tests.support.judge import BASE, FAMILIES, GREEDY, QUICK_FAMILIES, slow_except
from tests.support.weights.rotated import write_rotated
from tests.support.weights.scaled import write_scaled
from warmstate import Engine
from warmstate.core.scheduler.scheduler import Scheduler
from warmstate.core.speculative.oracle import Oracle, future_among
from warmstate.executor import runner


def workload():
    pick = random.Random(1)
    prompts = [pick.choices(range(100, 40000), k=260) for _ in range(2)]
    while len(prompts) < 16:  # These are repeats, forks and extensions.
        old = pick.choice(prompts)
        prompts.append(
            old[: pick.choice([len(old), pick.randrange(1, len(old))])]
            + pick.choices(range(100, 999), k=pick.choice([0, 1, 30]))
        )
    return prompts


def poison_free_memory(patch, engine):
    """Fills all memory that nothing owns with NaN before each step, so that a stale read shows."""
    schedule = Scheduler.schedule

    def poisoning(self, now):
        memory, pools = self.cache.allocator, engine._client._worker.core.executor.backend.pools
        free = ~memory.taken.repeat(self.cache.spec.page_size, axis=1)
        for part in pools.parts:
            part.transpose(0, 2, 1, 3)[free] = 0xFF
        owned = {lease.slot for lease in self.cache.leases if lease.linear_state_initialized}
        owned |= {checkpoint.slot for checkpoint in self.cache.table.by_digest.values()}
        pools.states.units[[slot for slot in range(self.cache.spec.max_slots) if slot not in owned]] = 0xFF
        pools.windows.units[memory.kept_blocks.counts + memory.locked_blocks.counts == 0] = 0xFF
        return schedule(self, now)

    patch.setattr(Scheduler, "schedule", poisoning)


def check_every_path(folder, disk, **options):
    """The first four replies cross the edge of a window or of an indexer's budget."""
    prompts = [BASE[start : start + length] for start, length in enumerate((31, 61, 68, 131, 210))]
    request, options = GREEDY | {"max_tokens": 14}, options | {"cache_memory": "64MiB"}
    with Engine(folder, **options, prefix_cache=False, drafts=False, threads=1) as engine:
        plain = [engine.generate(prompt, **request) for prompt in prompts]
        texts = [[*prompt, *reply.tokens] for prompt, reply in zip(prompts, plain, strict=True)]
        repeats_and_fork = [prompts[-1], prompts[-1], prompts[-1][:180] + BASE[300:]]
        extensions = [[*text, 7] for text in texts]
        plain += [engine.generate(prompt, **GREEDY) for prompt in repeats_and_fork + extensions]
    assert not any(each.cached_tokens for each in plain)
    with Engine(folder, **options, cache_dir=disk, threads=3) as engine:
        engine._client.use_drafter(Oracle(future_among(texts), 0.2))
        with ThreadPoolExecutor(len(prompts)) as pool:
            drafted = list(pool.map(lambda prompt: engine.generate(prompt, **request), prompts))
        engine.generate(texts, max_tokens=0)  # So short a prompt is written to disk only on request.
    with Engine(folder, **options, step_tokens=23) as engine:
        chunked = [engine.generate(prompt, **GREEDY) for prompt in repeats_and_fork]
    with Engine(folder, **options, cache_dir=disk) as engine:
        stored = [engine.generate(prompt, **GREEDY) for prompt in extensions]
    assert [each.logprobs for each in drafted + chunked + stored] == [each.logprobs for each in plain]
    assert any(each.accepted_drafts for each in drafted) and any(each.rejected_drafts for each in drafted)
    assert [each.cached_tokens > 0 for each in chunked] == [False, True, True]
    assert stored[-1].cache.tier == "disk" and stored[-1].cached_tokens >= len(prompts[-1]) - 1


@pytest.mark.parametrize("name", slow_except(FAMILIES, *QUICK_FAMILIES))
def test_every_family_gives_the_same_bits_on_every_path(model, name, tmp_path):
    check_every_path(model(name), tmp_path)


@pytest.mark.parametrize("name", slow_except(FAMILIES, "moe"))
def test_so_it_does_with_quantised_weights(model, name, tmp_path):
    check_every_path(model(name), tmp_path, quantize="int4")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fp8-small-blocks", "fp8-tensor", "nvfp4"])
def test_so_it_does_with_scaled_and_rotated_weights(model, layout, tmp_path):
    rotated = write_rotated(model("moe"), tmp_path / "rotated", block=16)
    check_every_path(write_scaled(rotated, tmp_path, layout)[0], tmp_path / "cache")


@pytest.mark.slow
def test_so_inkling_does_with_int8_kv(model, tmp_path):
    check_every_path(model("inkling"), tmp_path, kv_dtype="int8")


def logits_seen(folder, at_once, reply=12, poison=False, **options):
    """Returns a digest of the whole row of logits at each (request, position), and the engine's counts."""
    seen, sample, prompts = {}, runner.sample, workload()

    def recording(logits, rules, position, known):
        seen[rules.sampling.seed, position] = hashlib.sha256(logits.tobytes()).hexdigest()
        return sample(logits, rules, position, known)

    with (
        pytest.MonkeyPatch.context() as patch,
        Engine(folder, **{"cache_memory": "200MiB"} | options) as engine,
    ):
        patch.setattr(runner, "sample", recording)
        if poison:
            poison_free_memory(patch, engine)
        with ThreadPoolExecutor(at_once) as pool:
            replies = pool.map(
                lambda n: engine.generate(prompts[n], max_tokens=reply, seed=n, ignore_eos=True),
                range(len(prompts)),
            )
            reused = sum(each.cached_tokens for each in replies)
        return seen, engine.cache_info()["counts"] | {"reused": reused}


@pytest.fixture(scope="module")
def cold(model):
    return cache(lambda name: logits_seen(model(name), 1, prefix_cache=False, threads=1)[0])


@pytest.mark.parametrize("name", slow_except(["tiny", "moe", "granite"], "tiny"))
@pytest.mark.parametrize(
    ("at_once", "options"),
    [
        (1, {}),
        (8, {"threads": 3}),
        (1, {"threads": 16, "poison": True, "cache_memory": "1MiB"}),  # The threads share out the keys.
        (8, {"step_tokens": 7, "page_size": 16}),
        (3, {"step_tokens": 65, "threads": 5, "page_size": 3}),
        (8, {"cache_memory": "1MiB", "poison": True}),
        (8, {"cache_memory": "1MiB", "poison": True, "page_size": 16, "step_tokens": 50}),
    ],
)
def test_whole_rows_do_not_depend_on_pages_pressure_or_stale_memory(model, cold, name, at_once, options):
    seen, counts = logits_seen(model(name), at_once, **options)
    assert seen == cold(name)
    assert counts["reused"] > 0


@pytest.mark.parametrize(
    "name", slow_except(["qwen4-exp", "gemma", "gemma-small", "gpt-oss", "inkling"], "gpt-oss")
)
@pytest.mark.parametrize(
    ("at_once", "options"),
    [pytest.param(1, {"threads": 7}, marks=pytest.mark.slow), (8, {"page_size": 3, "step_tokens": 50})],
)
def test_nor_do_they_with_a_window_or_an_indexer(model, cold, name, at_once, options):
    budget = "4MiB" if name in ("gemma-small", "inkling") else "1MiB"
    seen, counts = logits_seen(model(name), at_once, poison=True, cache_memory=budget, **options)
    assert seen == cold(name)
    assert counts["reused"] > 0


def test_nor_do_they_with_int8_kv(model):
    options = {"kv_dtype": "int8", "reply": 4}
    expected, _ = logits_seen(model("tiny"), 1, prefix_cache=False, threads=1, **options)
    options |= {"poison": True, "cache_memory": "1MiB"}
    for at_once, more in ((1, {"threads": 5}), (8, {"page_size": 3, "step_tokens": 50})):
        seen, counts = logits_seen(model("tiny"), at_once, **options, **more)
        assert seen == expected
        assert counts["reused"] > 0


def test_rows_sampled_side_by_side_draw_the_same_tokens(model, cold, monkeypatch):
    monkeypatch.setattr(runner, "MIN_SHARED_VOCABULARY", 0)
    assert logits_seen(model("tiny"), 8, threads=3)[0] == cold("tiny")


def test_one_token_at_a_time_gives_the_same_logits(model, cold):
    assert logits_seen(model("tiny"), 2, step_tokens=1)[0] == cold("tiny")


@pytest.mark.slow
def test_small_in_24_mebibytes_evicts_preempts_and_stays_exact(model):
    options = {"reply": 150, "kv_dtype": "float32"}
    expected, _ = logits_seen(model("small"), 16, prefix_cache=False, **options)
    seen, counts = logits_seen(model("small"), 16, cache_memory="24MiB", **options)
    assert seen == expected
    assert counts["evicted_checkpoints"] > 0 and counts["preemptions"] > 0
