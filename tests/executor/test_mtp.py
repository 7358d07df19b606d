"""A model's MTP head is compared with transformers. No trained one is at hand, so these are random."""

import logging
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import FIXTURES
from tests.support.judge import ON_DISK
from tests.support.mtp import GREEDY, OPTIONS, PROMPT, HeadAfter, Judge, mtp_gap
from tests.support.mtp import passes as passes
from warmstate import Engine
from warmstate.backends.cpu.backend import CpuBackend
from warmstate.core.speculative.oracle import Oracle, future_among
from warmstate.executor.mtp import BACKLOG_ROWS
from warmstate.models.layers.mtp_head import MtpHead


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        ("qwen3_5_head", None, {"step_tokens": 40}),
        ("qwen3_5_moe_head", None, {"page_size": 16}),
        ("qwen3_5_head", None, {"backend": "torch", "device": "cpu"}),
        ("qwen3_5_head", "qwen3_5_head-BF16.gguf", {}),
        ("qwen3_5_moe_head", "qwen3_5_moe_head-BF16.gguf", {}),
    ],
)
def test_its_logits_match_transformers_cold_and_after_hits(name, file, options, passes, tmp_path):
    judge = Judge(FIXTURES / "models" / name)
    path = FIXTURES / "gguf" / file if file else FIXTURES / "models" / name
    for turns in ([(PROMPT, None), ([*PROMPT[:70], 9, 9], "memory")], [([*PROMPT, 5], "disk")]):
        with Engine(path, **OPTIONS, **options, cache_dir=tmp_path) as engine:
            engine._client.use_drafter(HeadAfter())
            for prompt, tier in turns:
                reply = engine.generate(prompt, **GREEDY, **ON_DISK, max_tokens=5)
                assert reply.cache.tier == tier and mtp_gap(judge, passes, prompt, reply) < 1e-3


def test_it_keeps_up_with_drafts_that_others_made(passes):
    folder = FIXTURES / "models/qwen3_5_head"
    with Engine(folder, **OPTIONS, drafts=False) as engine:
        plain = engine.generate(PROMPT, **GREEDY, max_tokens=90)
    with Engine(folder, **OPTIONS) as engine:
        oracle = Oracle(future_among([[*PROMPT, *plain.tokens]]), error_rate=0.15)
        engine._client.use_drafter(HeadAfter(len(PROMPT) + 70, oracle))
        reply = engine.generate(PROMPT, **GREEDY, max_tokens=90)
    assert reply == plain and reply.accepted_drafts > 30
    assert mtp_gap(Judge(folder), passes, PROMPT, reply) < 1e-3


@pytest.mark.parametrize("stored_with_drafts", [False, True])
def test_a_stored_entry_hits_with_the_head_or_without(stored_with_drafts, tmp_path):
    replies = []
    for drafts in (stored_with_drafts, not stored_with_drafts):
        with Engine(FIXTURES / "models/qwen3_5_head", cache_dir=tmp_path, drafts=drafts) as engine:
            replies.append(engine.generate(PROMPT, **GREEDY, **ON_DISK, max_tokens=8))
    assert (replies[1].cache.tier, replies[1].cached_tokens) == ("disk", len(PROMPT) - 1)
    assert replies[0].logprobs == replies[1].logprobs


def test_a_useless_head_turns_itself_off(model, passes):
    with Engine(model("tiny+head"), cache_memory="64MiB") as engine:
        reply = engine.generate(PROMPT, max_tokens=400, seed=0, ignore_eos=True)
    assert 0 < len(passes) < 40 and reply.rejected_drafts < 60
    assert sum(length > len(PROMPT) + 200 for length, _, _ in passes) <= 8


def test_a_good_head_is_used(model, tmp_path):
    """With every layer silenced, the next token follows from the last alone, and a head can know it."""
    folder = shutil.copytree(model("tiny+head"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) or "norm" in name:
            tensor.zero_()
    embedding = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    tensors["lm_head.weight"] = torch.nn.functional.normalize(embedding.float()).roll(1, 0).bfloat16()
    tensors["mtp.fc.weight"] = torch.eye(64, 128).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    with Engine(folder, cache_memory="64MiB") as engine:
        reply = engine.generate([1000], **GREEDY, max_tokens=60)
    assert reply.tokens == tuple(range(1001, 1061))
    assert reply.accepted_drafts > 0 and reply.rejected_drafts == 0


def test_a_head_with_a_tensor_missing_is_left_out(tmp_path, caplog):
    folder = shutil.copytree(FIXTURES / "models/qwen3_5_head", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    del tensors["mtp.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with caplog.at_level(logging.INFO, "warmstate"), Engine(folder) as engine:
        assert len(engine.generate(PROMPT, **GREEDY, max_tokens=4).tokens) == 4
    assert "MTP head is left out: the weights have no tensor mtp.norm.weight" in caplog.text


def test_a_head_that_drafts_nothing_builds_no_programs_and_seldom_runs(model, monkeypatch):
    calls = Counter()

    def count(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.update([name]) or method(*given))

    with Engine(model("tiny+head"), cache_memory="64MiB") as engine:
        engine._client.use_drafter(None)
        count(CpuBackend, "_new_program")
        count(MtpHead, "embeddings")
        engine.generate(PROMPT, max_tokens=4 * BACKLOG_ROWS, ignore_eos=True)
    assert calls["_new_program"] < 16 and calls["embeddings"] <= 5


def test_a_page_that_is_taken_again_gets_its_latest_tokens_kv(passes):
    folder = FIXTURES / "models/qwen3_5_head"
    with Engine(folder, **OPTIONS, prefix_cache=False) as engine:
        engine._client.use_drafter(None)
        engine.generate(PROMPT[40:60], max_tokens=2)
        engine._client.use_drafter(HeadAfter())
        reply = engine.generate(PROMPT[:20], **GREEDY, max_tokens=5)
    assert mtp_gap(Judge(folder), passes, PROMPT[:20], reply) < 1e-3
