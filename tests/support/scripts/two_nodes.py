"""These tests run `--ray-address` against two nodes on loopback. They start too many servers for the suite.

pytest tests/support/scripts/two_nodes.py
"""

import subprocess
import time

import psutil
import pytest

from tests.support.ray_nodes import TwoNodes, assert_on_loopback
from tests.support.servers import WARMSTATE, cached, wait_until, words

MEMORY = ["--cache-memory", "128MiB"]


@pytest.fixture(scope="module")
def nodes():
    """The head, which `serve` joins, has no GPU."""
    with TwoNodes() as running:
        yield running


def test_after_a_restart_every_prompt_hits_from_disk(nodes, model, tmp_path):
    flags = [*MEMORY, "--cache-dir", tmp_path]
    prompts = [words(300) for _ in range(8)]
    with nodes.serve(model("tiny"), *flags) as server:
        assert [len(workers) for workers in nodes.workers()] == [1, 1]
        assert_on_loopback([*nodes.processes, psutil.Process(server.process.pid)])
        answers = {prompt: server.complete(prompt)["choices"] for prompt in prompts}
    assert nodes.workers() == [[], []]
    assert {path.parts[-4] for path in tmp_path.glob("*/*/*/end-*")} == {"replica-0", "replica-1"}

    with nodes.serve(model("tiny"), *flags) as server:
        time.sleep(1)  # The replicas send their first reports meanwhile.
        for prompt in sorted(prompts):
            response = server.complete(prompt)
            assert (cached(response), response["choices"]) == (299, answers[prompt])
        assert server.metrics()["warmstate_prompt_tokens_total", "disk"] == 299 * len(prompts)


class TestSmallReplicas:
    @pytest.fixture(scope="class")
    @staticmethod
    def small(nodes, model):
        with nodes.serve(model("tiny"), *MEMORY, "--max-running", 1, "--max-queue", 1) as running:
            yield running

    def test_a_reply_is_prewarmed_on_its_own_replica(self, small):
        def prewarmed():
            return sum(
                each["counts"].get("prewarm_computed_tokens", 0) for each in small.settle()["replicas"]
            )

        for _ in range(4):
            before = prewarmed()
            small.chat([{"role": "user", "content": words(100)}])
            wait_until(lambda before=before: prewarmed() > before, 20)
            assert prewarmed() - before < 100  # Another replica would compute the prompt too.

    def test_full_replicas_pass_requests_on_and_still_answer(self, small):
        def requests():
            return [each["running"] + each["waiting"] for each in small.cache()["replicas"]]

        body = {"prompt": words(2000), "n": 4, "max_tokens": 10_000, "ignore_eos": True, "stream": True}
        with small.http.stream("POST", "/v1/completions", json=body):
            wait_until(lambda: requests() == [2, 2], 20)


def test_each_replica_gets_a_gpu_of_its_own_without_a_device_flag(nodes, model):
    with nodes.serve(model("tiny"), *MEMORY, "--backend", "torch") as server:
        assert sorted(map(len, nodes.workers())) == [0, 2]
        workers = max(nodes.workers(), key=len)
        assert sorted(worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers) == ["0", "1"]
        assert server.complete(words(20))["usage"]["completion_tokens"] == 4


def test_a_start_that_waits_says_so_and_leaves_no_replica_when_stopped(nodes, model, tmp_path):
    command = [*WARMSTATE, "serve", model("tiny"), "--port", "0", *MEMORY, *nodes.flags, "--replicas", "4"]
    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(command, stderr=file, env=nodes.env) as server:
        try:
            wait_until(lambda: any(nodes.workers()), 300)
        finally:
            server.terminate()
    assert server.returncode >= 0, log.read_text()
    assert "waiting for CPUs: the replicas need 4, and 3 are free" in log.read_text()
    wait_until(lambda: not any(nodes.workers()), 10)
