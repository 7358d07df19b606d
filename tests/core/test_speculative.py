"""Speculative decoding changes no bit of an answer and no cache hit, whoever proposes the drafts."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.scheduling.fake_executor import true_continuation
from tests.support.scheduling.rig import Rig
from warmstate import Engine
from warmstate.cache.tokens import TokenList
from warmstate.core.speculative.drafter import Draftee, Drafter
from warmstate.core.speculative.lookup import continuation
from warmstate.core.speculative.oracle import Oracle, future_among

ERROR_RATES = {"right": 0, "wrong": 1, "random": 0.2}
PROMPTS = np.random.default_rng(3).integers(100, 40000, (6, 45)).tolist()
SCHEMA = {
    "type": "object",
    "properties": {"the name of the place": {"enum": ["north sea", "south pole"]}, "n": {"type": "boolean"}},
    "required": ["the name of the place", "n"],
    "additionalProperties": False,
}
JSON = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
QUESTION = [{"role": "user", "content": "Where is it?"}]


def same_answer(one, other):
    return (one.tokens, one.logprobs, one.text, one.finish_reason) == (
        other.tokens, other.logprobs, other.text, other.finish_reason
    )  # fmt: skip


def requests(engine):
    """Each reply must be known before it can be drafted, and the stop string is taken from one."""
    common = {"logprobs": 20, "max_tokens": 40, "seed": 1, "ignore_eos": True}
    few = dict.fromkeys(range(500, 504), 30)
    stop = engine.generate(PROMPTS[3], **common, temperature=0, cache_salt="elsewhere").text[90:99]
    return [
        common | {"temperature": 0},
        common | {"temperature": 1.3, "top_p": 0.9},
        common | {"logit_bias": few, "frequency_penalty": 0.7, "repetition_penalty": 1.1},
        common | {"temperature": 0, "stop": stop},
        common | {"temperature": 0.5, "top_k": 5, "max_tokens": 9},
        common | {"logit_bias": few, "stop_token_ids": [500], "min_tokens": 11},
    ]


def two_turns(engine, options, at_once=1):
    def converse(number):
        first = engine.generate(PROMPTS[number], **options[number])
        history = [*PROMPTS[number], *first.tokens, 7]
        return first, engine.generate(history, **options[number] | {"max_tokens": 3, "min_tokens": 0})

    engine.clear_cache()
    with ThreadPoolExecutor(at_once) as pool:
        return [reply for pair in pool.map(converse, range(len(PROMPTS))) for reply in pair]


def oracle(kind, replies):
    texts = [prompt + list(reply.tokens) for prompt, reply in zip(PROMPTS, replies[::2], strict=True)]
    return Oracle(future_among(texts), ERROR_RATES[kind])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tiny", {}),
        ("tiny", {"page_size": 16, "quantize": "int4"}),
        ("moe", {"page_size": 3}),
    ],
)
def test_answers_and_hits_are_the_same_with_any_proposer(model, name, options):
    with Engine(model(name), drafts=False, cache_memory="64MiB", **options) as engine:
        asked = requests(engine)
        plain = two_turns(engine, asked)
        assert not any(reply.accepted_drafts or reply.rejected_drafts for reply in plain)
        assert plain[6].stop_string and plain[10].finish_reason == "stop"
        for kind, at_once in (("right", 1), ("wrong", 3), ("random", 1), ("random", 6)):
            engine._client.use_drafter(oracle(kind, plain))
            drafted = two_turns(engine, asked, at_once)
            assert drafted == plain  # which compares the cache reports too
            assert any(reply.accepted_drafts for reply in drafted) == (kind != "wrong")
            assert any(reply.rejected_drafts for reply in drafted) or kind == "right"


def test_drafts_survive_preemption(model):
    options = {"logprobs": 20, "max_tokens": 150, "seed": 1, "ignore_eos": True, "frequency_penalty": 0.5}
    # Each sequence takes 58 kB of state and, by its end, 100 kB of KV. So five can begin, and two can end.
    with Engine(model("tiny"), drafts=False, kv_dtype="float32", cache_memory="440kB") as engine:
        plain = two_turns(engine, [options] * 6)
        engine._client.use_drafter(oracle("random", plain))
        drafted = two_turns(engine, [options] * 6, at_once=6)
        assert engine.cache_info()["counts"].get("preemptions")
    assert all(map(same_answer, drafted, plain)) and sum(reply.accepted_drafts for reply in drafted) > 100


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", "granite", "qwen4-exp", "gemma-small"])
def test_the_torch_backend_rolls_its_state_back(model, name):
    options = [{"logprobs": 5, "max_tokens": 20, "temperature": 0, "ignore_eos": True}] * 6
    with Engine(model(name), drafts=False, backend="torch", device="cpu", kv_dtype="float32") as engine:
        plain = two_turns(engine, options, at_once=6)
        engine._client.use_drafter(oracle("random", plain))
        drafted = two_turns(engine, options, at_once=6)
    assert sum(reply.accepted_drafts for reply in drafted) > 20
    for one, other in zip(plain, drafted, strict=True):
        assert (one.tokens, one.cached_tokens) == (other.tokens, other.cached_tokens)
        assert (
            max(abs(a.logprob - b.logprob) for a, b in zip(one.logprobs, other.logprobs, strict=True)) < 1e-3
        )


def test_a_grammar_proposes_its_forced_text_and_masks_every_draft(model):
    options = {"response_format": JSON, "logprobs": 20, "seed": 5, "max_tokens": 80}
    options |= {"enable_thinking": True, "thinking_token_budget": 6}
    with Engine(model("tiny")) as engine:
        own = engine.chat(QUESTION, **options)
        engine._client.use_drafter(None)
        plain = engine.chat(QUESTION, **options)
        assert same_answer(own, plain) and own.accepted_drafts >= 7 and plain.finish_reason == "stop"
        for rate in ERROR_RATES.values():
            engine._client.use_drafter(
                Oracle(lambda tokens: plain.tokens[len(tokens) - plain.prompt_tokens :], rate)
            )
            assert same_answer(engine.chat(QUESTION, **options), plain)


@pytest.mark.parametrize("page_size", [1, 2, 16])
@pytest.mark.parametrize("state", [0, 8000])
def test_a_drafted_reply_leaves_the_same_checkpoints(page_size, state):
    prompt = [1, 2, 3] * 10
    whole = prompt + true_continuation(prompt, 700)

    def hits(drafter):
        rig = Rig(page_size=page_size, state=state, drafter=drafter)
        request = rig.ask(prompt, reply=700, call_opener=tuple(whole[100:104]))
        assert bool(request.accepted_tokens) == bool(drafter)
        return [rig.cache.peek([*whole[:length], 99]).restored for length in range(1, len(whole))]

    assert hits(Oracle(future_among([whole]), 0.05)) == hits(None)


def test_usage_the_log_and_the_metrics_count_drafts(server):
    def metric(outcome):
        line = re.search(
            rf'draft_tokens_total{{outcome="{outcome}"}} (\S+)', server.http.get("/metrics").text
        )
        return float(line[1])

    before = [metric("accepted"), metric("rejected")]
    response = server.complete([900] * 40, max_tokens=60, logit_bias={"900": 100}, stop=[], stop_token_ids=[])
    details = response["usage"]["completion_tokens_details"]
    accepted, rejected = details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]
    assert response["usage"]["completion_tokens"] == 60 and accepted > 0 and rejected == 0
    assert [metric("accepted") - before[0], metric("rejected") - before[1]] == [accepted, 0]
    assert re.search(rf"{response['id']}: .* accepted {accepted} of {accepted} draft tokens", server.log)


def guesses(tokens, count):
    return [
        token for (token, _), _ in zip(continuation(np.array(tokens, np.int32)), range(count), strict=False)
    ]


def test_lookup_follows_the_longest_match_then_the_most_votes():
    assert guesses([1, 2, 3, 4, 5, 9, 3, 6, 1, 2, 3], 3) == [4, 5, 9]
    assert guesses([7, 1, 8, 7, 1, 9, 7, 2, 5, 7], 1) == [1]
    assert guesses([1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]
    assert guesses([1, 2, 3], 1) == guesses([4], 1) == []


def drafts_per_step(texts, row_cost, drafter=None):
    """Plays texts from their 200th token, on a machine where a row adds so much to a lone step."""
    drafter, pick, counts = drafter or Drafter(), random.Random(0), []
    lists = [TokenList(text[:200]) for text in texts]
    while max(map(len, lists)) < len(texts[0]) - 32:
        proposals = drafter.propose([Draftee(tokens, 31) for tokens in lists])
        counts.append(sum(len(each.tokens) for each in proposals))
        seconds = (1 + row_cost * (len(texts) - 1 + counts[-1])) * pick.uniform(1, 1.2)
        drafter.timing.record_forward(counts[-1], seconds, None)
        for text, tokens, proposal in zip(texts, lists, proposals, strict=True):
            for draft in (*proposal.tokens, None):
                tokens.extend([text[len(tokens)]])
                if draft != tokens.ids[-1]:
                    break
    return np.mean(counts[len(counts) // 2 :])


def test_the_number_of_drafts_follows_acceptance_and_cost():
    def edited_copies():
        base = random.sample(range(10_000), 150)
        return [token if random.random() < 0.93 else random.randrange(10_000) for token in base * 20]

    prose = random.choices(range(300), k=1500)
    assert drafts_per_step([prose], row_cost=0.1) < 0.05
    cheap, dear, prohibitive = (drafts_per_step([edited_copies()], cost) for cost in (0.01, 0.3, 1.0))
    assert cheap > 2 * dear > 2 and prohibitive < 0.5
    assert drafts_per_step([edited_copies() for _ in range(16)], row_cost=0.3) < 0.5
