"""Every family against transformers in float32, on every backend."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.weights.ties import with_ties_by_position
from warmstate import Engine
from warmstate.core.speculative.oracle import Oracle, future_among
from warmstate.executor.executor import Executor

# Prompts here go past every window and every indexer's budget.
HYBRIDS = [
    *("tiny", "moe", "next", "granite", "granite-dense", "qwen4", "qwen4-moe", "qwen4-exp"),
    *("gemma3", "gemma", "gemma-small", "gemma-unified"),
    *("gpt-oss", "nemotron", "nemotron-latent", "lfm2", "lfm2-moe"),
]
# One for each kind of memory.
MEMORIES = ["tiny", "granite", "qwen4-exp", "gemma-small", "gpt-oss", "lfm2"]
FAMILIES = [*HYBRIDS, "qwen2", "qwen3", "qwen3-moe", "llama3", "yarn", "biased"]
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BACKENDS = [
    pytest.param({}, id="cpu"),
    pytest.param({"backend": "torch", "device": "cpu"}, id="torch"),
    pytest.param({"backend": "torch", "device": "cuda"}, id="cuda", marks=NEEDS_CUDA),
]
BASE = np.random.default_rng(0).integers(100, 40000, 330).tolist()
PROMPTS = [BASE[:200], BASE[:200], BASE[:180] + BASE[300:], BASE[:290], BASE[:1]]
GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": 10, "ignore_eos": True}
OPTIONS = {"kv_dtype": "float32", "cache_memory": "128MiB"}


def gap(judge, prompt, completion):
    with torch.no_grad():
        tokens = torch.tensor([prompt + list(completion.tokens[:-1])])
        rows = judge(tokens, logits_to_keep=len(completion.tokens)).logits[0].log_softmax(-1)
    return max(
        abs(float(row[token]) - value)
        for row, entry in zip(rows, completion.logprobs, strict=True)
        for token, value in entry.top
    )


def judge_of(folder):
    return with_ties_by_position(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_log_probabilities_match_transformers_cold_and_from_hits(model, name, backend):
    judge = judge_of(model(name))
    with Engine(model(name), **OPTIONS, **backend, step_tokens=150) as engine:
        completions = [engine.generate(prompt, **GREEDY) for prompt in PROMPTS]
    assert [completion.cached_tokens >= 168 for completion in completions] == [False, True, True, True, False]
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        assert gap(judge, prompt, completion) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("name", MEMORIES)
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
            completions = list(pool.map(lambda prompt: engine.generate(prompt, **GREEDY), prompts))
        assert completions[0].cache.tier == tier
        assert max(gap(judge, *each) for each in zip(prompts, completions, strict=True)) < 1e-3


@pytest.mark.parametrize(
    ("name", "source"), [("small", "small"), ("published", "tiny"), ("smollm2", "smollm2")]
)
def test_larger_published_and_trained_models_match_transformers(model, name, source):
    with Engine(model(name), **OPTIONS) as engine:
        assert gap(judge_of(model(source)), BASE, engine.generate(BASE, **GREEDY)) < 1e-3


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("name", FAMILIES)
def test_hits_are_bit_identical(model, name, quantize):
    answers = []
    for options in ({"prefix_cache": False, "threads": 1}, {"step_tokens": 23}):
        with Engine(model(name), cache_memory="64MiB", quantize=quantize, **options) as engine:
            answers.append([engine.generate(prompt, **GREEDY) for prompt in PROMPTS])
    assert [each.logprobs for each in answers[0]] == [each.logprobs for each in answers[1]]
    assert [sum(each.cached_tokens for each in run) > 0 for run in answers] == [False, True]


@pytest.mark.parametrize("name", HYBRIDS)
def test_batched_drafted_and_stored_answers_are_bit_identical(model, name, tmp_path):
    """The first four replies cross the edge of a window or a budget."""
    prompts = [BASE[start : start + length] for start, length in enumerate((31, 61, 68, 131, 210))]
    request = GREEDY | {"max_tokens": 14}
    with Engine(model(name), cache_memory="64MiB", prefix_cache=False, drafts=False, threads=1) as engine:
        plain = [engine.generate(prompt, **request) for prompt in prompts]
        texts = [[*prompt, *reply.tokens] for prompt, reply in zip(prompts, plain, strict=True)]
        longer = [engine.generate([*text, 7], **GREEDY) for text in texts]
    options = {"cache_memory": "64MiB", "cache_dir": tmp_path}
    with Engine(model(name), **options, threads=3) as engine, ThreadPoolExecutor(5) as pool:
        engine._client.use_drafter(Oracle(future_among(texts), 0.2))
        drafted = list(pool.map(lambda prompt: engine.generate(prompt, **request), prompts))
    with Engine(model(name), **options) as engine:
        stored = [engine.generate([*text, 7], **GREEDY) for text in texts]
    assert [each.logprobs for each in drafted + stored] == [each.logprobs for each in plain + longer]
    assert any(each.accepted_drafts for each in drafted) and any(each.rejected_drafts for each in drafted)
    assert stored[-1].cache.tier == "disk" and stored[-1].cached_tokens >= len(prompts[-1]) - 1


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_wrong_state_would_be_detected_64_tokens_later(model, name, monkeypatch):
    forward = Executor.forward

    def from_a_zeroed_state(self, batch):
        if batch.sequences[0].start == 199:
            self.backend.read_state(batch.sequences[0].spans[0].source)[:] = 0
        return forward(self, batch)

    monkeypatch.setattr(Executor, "forward", from_a_zeroed_state)
    with Engine(model(name), **OPTIONS) as engine:
        engine.generate(BASE[:200], **GREEDY)
        assert gap(judge_of(model(name)), BASE[:263], engine.generate(BASE[:263], **GREEDY)) > 1e-2


@pytest.mark.parametrize("name", ["tiny", "gpt-oss"])
def test_torch_attends_in_the_form_that_cudas_fused_kernels_take(model, name, monkeypatch):
    """They need as many key heads as query heads. A mask for each head would be as large as the scores."""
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
