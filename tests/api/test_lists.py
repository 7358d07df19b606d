"""The Python API over lists, and its async forms."""

import asyncio
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from io import StringIO

import numpy as np
import pytest
import torch

from tests.support.servers import wait_until, words
from warmstate import ContextLengthError, Engine, RequestError
from warmstate.system import progress

SAMPLED = {"max_tokens": 3, "logprobs": 5, "seed": 1}


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model("tiny"), cache_memory="256MiB", max_model_len=20000, prewarm=False) as running:
        yield running


def computed(engine):
    return engine.cache_info()["counts"].get("computed_tokens", 0)


def answer(completion):
    return completion.tokens, completion.logprobs, completion.text


def tokens(count):
    return random.choices(range(100, 9000), k=count)


def test_200_prompts_compute_their_prefix_once_and_give_the_bits_of_single_calls(engine, model):
    prefix = tokens(300)
    prompts = [[*prefix, 100 + number, *tokens(random.randrange(10))] for number in range(200)]
    random.shuffle(prompts)
    before = computed(engine)
    together = engine.generate(prompts, **SAMPLED)
    own = sum(len(prompt) - 300 + 2 for prompt in prompts)  # a reply's last token never runs
    assert computed(engine) - before == 300 + own
    with Engine(model("tiny"), cache_memory="32MiB", prefix_cache=False) as cold:
        assert [answer(cold.generate(prompt, **SAMPLED)) for prompt in prompts] == list(map(answer, together))


@pytest.mark.parametrize("limits", [{"max_running": 1, "max_queue": 1}, {"max_running": 3, "page_size": 4}])
def test_nested_prefixes_in_any_order_are_each_computed_once(model, limits):
    root = tokens(100)
    groups = [[*root, 100 + number, *tokens(59)] for number in range(4)]
    prompts = [[*group, 100 + number, *tokens(7)] for number in range(6) for group in groups]
    with Engine(model("tiny"), cache_memory="64MiB", **limits) as engine:
        engine.generate(prompts, max_tokens=1)
        assert computed(engine) == 100 + 4 * 60 + 24 * 8


def test_chats_and_texts_come_back_in_order(engine):
    system = {"role": "system", "content": words(200)}
    chats = [[system, {"role": "user", "content": words(20 - number)}] for number in range(12)]
    together = engine.chat([*chats, chats[0]], **SAMPLED)
    assert sum(each.cached_tokens < 200 for each in together) == 1
    assert list(map(answer, together)) == [
        answer(engine.chat(chat, **SAMPLED)) for chat in [*chats, chats[0]]
    ]
    texts = (words(9), words(5))
    assert [each.prompt_tokens for each in engine.generate(iter(texts), max_tokens=1)] == [9, 5]
    timings = together[3].timings
    assert timings.cache_n + timings.prompt_n == together[3].prompt_tokens and timings.prompt_per_second > 0


def test_an_array_is_one_prompt_or_a_list_of_them(engine):
    ids = tokens(6)
    expected = answer(engine.generate(ids, **SAMPLED))
    for array in (np.array, torch.tensor):
        assert answer(engine.generate(array(ids), **SAMPLED)) == expected
        assert list(map(answer, engine.generate(array([ids, ids]), **SAMPLED))) == [expected] * 2


def test_a_bad_item_is_named_before_any_runs(engine):
    before = computed(engine)
    with pytest.raises(ContextLengthError, match="prompt 2: the prompt is too long"):
        engine.generate(["a", "b", [5] * 20000])
    with pytest.raises(RequestError, match=r"conversation 1: messages\[0\].role"):
        engine.chat([[{"role": "user", "content": "a"}], [{"role": "nobody"}]])
    assert computed(engine) == before


def test_lists_from_several_threads_share_a_short_queue(model):
    prompts = [words(8) for _ in range(30)]
    with Engine(model("tiny"), cache_memory="32MiB", max_running=2, max_queue=1) as engine:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda _: engine.generate(prompts, **SAMPLED), range(4)))
        assert all(list(map(answer, each)) == list(map(answer, results[0])) for each in results)


def test_a_list_shows_its_progress_unless_told_not_to(engine, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setattr("warmstate.api.engine.BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", written := StringIO())
    engine.generate("a", max_tokens=1)
    engine.generate(["a", "b"], max_tokens=1, progress=False)
    assert written.getvalue() == ""
    engine.generate(["a", "b"], max_tokens=1)
    assert "2 of 2 prompts" in written.getvalue()


def run(coroutine):
    """On a thread, since another test's library may have left a loop on this one."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def test_the_async_forms_give_the_same_answers(engine):
    prompts, chat = [words(20) for _ in range(70)], [{"role": "user", "content": words(20)}]

    async def ask():
        pieces = [delta.text async for delta in engine.astream(prompts[0], **SAMPLED)]
        return pieces, await asyncio.gather(
            engine.agenerate(prompts, **SAMPLED),
            engine.achat([chat], **SAMPLED),
            engine.achat(chat, **SAMPLED),
            engine.ascore(prompts[0], 2),
            *(engine.agenerate(prompt, **SAMPLED) for prompt in prompts),
        )

    pieces, (listed, (listed_chat,), said, scored, *singles) = run(ask())
    expected = engine.generate(prompts, **SAMPLED)
    assert list(map(answer, listed)) == list(map(answer, singles)) == list(map(answer, expected))
    assert answer(said) == answer(listed_chat) == answer(engine.chat(chat, **SAMPLED))
    assert "".join(pieces) == expected[0].text
    assert scored.prompt_logprobs == engine.score(prompts[0], 2).prompt_logprobs


def test_cancelling_a_task_or_closing_a_stream_stops_the_work(engine):
    def unfinished():
        status = engine.cache_info()
        return status["running"] + status["waiting"]

    async def abandon():
        async with asyncio.TaskGroup() as group:
            task = group.create_task(engine.agenerate([words(5) for _ in range(100)], temperature=0))
            await asyncio.to_thread(wait_until, unfinished)
            task.cancel()
        assert unfinished() == 0
        stream = engine.astream(words(5), temperature=0)
        await anext(stream)
        assert unfinished() == 1
        await stream.aclose()
        assert unfinished() == 0

    run(abandon())
