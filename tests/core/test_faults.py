"""A frozen worker, a request that raises, a stream that nobody reads: none may stall the others."""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import httpx
import pytest

from tests.support import faulty
from tests.support.capped import bystander, capped
from tests.support.servers import Server, cached, wait_until, words
from warmstate.core import watchdog
from warmstate.server.run import DRAIN_SECONDS
from warmstate.system.progress import Stage

TEXT = "/v1/completions"
FLAGS = ["--cache-memory", "64MiB", "--threads", 1]
STATUS_ROUTES = ("/health", "/metrics")
ENDLESS = {"max_tokens": 100_000, "temperature": 0, "logprobs": 20, "stream": True}


def texts(response):
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))["choices"][0]["text"]


def restarts(server):
    return server.cache()["counts"].get("worker_restarts", 0)


@pytest.fixture(scope="module")
def hasty(model):
    with Server(model("tiny"), *FLAGS, "--step-tokens", 16384, program=faulty.program("hasty")) as running:
        yield running


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_and_its_stream_goes_on(hasty):
    request, before = {"prompt": words(50), "max_tokens": 1000, "temperature": 0}, restarts(hasty)
    expected = hasty.post(TEXT, **request)["choices"][0]["text"]
    with (
        capped(hasty),
        bystander(hasty, STATUS_ROUTES),
        ThreadPoolExecutor(50) as pages,
        hasty.http.stream("POST", TEXT, json=request | {"stream": True}) as response,
    ):
        pieces = texts(response)
        text = next(pieces)
        hasty.children[0].suspend()
        polls = [pages.submit(hasty.cache) for _ in range(50)]  # more than the web framework has threads
        assert text + "".join(pieces) == expected
    assert all("tree" in poll.result() for poll in polls)
    assert restarts(hasty) == before + 1 and "made no progress" in hasty.log


@pytest.mark.slow
def test_a_slow_step_is_not_taken_for_a_frozen_one(hasty):
    before, worker = restarts(hasty), hasty.children[0]
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(hasty.complete, words(16000), max_tokens=1)
        deadline = time.monotonic() + 1.5 * faulty.FROZEN_SECONDS
        while time.monotonic() < deadline:  # the one step gets a sixth of the processor
            worker.suspend()
            time.sleep(0.42)
            worker.resume()
            time.sleep(0.08)
        assert not answer.done()
        assert answer.result()["usage"]["completion_tokens"] == 1
    assert restarts(hasty) == before


@pytest.mark.parametrize("progress", [time.monotonic, lambda: 0], ids=["advancing", "stuck"])
def test_a_worker_that_is_alive_but_stuck_counts_as_frozen(monkeypatch, progress):
    monkeypatch.setattr(watchdog, "BEAT_SECONDS", 0.02)
    ours, theirs = Pipe()
    heartbeat, frozen = watchdog.Heartbeat(theirs, Stage("")), threading.Event()
    heartbeat.progress = progress
    threading.Thread(target=heartbeat.run, daemon=True).start()
    watchdog.Watchdog(ours, 0.5, frozen.set)
    assert frozen.wait(1.5) == (progress is not time.monotonic)
    heartbeat.progress = lambda: 0  # so that both threads end
    assert frozen.wait(10)


@pytest.mark.slow
def test_a_stream_that_stays_unread_is_dropped(hasty):
    with hasty.http.stream("POST", TEXT, json={"prompt": words(5), **ENDLESS}) as response:
        wait_until(lambda: "has read nothing" in hasty.log)
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()
    assert "Traceback" not in hasty.log


@pytest.mark.slow
def test_sigterm_ends_a_server_whose_worker_is_frozen(model):
    with (
        Server(model("tiny"), *FLAGS, program=faulty.program("hasty")) as server,
        server.http.stream("POST", TEXT, json={"prompt": words(5), **ENDLESS}) as response,
    ):
        (worker,) = server.children
        worker.suspend()
        server.process.terminate()
        assert "shutting down" in response.read().decode()
        assert server.process.wait(10) == 0
        assert not worker.is_running()


@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_stream_that_nobody_reads(model):
    with (
        Server(model("tiny"), *FLAGS) as server,
        server.http.stream("POST", TEXT, json={"prompt": words(5), **ENDLESS}),
    ):
        server.settle()
        server.process.terminate()
        assert server.process.wait(DRAIN_SECONDS + 5) == 0
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_server_that_cannot_recover_exits_with_an_error(model, tmp_path):
    folder = shutil.copytree(model("tiny"), tmp_path / "model")
    with Server(folder, *FLAGS) as server:
        shutil.rmtree(folder)
        server.children[0].kill()
        assert server.process.wait(30) == 1
        assert server.log.splitlines()[-1].startswith("warmstate: error: the worker cannot be restarted")
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def poisoned(model):
    with Server(model("tiny"), *FLAGS, program=faulty.program("poisoned")) as running:
        yield running


def test_an_unexpected_failure_is_a_500_in_json_and_a_background_one_is_logged(poisoned):
    with capped(poisoned), bystander(poisoned):
        failure = poisoned.http.post(TEXT, json={"prompt": "a", "cache_salt": "route"})
        assert (failure.status_code, failure.json()["error"]["type"]) == (500, "server_error")
        assert f"POST '{TEXT}' failed" in poisoned.log
        poisoned.chat([{"role": "user", "content": "hi"}], cache_salt="prewarm")
        wait_until(lambda: "a prewarm failed" in poisoned.log, 5)


def test_an_exception_fails_its_own_request_and_keeps_the_cache(poisoned):
    poisons = [
        {"prompt": [5, faulty.POISON["forward"], 6]},
        {"prompt": "a", "seed": faulty.POISON["sampler"]},
        {"prompt": "a", "logit_bias": {faulty.POISON["reader"]: 100}},
    ]
    with capped(server := poisoned):
        known, request = words(200), {"prompt": words(50), "max_tokens": 1500, "temperature": 0}
        server.complete(known)
        expected = server.post(TEXT, **request)["choices"][0]["text"]
        with bystander(server), server.http.stream("POST", TEXT, json=request | {"stream": True}) as response:
            pieces = texts(response)
            text = next(pieces)
            for poison in poisons * 4:
                failure = server.http.post(TEXT, json=poison | {"max_tokens": 2})
                assert failure.status_code == 503 and "poisoned" in failure.json()["error"]["message"]
            assert text + "".join(pieces) == expected
        assert cached(server.complete(known)) == 199 and restarts(server) == 0
        assert server.settle()["live_slots"] == 0 and "IndexError: poisoned" in server.log


@pytest.mark.slow
def test_unread_streams_give_up_their_places_and_go_on_when_read(model):
    with Server(model("tiny"), *FLAGS, "--max-running", 4) as server, contextlib.ExitStack() as streams:
        prompts = [words(10) for _ in range(4)]
        with capped(server, extra_bytes=100 << 20):
            responses = [
                streams.enter_context(server.http.stream("POST", TEXT, json={"prompt": prompt, **ENDLESS}))
                for prompt in prompts
            ]
            made = server.settle()["counts"]["computed_tokens"]
            assert made < 4 * 1000
            with bystander(server):
                pieces = texts(responses[0])
                text = "".join(next(pieces) for _ in range(1500))
        assert text == server.complete(prompts[0], max_tokens=1500)["choices"][0]["text"]


@pytest.mark.parametrize("program", ["module", pytest.param("script", marks=pytest.mark.slow)])
def test_nothing_is_imported_from_the_current_folder(model, decoys, program):
    command = {} if program == "module" else {"program": [os.path.join(sys.prefix, "bin", "warmstate")]}
    with contextlib.chdir(decoys), Server(model("tiny"), *FLAGS, **command) as server:
        assert server.complete("Hello", guided_regex="a{50}")["usage"]["completion_tokens"] == 4
        assert len(server.children) == 2  # the worker, and the one that tried the grammar
    assert not (decoys / "imported").exists()


def test_one_keys_figures_do_not_move_with_anothers_work(model):
    flags = [*FLAGS, "--api-key", "one", "--api-key", "two", "--no-prewarm"]
    with Server(model("tiny"), *flags, key="one") as server:
        prompt, other = words(100), {"x-api-key": "two"}
        assert [cached(server.complete(prompt, max_tokens=1)) for _ in range(2)] == [0, 99]
        own = server.settle()
        assert (own["hit_rate"], own["evictable_tokens"], len(own["recent"])) == (99 / 200, 100, 2)
        assert own["checkpoints"] == sum(len(branch["checkpoints"]) for branch in own["tree"]) > 0
        assert own["used_bytes"] == own["kv_bytes"] + own["checkpoint_bytes"] > 0

        theirs = server.http.get("/v1/cache", headers=other).json()
        assert {name for name, value in theirs.items() if value} == {"model", "models", "budget_bytes"}
        server.http.post(TEXT, json={"prompt": words(300), "max_tokens": 1}, headers=other)
        with server.http.stream("POST", TEXT, json={"prompt": "a", **ENDLESS}, headers=other) as response:
            next(pieces := texts(response))
            assert server.cache() == own
            pieces.close()
