"""The server withstands bad input, wrong keys, full queues and clients that go away."""

import asyncio
import contextlib
import json
import os
import random
import time

import httpx
import pytest

from tests.support.chats import TOOLS
from tests.support.servers import Server, cached, wait_until, words

HI = [{"role": "user", "content": "hi"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD = [
    (TEXT, "{", "not valid JSON"),
    (TEXT, "[]", "JSON object"),
    (TEXT, {}, "prompt"),
    (TEXT, {"prompt": ""}, "empty"),
    (TEXT, {"prompt": []}, "empty"),
    (TEXT, {"prompt": [49216]}, "out of range"),
    (TEXT, {"prompt": [-1]}, "out of range"),
    (TEXT, {"prompt": [1.5]}, "out of range"),
    (TEXT, {"prompt": "a", "suffix": "b"}, "suffix"),
    (TEXT, {"prompt": "a", "temperature": -1}, "temperature"),
    (TEXT, {"prompt": "a", "max_tokens": -2}, "max_tokens"),
    (TEXT, {"prompt": "a", "n": 17}, "n"),
    (TEXT, {"prompt": "a", "logit_bias": {"99999": 1}}, "logit_bias"),
    (TEXT, '{"prompt": "a", "top_p": NaN}', "top_p"),
    (TEXT, '{"prompt": "a", "top_p": 1e999}', "top_p"),
    (TEXT, '{"prompt": "\\ud800"}', "surrogate"),
    (TEXT, '{"prompt": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "nested"),
    (TEXT, '{"x": ' + "[" * 100_000, "nested"),
    (CHAT, {"messages": []}, "empty"),
    (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "contnet": "a"}]}, "content is missing"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
    (CHAT, {"messages": HI, "continue_final_message": True}, "from the assistant"),
    (CHAT, {"messages": HI, "add_generation_prompt": False}, "add_generation_prompt"),
    (CHAT, {"messages": HI, "min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    (CHAT, {"messages": HI, "thinking_token_budget": -2}, "thinking_token_budget"),
    (CHAT, {"messages": HI, "typical_p": 0.5}, "typical_p"),
    (CHAT, {"messages": HI, "grammar": "root ::= missing"}, "not valid GBNF"),
    (CHAT, {"messages": HI, "guided_regex": "(?=a)"}, "guided_regex"),
    (CHAT, {"messages": HI, "guided_choice": ["a"], "json_schema": {}}, "together"),
    (CHAT, {"messages": HI, "structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
    ("/v1/responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, "send the item itself"),
    ("/v1/messages", {"messages": HI, "tools": [{"type": "browser_toolset_20260801"}]}, "browser_toolset"),
    (CHAT, {"messages": IMAGE}, "image_url"),
    (CHAT, {"messages": HI, "tool_choice": "required"}, "no tools"),
    (CHAT, {"messages": HI, "tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "not in tools"),
    (CHAT, {"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
    (CHAT, {"messages": HI, "cache_control": {"ttl": "a year"}}, "cache_control"),
]


@pytest.mark.parametrize(("path", "body", "cause"), BAD, ids=range(len(BAD)))
def test_bad_input_is_a_400_that_names_the_cause(server, path, body, cause):
    response = server.http.post(path, content=body if isinstance(body, str) else json.dumps(body))
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert cause in response.json()["error"]["message"]


def test_overflow_and_size_limits(server):
    for path, body in (
        (TEXT, {"prompt": [5] * 20000}),
        (CHAT, {"messages": [{"role": "user", "content": words(900_000)}]}),
    ):
        response = server.http.post(path, json=body)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert server.http.post(TEXT, content=b" " * (17 << 20)).status_code == 413
    assert server.http.post(TEXT, content=(b" " * (1 << 20) for _ in range(17))).status_code == 413
    assert (
        "access-control-allow-origin" not in server.http.get("/v1/models", headers={"origin": "null"}).headers
    )


@pytest.fixture(scope="module")
def guarded(model):
    flags = ["--cache-memory", "2MiB", "--max-running", 8, "--max-queue", 60, "--images", "placeholder"]
    flags += ["--threads", 1]
    with Server(
        model("tiny"), *flags, key="one", env={**os.environ, "WARMSTATE_API_KEY": "one, two"}
    ) as running:
        yield running


def test_a_small_budget_lowers_the_context_and_says_so(guarded):
    length = guarded.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert f"max-model-len is lowered to {length}" in guarded.log
    assert guarded.complete([7] * (length - 1))["usage"]["completion_tokens"] == 1


def test_every_route_but_health_needs_a_key_and_keys_share_nothing(guarded):
    with httpx.Client(base_url=guarded.url) as stranger:
        assert stranger.get("/health").status_code == 200
        for path in ("/", "/metrics", "/v1/models", "/v1/cache", "/v1/messages", CHAT, "/missing"):
            assert (
                stranger.get(path).status_code
                == stranger.post(path, headers={"authorization": "Bearer on"}).status_code
                == 401
            )
        assert stranger.get("/", auth=("", "two")).status_code == 200
        prompt, other = words(100), {"authorization": "Bearer two"}
        assert [cached(guarded.complete(prompt)) for _ in range(2)] == [0, 99]
        status = stranger.delete("/v1/cache", headers=other).json()
        assert status["tree"] == status["recent"] == []
        assert cached(stranger.post(TEXT, json={"prompt": prompt}, headers=other).json()) == 0
        assert cached(guarded.complete(prompt)) == 99


def test_with_a_key_any_host_name_will_do(guarded):
    assert guarded.http.get("/v1/cache", headers={"host": "example.com"}).status_code == 200


def test_an_image_can_be_a_placeholder(guarded):
    assert guarded.chat(IMAGE)["usage"]["prompt_tokens"] > guarded.chat(HI)["usage"]["prompt_tokens"]


def test_evictions_are_explained_and_counted(guarded):
    prompt = words(600)
    guarded.complete(prompt)
    guarded.complete(words(7500))
    assert guarded.complete(prompt)["warmstate"]["reason"] == "kv_evicted"
    guarded.complete(long := words(7600))
    assert guarded.complete(long[: len(long) // 2] + " Zebra")["warmstate"]["reason"] == "checkpoint_evicted"
    samples = guarded.metrics()
    for name in (
        ("warmstate_evictions_total", "checkpoint"),
        ("warmstate_skipped_saves_total", "no_slot"),
        ("warmstate_prompt_tokens_total", "computed"),
        ("warmstate_cache_bytes", "kv"),
        ("warmstate_time_to_first_token_seconds_count",),
    ):
        assert samples[name] > 0, name


def test_200_clients_of_which_a_third_leave(guarded):
    system = words(150)
    prompts = [f"{system} {words(10, seed)}" for seed in range(10)]
    expected = [guarded.complete(prompt, max_tokens=30)["choices"][0]["text"] for prompt in prompts]

    async def client(http, number):
        body = {"prompt": prompts[number % 10], "max_tokens": 30, "temperature": 0, "stream": number % 2 == 0}
        if number % 3 == 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(random.Random(number).uniform(0.2, 2)):
                    await http.post(TEXT, json=body | {"max_tokens": 5000})
            return "left"
        response = await http.post(TEXT, json=body)
        if response.status_code == 200:
            chunks = [line.removeprefix("data: ") for line in response.text.splitlines() if "choices" in line]
            assert (
                "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks) == expected[number % 10]
            )
        return response.status_code

    async def crowd():
        options = {
            "headers": {"x-api-key": "one"},
            "timeout": 120,
            "limits": httpx.Limits(max_connections=None),
        }
        async with httpx.AsyncClient(base_url=guarded.url, **options) as http:
            return await asyncio.gather(*(client(http, number) for number in range(200)))

    assert set(asyncio.run(crowd())) == {"left", 200, 429}
    status = guarded.settle()
    assert [
        status[name] for name in ("protected_tokens", "private_tokens", "live_slots", "pinned_checkpoints")
    ] == [0] * 4
    assert "Traceback" not in guarded.log


@pytest.mark.slow
def test_a_long_prefill_sends_keep_alives_and_a_disconnect_keeps_its_work(model):
    prompt = random.Random(0).choices(range(100, 9000), k=60_000)
    with Server(model("small"), "--cache-memory", "512MiB") as server:
        with server.http.stream("POST", TEXT, json={"prompt": prompt, "stream": True}) as response:
            assert next(response.iter_lines()) == ": keep-alive"
        done = server.settle()["counts"]["computed_tokens"]
        assert 0 < done < len(prompt)
        assert cached(server.complete(prompt[: done + 1])) == done

        def first_events(path, count, **body):
            with server.http.stream("POST", path, json=body | {"stream": True}) as response:
                lines = (line for line in response.iter_lines() if line.startswith("data: "))
                return [json.loads(next(lines)[6:]) for _ in range(count)]

        long = [{"role": "user", "content": words(60_000)}]
        assert first_events(CHAT, 2, messages=long)[1]["choices"][0]["delta"] == {}
        assert first_events("/v1/responses", 3, input=long)[2]["type"] == "response.in_progress"
        early = {event["type"]: event for event in first_events("/v1/messages", 3, messages=long)}
        assert set(early) == {"message_start", "ping"}
        assert early["message_start"]["message"]["usage"]["cache_read_input_tokens"] > 0


@pytest.mark.slow
def test_resident_memory_stays_within_the_budget_over_200_turns(model):
    budget, buffers = 48 << 20, 24 << 20
    with Server(model("small"), "--cache-memory", budget, "--step-tokens", 128) as server:
        server.chat([{"role": "user", "content": words(200)}])
        before, pick = server.resident_bytes(), random.Random(0)
        for turn in range(200):
            if turn % 10 == 0:
                history = []
            # Short turns fill the budget with states, and long ones with KV.
            history.append(
                {"role": "user", "content": words(pick.choice([5, 15]) if turn % 80 < 60 else 200)}
            )
            history.append(server.chat(history, max_tokens=2)["choices"][0]["message"])
        assert server.cache()["counts"]["evicted_tokens"] > 0
        assert server.resident_bytes() - before <= 1.15 * budget + buffers
        server.settle()
        used = [sum(child.cpu_times()[:2]) for child in server.children]
        time.sleep(1)
        assert sum(sum(child.cpu_times()[:2]) for child in server.children) - sum(used) < 0.2, (
            "idle threads spin"
        )


@pytest.mark.slow
def test_health_is_back_after_the_worker_dies_and_a_stream_goes_on(model):
    with Server(model("tiny"), "--cache-memory", "64MiB", "--threads", 1) as server:
        request = {"model": "any", "prompt": words(50), "max_tokens": 1500, "temperature": 0}
        expected, text = server.openai.completions.create(**request).choices[0].text, ""
        for number, chunk in enumerate(server.openai.completions.create(**request, stream=True)):
            text += chunk.choices[0].text
            if number == 5:
                server.children[0].kill()
        assert text == expected and server.cache()["counts"]["worker_restarts"] == 1
        server.children[0].kill()  # This time it is idle.
        wait_until(lambda: server.http.get("/health").status_code == 503)
        wait_until(lambda: server.http.get("/health").status_code == 200)
        assert cached(server.complete(request["prompt"])) == 0
