"""`--kv-dtype int8` stores what the docs describe, stays near transformers, and is exact."""

import argparse

import numpy as np
import pytest

from tests.support import FIXTURES
from tests.support.bare_backend import TOKENS, attended, heads_of
from tests.support.judge import BACKENDS, GREEDY, ON_DISK, gap, judge_of, slow_except
from tests.support.mtp import (
    PROMPT,
    HeadAfter,
    Judge,
    mtp_gap,
    passes,  # noqa: F401
)
from warmstate import Engine
from warmstate.backends.memory import AttentionShape, MemoryShape
from warmstate.cli import verify

MODELS = FIXTURES / "models"
# These have an MTP head, an indexer, windows with shared keys, and sinks.
MEMORIES = ["qwen3_5_head", "qwen4_exp", "gemma4_shared", "gpt_oss"]
OPTIONS = {"kv_dtype": "int8", "cache_memory": "16MiB"}
TOLERANCE = 4 / 127  # A logit may be off by a few codes.
# These have a short group, a short strip, both, and the largest size. Only torch takes a size like 44.
HEADS = [(backend, size) for backend in ("cpu", "torch") for size in (16, 48, 96, 128, 512)] + [("torch", 44)]


def read_row(stored):
    """Reads a row as the docs describe it, and returns the values and each one's scale."""
    codes = []
    scales = []
    for start in range(0, stored.shape[1], 68):
        codes.append(stored[:, start + 4 : start + 68].view(np.int8))
        halves = stored[:, start : start + 4].copy().view(np.uint16)
        scales.append((halves.astype(np.uint32) << 16).view(np.float32).repeat(32, axis=1))
    codes = np.hstack(codes)
    scales = np.hstack(scales)[:, : codes.shape[1]].astype(np.float64)
    return codes * scales, scales


def hadamard_of(size):
    """Returns a matrix with each group's Hadamard matrix on its diagonal."""
    short = size % 32
    lengths = np.array([32] * (size - short) + [short & -short] * short)
    i, j = np.indices((size, size))
    signs = (-1.0) ** np.bitwise_count(i & j & (lengths - 1))
    return np.where(i // lengths == j // lengths, signs, 0)


def check_attention(backend, q, k, v):
    """Compares attention with float64, on the keys and values as they were stored."""
    outputs, stored = attended(backend, q, k, v)
    (keys, key_scales), (values, value_scales) = map(read_row, np.hsplit(stored, 2))
    hadamard = hadamard_of(q.shape[1])
    assert (np.abs(keys - k @ np.linalg.inv(hadamard)) <= 0.501 * key_scales).all()
    assert (np.abs(values - v) <= 0.501 * value_scales).all()
    scores = q @ hadamard @ keys.T / np.sqrt(q.shape[1])
    scores[np.triu_indices(TOKENS, 1)] = -np.inf
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    expected = weights / weights.sum(axis=1, keepdims=True) @ values
    assert np.abs(outputs - expected).max() <= 1e-3 * np.abs(expected).max()
    return outputs, keys @ hadamard, values


@pytest.mark.parametrize(("backend", "head_dim"), HEADS)
def test_attention_reads_what_was_stored_and_that_is_near_what_was_given(backend, head_dim):
    q, k, v = heads_of(head_dim)
    outputs, keys, values = check_attention(backend, q, k, v)
    assert np.abs(values - v).max() <= np.abs(v).max() / 250
    assert (keys - k).std() < 20 / 127 / np.sqrt(12)  # An unmixed large channel would cost this.
    if backend == "cpu":
        assert np.array_equal(outputs, attended(backend, q, k, v, chunks=[TOKENS])[0])


def test_both_backends_store_the_same_values():
    stored = [np.hsplit(attended(backend, *heads_of(80))[1], 2) for backend in ("cpu", "torch")]
    for ours, theirs in zip(*stored, strict=True):
        assert np.array_equal(read_row(ours)[0], read_row(theirs)[0])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    "factors", [(1, 0, 0), (1, 1e-42, 1e-42), (1, 1e-25, 1e-25), (1e-25, 1e25, 1e25), (0, 1e37, 1e35)]
)
def test_zeros_and_tiny_and_huge_values_stay_finite(backend, factors):
    q, k, v = (heads * factor for heads, factor in zip(heads_of(48), factors, strict=True))
    k[::7] = 0
    v[::5, :32] = 0
    q[::3] = 0
    _, _, values = check_attention(backend, q, k, v)
    assert not values[::5, :32].any()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("part", range(3))
def test_rounding_hides_no_fault(backend, fault, part):
    heads = heads_of(48)
    heads[part][-1, 5] = fault
    outputs, _ = attended(backend, *heads)
    assert np.isfinite(outputs[:-1]).all() and not np.isfinite(outputs[-1]).all()


def test_kv_takes_little_more_than_half_and_a_state_the_same():
    heads = AttentionShape(8, 2, 256, 1.0)
    shape = MemoryShape.gather({"full": heads, "sliding": AttentionShape(8, 2, 64, 1.0, window=128)})
    assert shape.kv_bytes_per_token("int8") == shape.kv_bytes_per_token("bfloat16") * 17 / 32
    assert shape.window_bytes_per_token("int8") == shape.window_bytes_per_token("bfloat16") == 512


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MEMORIES)
def test_log_probabilities_stay_near_transformers_cold_and_from_disk(name, backend, tmp_path):
    judge = judge_of(MODELS / name)
    for tier in (None, "disk"):
        with Engine(MODELS / name, **OPTIONS, cache_dir=tmp_path, **backend) as engine:
            completion = engine.generate(PROMPT, **GREEDY, **ON_DISK)
        assert completion.cache.tier == tier
        assert gap(judge, PROMPT, completion) < TOLERANCE


@pytest.mark.parametrize("backend", BACKENDS)
def test_so_do_the_mtp_heads_logits(backend, passes, tmp_path):  # noqa: F811
    judge = Judge(MODELS / "qwen3_5_head")
    for tier in (None, "disk"):
        with Engine(MODELS / "qwen3_5_head", **OPTIONS, cache_dir=tmp_path, page_size=3, **backend) as engine:
            engine._client.use_drafter(HeadAfter())
            reply = engine.generate(PROMPT, **GREEDY, **ON_DISK)
        assert reply.cache.tier == tier
        assert mtp_gap(judge, passes, PROMPT, reply) < TOLERANCE


@pytest.mark.parametrize("name", slow_except(MEMORIES, "qwen4_exp"))
def test_hits_batches_the_disk_and_drafts_give_the_same_bits(name, capsys):
    flags = ["--kv-dtype", "int8", "--cache-memory", "16MiB", "--no-transformers"]
    parser = argparse.ArgumentParser()
    verify.configure(parser)
    assert verify.run(parser.parse_args([str(MODELS / name), *flags])) == 0
    assert capsys.readouterr().out.count("identical to cold, bit for bit") == 4
