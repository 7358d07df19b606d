"""These tests cover a model's own sampling defaults, and the tokens that it suppresses."""

import json

import pytest

from tests.support.scripts.golden import FIXTURES, PROMPT
from tests.support.servers import Server
from tests.support.weights import gguf_files
from tests.support.weights.model_files import copy_with
from warmstate import Engine
from warmstate.core.backend_choice import find_model
from warmstate.core.speculative.oracle import Oracle, future_among
from warmstate.errors import ModelError
from warmstate.frontend.tokenizer_bundle import TokenizerBundle

GGUF = FIXTURES / "gguf/qwen3-BF16.gguf"
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}


def with_generation_config(tmp_path, **values):
    folder = copy_with(tmp_path, "qwen3")
    (folder / "generation_config.json").write_text(json.dumps(values))
    return folder


@pytest.mark.parametrize("source", ["suppress_tokens", "bad_words_ids", "gguf"])
def test_suppressed_tokens_are_never_drawn_even_as_drafts_or_with_a_bias(tmp_path, source):
    with Engine(GGUF, cache_memory="4MiB") as engine:
        banned = sorted(set(engine.generate(PROMPT, **GREEDY).tokens))
        free = engine.generate(PROMPT, **GREEDY, logprobs=5)
        expected = engine.generate(PROMPT, **GREEDY, logit_bias=dict.fromkeys(banned, -100)).tokens
    if source == "gguf":
        model = gguf_files.changed(
            GGUF, tmp_path / "m", **{"tokenizer.ggml.suppress_tokens": [*banned, 9999]}
        )
    else:
        values = banned if source == "suppress_tokens" else [[token] for token in banned]
        model = with_generation_config(tmp_path, **{source: values})
    with Engine(model, cache_memory="4MiB") as engine:
        assert engine.generate(PROMPT, **GREEDY, logit_bias={banned[0]: 100}).tokens == expected
        assert set(banned).isdisjoint(engine.generate(PROMPT, max_tokens=200, seed=1, ignore_eos=True).tokens)
        for guess in (free.tokens, expected):
            engine._client.use_drafter(Oracle(future_among([[*PROMPT, *guess]]), 0))
            drafted = engine.generate(PROMPT, **GREEDY, logprobs=5)
            assert drafted.tokens == expected
    assert drafted.accepted_drafts and drafted.logprobs[0].top == free.logprobs[0].top


@pytest.mark.slow
def test_a_server_suppresses_tokens_within_a_grammar_and_beside_a_logit_bias(tmp_path):
    a, b = map(TokenizerBundle(find_model(GGUF)).tokenizer.single_token, "AB")
    with Server(with_generation_config(tmp_path, suppress_tokens=[a])) as server:
        body = {"prompt": "x", "max_tokens": 4, "logit_bias": {a: 100, b: -100}, "guided_choice": ["A", "B"]}
        assert server.post("/v1/completions", **body)["choices"][0]["text"] == "B"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("begin_suppress_tokens", [5]),
        ("bad_words_ids", [[5, 6]]),
        ("suppress_tokens", ["5"]),
        ("sequence_bias", [[[5], -3.0]]),
        ("no_repeat_ngram_size", 3),
        ("typical_p", 0.9),
        ("num_beams", 4),
        ("top_p", 95),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(ModelError, match=key):
        find_model(with_generation_config(tmp_path, **{key: value}))


def test_values_that_ask_for_nothing_pass(tmp_path):
    values = {"typical_p": 1.0, "num_beams": 1, "begin_suppress_tokens": None, "max_new_tokens": 2048}
    model = find_model(with_generation_config(tmp_path, **values, bad_words_ids=[[1]], eos_token_id=1))
    assert (model.sampling, model.suppressed_tokens) == ({}, [])


def test_a_gguf_files_penalty_is_applied_over_its_window(tmp_path):
    request, replies = GREEDY | {"max_tokens": 30}, []
    for window in (-1, 4):
        keys = {"general.sampling.penalty_repeat": 1.5, "general.sampling.penalty_last_n": window}
        file = gguf_files.changed(GGUF, tmp_path / str(window), **keys)
        assert find_model(file).sampling["top_k"] == 20  # Its family's advice still stands.
        with Engine(file, cache_memory="4MiB") as engine:
            replies.append(engine.generate(PROMPT, **request).tokens)
    with Engine(GGUF, cache_memory="4MiB") as engine:
        assert replies[0] == engine.generate(PROMPT, **request, repetition_penalty=1.5).tokens
        assert len({*replies, engine.generate(PROMPT, **request).tokens}) == 3
