"""Lists the test models of every family, and measures how far a reply is from transformers' in float32."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from tests.support.models import model_class
from tests.support.weights.ties import with_ties_by_position

HYBRIDS = [
    *("tiny", "moe", "next", "granite", "granite-dense", "qwen4", "qwen4-moe", "qwen4-exp"),
    *("gemma3", "gemma", "gemma-small", "gemma-unified"),
    *("gpt-oss", "nemotron", "nemotron-latent", "lfm2", "lfm2-moe"),
    *("lfm3", "lfm3-plain", "muse", "inkling", "inkling-plain"),
]
# These models have every kind of memory between them.
MEMORIES = ["tiny", "granite", "qwen4-exp", "gemma-small", "gpt-oss", "lfm2"]
FAMILIES = [*HYBRIDS, "qwen2", "qwen3", "qwen3-moe", "llama3", "yarn", "biased", "granite3", "granite3-moe"]
ONLY_ON_THE_CPU = ["inkling", "inkling-plain"]
# The quick suite has one model of each family. The slow suite has their variants.
QUICK_FAMILIES = [
    *("tiny", "moe", "next", "granite", "qwen4-exp", "gemma3", "gemma", "gemma-small", "gpt-oss"),
    *("nemotron", "lfm2-moe", "lfm3", "muse", "inkling", "qwen2", "qwen3", "llama3"),
]
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BACKENDS = [
    pytest.param({}, id="cpu"),
    pytest.param({"backend": "torch", "device": "cpu"}, id="torch"),
    pytest.param({"backend": "torch", "device": "cuda"}, id="cuda", marks=NEEDS_CUDA),
]
# This prompt goes past every window and every indexer's budget.
BASE = np.random.default_rng(0).integers(100, 40000, 330).tolist()
GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": 10, "ignore_eos": True}
ON_DISK = {"keep_seconds": 60}  # Without a hint, a short prompt is not written.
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
    loader = model_class(AutoConfig.from_pretrained(folder))
    return with_ties_by_position(loader.from_pretrained(folder, dtype=torch.float32))


def slow_except(cases, *quick):
    """Marks the cases of a sweep as slow, apart from the ones that represent it in the quick suite."""
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case], marks=() if case in quick else pytest.mark.slow
        )
        for case in cases
    ]
