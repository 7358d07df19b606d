"""Compares whole rows of bfloat16 logits bit for bit with cold runs, one at a time and with no graphs."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.backends.triton.interpreter import OPTIONS
from tests.support.judge import ON_DISK
from tests.support.mtp import HeadAfter, Judge
from tests.support.scripts.golden import FIXTURES, PROMPT
from warmstate import Engine
from warmstate.backends.triton import pool as pool_module
from warmstate.backends.triton.backend import TritonBackend
from warmstate.backends.triton.pool import Pool
from warmstate.core.speculative.oracle import Oracle, future_among
from warmstate.executor.device_sampler import DeviceSampler

MODELS = ["qwen3_5_moe_head", "granite_dense"]
PROMPTS = [PROMPT[:18], PROMPT[:23], PROMPT[40:42]]
REQUEST = {"max_tokens": 6, "temperature": 0.7, "top_k": 20, "ignore_eos": True}


@contextmanager
def watched(name, **options):
    """Yields an engine whose unwritten pool is NaN, and its logits' digests by (seed, position)."""
    seen, sample, release = {}, DeviceSampler.sample, Pool.release

    def recording(self, wanted):
        for each in wanted:
            digest = hashlib.sha256(each.logits.cpu().numpy().tobytes()).hexdigest()
            assert seen.setdefault((each.rules.sampling.seed, each.position), digest) == digest
        sample(self, wanted)

    def poisoning(self, extents, slots):
        release(self, extents, slots)
        free = torch.from_numpy(self._free[: self._free_count]).long()
        self.floats.view(torch.int32)[free] = -1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pool, "release", poisoning)
        with Engine(FIXTURES / "models" / name, **OPTIONS | options) as engine:
            patch.setattr(DeviceSampler, "sample", recording)
            yield engine, seen


def backend_of(engine):
    return engine._client._worker.core.executor.backend


@cache
def cold(name):
    with watched(name, prefix_cache=False, drafts=False) as (engine, seen):
        backend_of(engine)._graphs.are_used = False
        texts = [
            [*prompt, *engine.generate(prompt, seed=n, **REQUEST).tokens] for n, prompt in enumerate(PROMPTS)
        ]
    assert len(seen) == 6 * len(PROMPTS)
    return seen, texts


def at_once(engine):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(
            pool.map(lambda n: engine.generate(PROMPTS[n], seed=n, **REQUEST, **ON_DISK), range(len(PROMPTS)))
        )


@pytest.mark.parametrize("name", MODELS)
def test_batches_chunks_graphs_drafts_and_the_disk_change_no_bit(name, tmp_path):
    expected, texts = cold(name)
    with watched(name, cache_dir=tmp_path, step_tokens=11) as (engine, seen):
        engine._client.use_drafter(Oracle(future_among(texts), 0.3))
        replies = at_once(engine)
        assert backend_of(engine)._graphs._captured
    assert seen == expected
    assert any(each.accepted_drafts for each in replies) and any(each.rejected_drafts for each in replies)
    with watched(name, cache_dir=tmp_path) as (engine, seen):
        stored = engine.generate(texts[1][:-1], seed=1, **REQUEST | {"max_tokens": 1})
    assert stored.cache.tier == "disk" and stored.cached_tokens >= len(PROMPTS[0]) - 1
    assert seen and seen.items() <= expected.items()


def test_hits_pages_growing_tables_and_the_models_own_drafts_change_no_bit(monkeypatch):
    expected, texts = cold(MODELS[0])
    monkeypatch.setattr(pool_module, "LEAST_TOKENS", 16)
    with watched(MODELS[0], page_size=3) as (engine, seen):
        engine._client.use_drafter(HeadAfter(len(PROMPTS[1]) + 2, Oracle(future_among(texts), 0)))
        replies = [engine.generate(PROMPTS[n], seed=n, **REQUEST) for n in (2, 0, 1)]
    assert seen == expected
    assert replies[2].cached_tokens >= 15 and replies[2].rejected_drafts


def test_a_budget_that_evicts_changes_no_bit():
    expected, _ = cold(MODELS[1])
    with watched(MODELS[1], cache_memory="18KiB") as (engine, seen):
        for n, prompt in enumerate(PROMPTS):
            engine.generate(prompt, seed=n, **REQUEST)
        assert engine.cache_info()["counts"]["evicted_checkpoints"]
        assert backend_of(engine).kv.nbytes < 24 << 10
    assert seen == expected


def test_the_heads_logits_match_transformers(monkeypatch):
    folder, passes, multiply = FIXTURES / "models/qwen3_5_head", [], TritonBackend.multiply_rows

    def recording(self, *arguments):
        passes.append(multiply(self, *arguments))
        return passes[-1]

    with Engine(folder, **OPTIONS, kv_dtype="float32") as engine:
        engine._client.use_drafter(HeadAfter())
        monkeypatch.setattr(TritonBackend, "multiply_rows", recording)
        reply = engine.generate(PROMPT[:9], max_tokens=3, temperature=0, ignore_eos=True)
    logits = passes[1][0].cpu().numpy()  # The first pass is the backbone's.
    expected = Judge(folder).logits([*PROMPT[:9], reply.tokens[0]], [int(logits.argmax())])
    assert abs(logits - expected[0, : len(logits)]).max() < 1e-3


def test_only_tokens_come_back_unless_log_probabilities_are_wanted(monkeypatch):
    fetched, to_host = [], TritonBackend.to_host
    monkeypatch.setattr(TritonBackend, "to_host", lambda self, x: fetched.append(x.shape) or to_host(self, x))
    with Engine(FIXTURES / "models/qwen3_5_head", **OPTIONS) as engine:
        engine._client.use_drafter(HeadAfter())
        engine.generate(PROMPT[:3], max_tokens=3, presence_penalty=1, ignore_eos=True)
        assert not fetched
        drawn = engine.generate(PROMPT[:3], max_tokens=2, logprobs=2, ignore_eos=True)
        assert fetched == [(320,)] * 2
        scored = engine.generate([*PROMPT[:3], *drawn.tokens], max_tokens=1, prompt_logprobs=2)
    assert [replace(each, rank=None) for each in scored.prompt_logprobs[-2:]] == list(drawn.logprobs)
