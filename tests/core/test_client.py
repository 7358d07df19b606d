"""The core's client keeps enough of each request for a new core to take over, and never holds a core up."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.servers import wait_until, words
from warmstate import Engine, WarmstateError
from warmstate.api.results import Timings
from warmstate.core.engine_core import SEND_SECONDS, may_hold
from warmstate.core.messages import Update
from warmstate.executor.executor import Executor

SCHEMA = {
    "type": "object",
    "properties": {
        "place": {"enum": ["north sea", "south pole"]},
        "note": {"type": "string", "maxLength": 9},
    },
    "required": ["place", "note"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "visit", "parameters": SCHEMA, "strict": True}}
THINKING = {"enable_thinking": True, "thinking_token_budget": 5}
POISON = 7771


@pytest.fixture(scope="module")
def engine(model):
    options = {"cache_memory": "16MiB", "drafts": False, "prewarm": False, "threads": 1, "max_running": 1}
    with Engine(model("tiny"), **options) as running:
        yield running


def crash_when(monkeypatch, condition):
    """Makes the core fail outside the forward pass, where it cannot blame a request and go on."""
    run = Executor.run

    def crashing(executor, plan):
        if any(map(condition, plan.chunks)):
            raise RuntimeError("an injected crash")
        return run(executor, plan)

    monkeypatch.setattr(Executor, "run", crashing)


def restarts(engine):
    return engine.cache_info()["counts"].get("worker_restarts", 0)


def answer_of(completion):
    calls = [(call.name, call.arguments) for call in completion.tool_calls]
    scores = tuple(completion.prompt_logprobs)
    return completion.tokens, completion.logprobs, completion.text, completion.reasoning, calls, scores


@pytest.mark.parametrize(
    "options",
    [
        {
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
            **THINKING,
        },
        {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, **THINKING},
        {"max_tokens": 20, "frequency_penalty": 1, "logit_bias": {500: 9, 501: 9}, "prompt_logprobs": 2},
    ],
    ids=["format", "call", "penalties and scores"],
)
def test_a_reply_goes_on_unchanged_after_crashes_in_its_middle(engine, monkeypatch, options):
    question = [{"role": "user", "content": "Where to?"}]
    options = {"seed": 3, "logprobs": 3, "max_tokens": 150} | options
    expected, before = engine.chat(question, **options), restarts(engine)
    assert len(expected.tokens) > 12
    crashes = [expected.prompt_tokens + len(expected.tokens) - 4, expected.prompt_tokens + 3]
    crash_when(monkeypatch, lambda chunk: crashes[-1:] == [chunk.start] and crashes.pop())
    reply = engine.chat(question, **options)
    assert answer_of(reply) == answer_of(expected) and restarts(engine) == before + 2
    assert reply.timings.predicted_n == len(expected.tokens)


def test_a_request_that_crashes_every_core_fails_and_spares_one_that_waits(engine, monkeypatch):
    expected, before = engine.generate([1, 2, 3], max_tokens=4, seed=0), restarts(engine)

    def is_poisoned(chunk):
        return POISON in chunk.tokens and wait_until(lambda: engine._client.snapshot()["waiting"])

    crash_when(monkeypatch, is_poisoned)
    with ThreadPoolExecutor(1) as pool:
        poisoned = pool.submit(engine.generate, [POISON], max_tokens=4)
        wait_until(lambda: engine._client.snapshot()["running"])
        assert engine.generate([1, 2, 3], max_tokens=4, seed=0).tokens == expected.tokens
    with pytest.raises(WarmstateError, match="the worker failed: an injected crash"):
        poisoned.result()
    assert restarts(engine) == before + 3


def test_the_core_finishes_a_reply_while_the_server_stands_still(server):
    def has_gone_idle():
        used = sum(worker.cpu_times()[:2])
        time.sleep(0.5)
        return sum(worker.cpu_times()[:2]) - used < 0.05

    (worker,) = (child for child in server.children if "warmstate.core.worker" in child.cmdline())
    body = {"prompt": words(5), "max_tokens": 600, "ignore_eos": True, "stream": True}
    started, process = time.monotonic(), psutil.Process(server.process.pid)
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        next(events)
        process.suspend()
        try:
            wait_until(has_gone_idle)
            resumed_after_ms = 1000 * (time.monotonic() - started)
        finally:
            process.resume()
        timings = list(events)[-1]["timings"]
    # The core's own clock shows that its last token came before the server went on.
    assert timings["predicted_n"] == 600 and timings["predicted_ms"] < resumed_after_ms - 400


def test_only_tokens_in_the_middle_of_a_reply_wait_for_a_quick_step():
    first, second = (Update(timings=Timings(predicted_n=count)) for count in (1, 2))
    last = Update(finish_reason="stop", timings=Timings(predicted_n=3))
    assert may_hold([(0, second), (1, second)], SEND_SECONDS / 2)
    assert not may_hold([(0, second)], SEND_SECONDS)
    for updates in ([], [(0, second), (1, first)], [(0, second), (0, last)]):
        assert not may_hold(updates, SEND_SECONDS / 2)
