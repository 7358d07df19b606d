"""Every family is judged against transformers in float32. core/test_exactness.py proves equal bits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.judge import (
    BACKENDS,
    BASE,
    FAMILIES,
    GREEDY,
    HYBRIDS,
    MEMORIES,
    NEEDS_CUDA,
    ON_DISK,
    ONLY_ON_THE_CPU,
    OPTIONS,
    QUICK_FAMILIES,
    gap,
    judge_of,
    slow_except,
)
from warmstate import Engine
from warmstate.executor.executor import Executor

PROMPTS = [BASE[:200], BASE[:200], BASE[:180] + BASE[300:], BASE[:290], BASE[:1]]


def check_cold_and_from_hits(folder, **backend):
    judge = judge_of(folder)
    with Engine(folder, **OPTIONS, **backend, step_tokens=150) as engine:
        completions = [engine.generate(prompt, **GREEDY) for prompt in PROMPTS]
    assert [completion.cached_tokens >= 168 for completion in completions] == [False, True, True, True, False]
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        assert gap(judge, prompt, completion) < 1e-3


@pytest.mark.parametrize("name", slow_except(FAMILIES, *QUICK_FAMILIES))
def test_log_probabilities_match_transformers_cold_and_from_hits(model, name):
    check_cold_and_from_hits(model(name))


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    "name", slow_except([name for name in FAMILIES if name not in ONLY_ON_THE_CPU], "nemotron")
)
def test_so_they_do_on_the_torch_backend(model, name, backend):
    check_cold_and_from_hits(model(name), **backend)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("name", slow_except(MEMORIES, "lfm2"))
def test_the_torch_backend_batches_rows_and_restores_from_disk(model, name, backend, tmp_path):
    judge, prompts = (
        judge_of(model(name)),
        [BASE[start : start + 70 + 3 * start] for start in range(0, 30, 5)],
    )
    for tier in (None, "disk"):
        with (
            Engine(model(name), **OPTIONS, **backend, cache_dir=tmp_path) as engine,
            ThreadPoolExecutor(6) as pool,
        ):
            completions = list(pool.map(lambda prompt: engine.generate(prompt, **GREEDY, **ON_DISK), prompts))
        assert completions[0].cache.tier == tier
        assert max(gap(judge, *each) for each in zip(prompts, completions, strict=True)) < 1e-3


@pytest.mark.parametrize("name", slow_except(["small", "published", "smollm2"], "published"))
def test_larger_published_and_trained_models_match_transformers(model, name):
    source = "tiny" if name == "published" else name
    with Engine(model(name), **OPTIONS) as engine:
        assert gap(judge_of(model(source)), BASE, engine.generate(BASE, **GREEDY)) < 1e-3


@pytest.mark.parametrize("name", slow_except(HYBRIDS, "tiny"))
def test_a_wrong_state_would_be_detected_64_tokens_later(model, name, monkeypatch):
    forward = Executor.forward

    def from_a_zeroed_state(self, batch):
        sequence, backend = batch.sequences[0], self.backend
        if sequence.start == 199 and len(sequence.window.blocks):
            backend.write_windows(sequence.window, 199, 0 * backend.read_windows(sequence.window, 199))
        elif sequence.start == 199:
            backend.read_state(sequence.spans[0].source)[:] = 0
        return forward(self, batch)

    monkeypatch.setattr(Executor, "forward", from_a_zeroed_state)
    with Engine(model(name), **OPTIONS) as engine:
        engine.generate(BASE[:200], **GREEDY)
        assert gap(judge_of(model(name)), BASE[:263], engine.generate(BASE[:263], **GREEDY)) > 1e-2


@pytest.mark.parametrize("name", ["tiny", "gpt-oss"])
def test_torch_attends_in_the_form_that_cudas_fused_kernels_take(model, name, monkeypatch):
    """These kernels need a key head for each query head. A mask per head would be as large as the scores."""
    calls, attend = [], torch.nn.functional.scaled_dot_product_attention

    def recording(q, k, v, mask, **options):
        calls.append((k.shape[1] == q.shape[1], k.stride(1), mask.shape[1], options.get("enable_gqa")))
        return attend(q, k, v, mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recording)
    with Engine(model(name), **OPTIONS, backend="torch", device="cpu") as engine:
        engine.generate(BASE, **GREEDY)
    assert set(calls) == {(True, 0, 1, None)}


@NEEDS_CUDA
def test_a_restore_on_cuda_does_not_make_the_host_wait(model, monkeypatch):
    from warmstate.backends.torch.backend import TorchBackend

    restore = TorchBackend.restore

    def strictly(self, batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            restore(self, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TorchBackend, "restore", strictly)
    with Engine(model("tiny"), backend="torch", device="cuda", cache_memory="128MiB") as engine:
        assert [engine.generate(BASE, **GREEDY).cached_tokens for _ in range(2)] == [0, len(BASE) - 1]
