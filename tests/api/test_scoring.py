"""The log-probabilities of prompts, in Python and on Completions."""

import numpy as np
import pytest
import torch

from tests.support.judge import judge_of
from tests.support.servers import cached, words
from warmstate import Engine
from warmstate.errors import ContextLengthError, RequestError

BASE = np.random.default_rng(5).integers(100, 40000, 330).tolist()
# A repeat, other last tokens, a fork twice over, a prefix, an extension, and the shortest.
PROMPTS = [
    BASE[:200],
    BASE[:200],
    [*BASE[:199], 7],
    [*BASE[:130], 8, 9],
    [*BASE[:130], 9, 9],
    BASE[:90],
    BASE,
]
PROMPTS += [BASE[:2], BASE[:1]]


@pytest.mark.parametrize(
    ("name", "options"),
    [("tiny", {}), ("granite", {}), ("qwen3", {}), ("tiny+head", {"backend": "torch", "device": "cpu"})],
)
def test_scores_match_transformers_cold_and_from_hits(model, name, options):
    judge = judge_of(model(name))
    with Engine(model(name), kv_dtype="float32", step_tokens=150, cache_memory="64MiB", **options) as engine:
        results = [engine.score(prompt, logprobs=3) for prompt in PROMPTS]
    assert [results[number].cached_tokens for number in (0, 2, 4)] == [0, 198, 129]
    for prompt, result in zip(PROMPTS, results, strict=True):
        with torch.no_grad():
            rows = judge(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        assert [entry.token for entry in result.prompt_logprobs] == prompt[1:] and not result.tokens
        for row, entry in zip(rows, result.prompt_logprobs, strict=True):
            pairs = [(entry.token, entry.logprob), *entry.top]
            assert len(pairs) == 4 and max(abs(float(row[token]) - value) for token, value in pairs) < 1e-3


@pytest.mark.parametrize("options", [{}, {"page_size": 16, "step_tokens": 37}, {"cache_memory": "300KiB"}])
def test_scores_are_the_same_bits_cached_batched_or_sampled(model, options):
    with Engine(model("tiny"), prefix_cache=False) as engine:
        reply = engine.generate(BASE[:50], max_tokens=6, logprobs=20, temperature=0, ignore_eos=True)
        prompts = [*PROMPTS, [*BASE[:50], *reply.tokens]]
        cold = [engine.score(prompt, logprobs=20).prompt_logprobs for prompt in prompts]
    assert [(a.logprob, a.top, 1) for a in reply.logprobs] == [
        (b.logprob, b.top, b.rank) for b in cold[-1][-6:]
    ]
    with Engine(model("tiny"), **{"cache_memory": "64MiB"} | options) as engine:
        engine.generate(BASE, max_tokens=1)  # its KV is cached, but with no scores
        results = engine.score(prompts, logprobs=20)
    assert [each.prompt_logprobs for each in results] == cold
    assert sum(each.cached_tokens for each in results) > 0


def test_what_is_on_disk_has_no_scores_and_is_computed(model, tmp_path):
    results = []
    for _ in range(2):
        with Engine(model("tiny"), cache_dir=tmp_path, max_model_len=100) as engine:
            results.append(engine.score(BASE[:100]))
            engine.generate(BASE[:99], max_tokens=0)  # This puts the prefix on disk.
            with pytest.raises(ContextLengthError):
                engine.score(BASE[:101])
            with pytest.raises(RequestError, match="empty"):
                engine.score(["a", ""])
            assert engine.score([]) == []
    assert results[0] == results[1] and results[1].cache.explanation == "no scores were cached"


def test_256_prompts_compute_their_shared_prefix_once(server):
    shared = np.random.default_rng(6).integers(100, 40000, 120).tolist()
    prompts = [[*shared, 500 + number // 4, 600 + number % 4] for number in range(256)]
    response = server.complete(prompts, max_tokens=0, echo=True, logprobs=1)
    values = [choice["logprobs"]["token_logprobs"] for choice in response["choices"]]
    assert [choice["index"] for choice in response["choices"]] == list(range(256))
    assert all(each[:120] == values[0][:120] and len(each) == 122 for each in values)
    assert response["usage"]["prompt_tokens"] - cached(response) <= 122 + 255 * 3
    alone = server.complete(prompts[-1], max_tokens=0, echo=True, logprobs=1, cache_salt="alone")
    assert alone["choices"][0]["logprobs"] == response["choices"][-1]["logprobs"]


def test_echo_gives_the_prompt_then_the_reply_whole_or_streamed(server):
    prompt = f"{words(5)} größe 平方 🙂 end"
    request = {"model": "m", "prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 3, "temperature": 0}
    response = server.openai.completions.create(**request)
    text, logprobs = response.choices[0].text, response.choices[0].logprobs
    assert text == prompt + server.complete(prompt, max_tokens=3)["choices"][0]["text"]
    assert len(logprobs.tokens) == response.usage.total_tokens
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    assert all(len(top) in (2, 3) for top in logprobs.top_logprobs[1:])
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)
    chunks = [chunk.choices[0] for chunk in server.openai.completions.create(**request, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == text
    for column in ("token_logprobs", "text_offset"):
        assert [each for chunk in chunks for each in getattr(chunk.logprobs, column)] == getattr(
            logprobs, column
        )
    plain = server.complete(prompt, echo=True, logprobs=None, max_tokens=0, n=2)["choices"]
    assert [(each["text"], each["logprobs"]) for each in plain] == [(prompt, None)] * 2


def test_prompt_logprobs_have_vllms_form(server):
    choice = server.complete(BASE[:9], prompt_logprobs=2, logprobs=None)["choices"][0]
    assert choice["logprobs"] is None and choice["prompt_logprobs"][0] is None
    for token, entry in zip(BASE[1:9], choice["prompt_logprobs"][1:], strict=True):
        own = entry.pop(str(token))
        assert set(own) == {"logprob", "rank", "decoded_token"} and own["rank"] > 2
        assert [each["rank"] for each in entry.values()] == [1, 2]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt_logprobs": 21}, "prompt_logprobs must be"),
        ({"prompt_logprobs": -1, "echo": True, "logprobs": 1}, "prompt_logprobs must be"),
        ({"echo": True, "logprobs": 21}, "logprobs must be"),
        ({"prompt": [[5]] * 257}, "at most 256"),
        ({"prompt": [[5] * 300] * 200, "prompt_logprobs": 20}, "send fewer prompts"),
    ],
)
def test_too_much_is_refused(server, body, cause):
    response = server.http.post("/v1/completions", json={"prompt": "a"} | body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
