import numpy as np
import pytest
import torch
import transformers

from warmstate.core.penalties import History
from warmstate.core.plan import SamplingRules
from warmstate.core.sampling import Sampling
from warmstate.executor.device_sampler import DeviceSampler
from warmstate.executor.sampler import SamplingError, sample

LOGITS = np.random.default_rng(0).standard_normal(3000).astype(np.float32) * 4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 4},
        {"top_k": 40},
        {"top_p": 0.7},
        {"min_p": 0.05},
        {"top_k": 20, "top_p": 0.8, "temperature": 2},
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(options):
    scores = torch.tensor(LOGITS[None]) / options.get("temperature", 1)
    for name, warper in (("top_k", "TopK"), ("top_p", "TopP"), ("min_p", "MinP")):
        if name in options:
            scores = getattr(transformers, f"{warper}LogitsWarper")(options[name])(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    rules = SamplingRules(Sampling(seed=7, **options))
    counts = np.bincount(
        [sample(LOGITS, rules, position, 3000).token for position in range(3000)], minlength=3000
    )
    assert not counts[expected == 0].any()
    assert counts[expected > 0.005].all()
    assert np.abs(counts / 3000 - expected).max() < 0.035


@pytest.mark.parametrize("size", [30, 512, 513, 20_000])
def test_the_best_tokens_are_those_of_a_full_sort_with_ties_in_order(size):
    logits = np.random.default_rng(size).standard_normal(size).astype(np.float32).round(1)
    untouched = logits.copy()
    best = np.argsort(-logits[:-5], kind="stable")[:20].tolist()
    greedy = sample(logits, SamplingRules(Sampling(temperature=0, logprobs=20)), 0, size - 5)
    assert (greedy.token, [token for token, _ in greedy.top_logprobs]) == (best[0], best)
    rules = SamplingRules(Sampling(temperature=50, top_k=20, seed=1))
    assert {sample(logits, rules, position, size - 5).token for position in range(300)} == set(best)
    sample(logits, SamplingRules(Sampling(top_p=0.5, seed=1)), 0, size)
    assert np.array_equal(logits, untouched)


def test_penalties_and_bias():
    logits, tokens = np.array([3.0, 2.9, 2.5, 1.0, -1.0], np.float32), np.array([0, 1, 1], np.int32)

    def best(prompt_length=0, **options):
        history = History(prompt_length)
        history.extend(tokens)
        return sample(logits, SamplingRules(Sampling(temperature=0, **options), history), 3, 5).token

    assert best() == 0
    assert best(repetition_penalty=1.3) == best(prompt_length=3, repetition_penalty=1.3) == 2
    assert (best(presence_penalty=0.6), best(prompt_length=3, presence_penalty=0.6)) == (2, 0)
    assert (best(frequency_penalty=-0.2), best(presence_penalty=-0.2)) == (1, 0)
    assert best(logit_bias={4: 5.0}) == 4


def test_penalties_kept_up_to_date_equal_those_counted_afresh_bit_for_bit():
    pick = np.random.default_rng(1)
    tokens = pick.zipf(1.3, 2000).clip(max=2999).astype(np.int32)
    sampling = Sampling(repetition_penalty=1.1, presence_penalty=0.3, frequency_penalty=0.07)
    history, length = History(prompt_length=700), 0
    while length < len(tokens):
        piece = tokens[length : length + pick.choice([0, 1, 1, 90])]
        history.extend(piece)
        length += len(piece)
        expected, scores, seen = LOGITS.copy(), LOGITS.copy(), np.unique(tokens[:length])
        penalty = np.float32(1.1)
        expected[seen] = np.where(LOGITS[seen] > 0, LOGITS[seen] / penalty, LOGITS[seen] * penalty)
        generated, counts = np.unique(tokens[700:length], return_counts=True)
        expected[generated] -= 0.3 + 0.07 * counts
        history.penalise(scores, sampling)
        assert np.array_equal(scores, expected)


def test_padding_rows_are_never_drawn_and_nan_is_an_error():
    assert sample(np.array([0, 1, 9], np.float32), SamplingRules(Sampling(temperature=0)), 0, 2).token == 1
    with pytest.raises(SamplingError):
        sample(np.array([0, np.nan], np.float32), SamplingRules(Sampling()), 0, 2)


@pytest.mark.parametrize("last_n", [0, 5, 30, 100])
def test_penalties_over_a_window_are_those_of_its_tokens_alone(last_n):
    tokens = np.random.default_rng(0).integers(0, 20, 40).astype(np.int32)
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    start = max(0, len(tokens) - last_n)
    whole, window = History(prompt_length=25), History(prompt_length=max(0, 25 - start))
    whole.extend(tokens[:33])
    whole.extend(tokens[33:])
    window.extend(tokens[start:])
    scores, expected = LOGITS.copy(), LOGITS.copy()
    whole.penalise(scores, Sampling(**penalties, repeat_last_n=last_n))
    window.penalise(expected, Sampling(**penalties))
    assert np.array_equal(scores, expected)
    changes = whole.changes(Sampling(**penalties, repeat_last_n=last_n))
    assert all(map(np.array_equal, changes, window.changes(Sampling(**penalties))))


def test_a_device_is_told_to_suppress_tokens_whatever_their_bias():
    sampling = Sampling(logit_bias={3: 100.0, 4: 1.0}, suppress_tokens=[3, 7, 5000])
    draw = DeviceSampler(None, 3000)._describe(SamplingRules(sampling), 0)
    assert draw.changed_tokens.tolist() == [3, 4, 7] and draw.changes[:, 1].tolist() == [-np.inf, 1, -np.inf]
