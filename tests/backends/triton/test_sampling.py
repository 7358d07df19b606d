"""Compares the device's sampler with the host's."""

import random

import numpy as np
import torch

from tests.backends.triton.interpreter import DEVICE
from warmstate.backends.triton.backend import TritonBackend
from warmstate.core.penalties import History
from warmstate.core.plan import ChunkResult, SamplingRules
from warmstate.core.sampling import Sampling
from warmstate.executor.device_sampler import DeviceSampler, Wanted
from warmstate.executor.sampler import NOTHING_TO_DRAW, sample

VOCABULARY, KNOWN = 9000, 8990
CHOICES = {
    "temperature": [0, 0.3, 1, 1, 2],
    "top_k": [0, 0, -1, 1, 20, 5000, 10**6],
    "top_p": [1, 1, 0, 0.5, 0.95],
    "min_p": [0, 0, 0.1, 1],
    "presence_penalty": [0, 1.5],
    "frequency_penalty": [0, -0.5],
    "repetition_penalty": [1, 1.3],
    "logit_bias": [{}, {5: 9.0, 8995: 100.0, 4100: -100.0}],
    "repeat_last_n": [-1, 10],
    "suppress_tokens": [(), (5, 4101, 8995)],
    "logprobs": [None, 3],
}


def sampled(rows, rules):
    wanted = [
        Wanted(torch.from_numpy(row).to(DEVICE), each, 7, ChunkResult())
        for row, each in zip(rows, rules, strict=True)
    ]
    DeviceSampler(TritonBackend(1, "float32", DEVICE, None), KNOWN).sample(wanted)
    return [each.outcome for each in wanted]


def test_it_draws_what_the_host_draws_under_any_rules():
    generator = np.random.default_rng(0)
    rows = (3 * generator.standard_normal((80, VOCABULARY), np.float32)).round(1)  # These have many ties.
    rules = []
    for seed, row in enumerate(rows):
        sampling = Sampling(seed=seed, **{name: random.choice(values) for name, values in CHOICES.items()})
        history = History(prompt_length=20)
        history.extend(generator.choice(np.argsort(row)[-15:], 40).astype(np.int32))
        allowed = generator.integers(-(2**31), 2**31, 282, np.int32) if seed % 3 == 0 else None
        rules.append(SamplingRules(sampling, history if sampling.has_penalties else None, allowed))
    expected = [[sample(row, each, 7, KNOWN)] for row, each in zip(rows, rules, strict=True)]
    assert [each.samples for each in sampled(rows, rules)] == expected
    assert [sampled(rows[[n]], [rules[n]])[0].samples for n in range(10)] == expected[:10]


def test_a_row_with_nothing_to_draw_fails_alone():
    rows = np.zeros((4, VOCABULARY), np.float32)
    rows[:, 4500] = [np.nan, np.inf, 1, 50]
    rules = [SamplingRules(Sampling(top_p=0.9)) for _ in rows]
    rules[2].allowed = np.zeros(282, np.int32)
    *failed, good = sampled(rows, rules)
    assert [each.error for each in failed] == [NOTHING_TO_DRAW] * 3
    assert good.samples[0].token == 4500
