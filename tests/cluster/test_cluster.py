import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import islice

import pytest

from tests.support.ray_nodes import assert_on_loopback, workers_of
from tests.support.servers import NO_THINKING, Server, cached, wait_until, words

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="needs the extra `ray`")]
KEY = "cluster-key"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def cluster(model, decoys, folder):
    flags = ["--replicas", 2, "--cache-memory", "128MiB", "--api-key", KEY, "--no-prewarm"]
    with contextlib.chdir(decoys):
        running = Server(model("tiny"), *flags, "--cache-dir", folder, key=KEY)
    with running:
        yield running
        stop(running)


def stop(server):
    if server.process.poll() is None:
        children = server.children
        server.process.terminate()
        assert server.process.wait(60) == 0, server.log
        wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


def converse(server):
    system = {"role": "system", "content": words(300, seed=0)}
    histories, reused = [[system] for _ in range(8)], 0
    for turn in range(4):
        for number, history in enumerate(histories):
            history.append({"role": "user", "content": words(120, seed=100 * turn + number + 1)})
            response = server.chat(history)
            history.append(response["choices"][0]["message"])
            reused += cached(response)
    return reused, histories


def test_replicas_reuse_what_one_server_would_and_share_the_work(cluster, model):
    with Server(model("tiny"), "--cache-memory", "256MiB", "--no-prewarm") as single:
        expected, answers = converse(single)
    reused, histories = converse(cluster)
    assert histories == answers
    assert reused >= 0.95 * expected
    work = [replica["counts"].get("computed_tokens", 0) for replica in cluster.cache()["replicas"]]
    assert len(work) == 2 and min(work) > 0.2 * sum(work)


def test_keys_streams_and_accounts_are_those_of_one_server(cluster):
    assert cluster.http.get("/v1/models", headers={"x-api-key": "wrong"}).status_code == 401
    with cluster.anthropic.messages.stream(
        model="m", max_tokens=5, messages=[{"role": "user", "content": "hi"}]
    ) as stream:
        assert stream.get_final_message().usage.output_tokens == 5
    reply = cluster.complete(words(40))
    status = cluster.http.get("/v1/cache", params={"request": reply["id"]}).json()
    assert max(branch.get("path_end", 0) for branch in status["tree"]) == status["path_tokens"] == 43
    assert reply["timings"]["predicted_per_second"] > 0
    assert "warmstate_cache_bytes" in cluster.http.get("/metrics").text
    assert cluster.http.delete("/v1/cache").json()["used_bytes"] == 0


def test_a_request_that_the_core_refuses_is_no_failure_of_the_replica(cluster):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "This is not JSON"}]
    body = {"messages": messages, "continue_final_message": True, "response_format": {"type": "json_object"}}
    response = cluster.http.post("/v1/chat/completions", json=body | NO_THINKING)
    assert response.status_code == 400 and "does not begin the format" in response.text
    assert "a replica failed" not in cluster.log


def test_a_disconnect_stops_the_replica(cluster):
    body = {"prompt": words(20), "max_tokens": 100_000, "ignore_eos": True, "logprobs": 20, "stream": True}
    with cluster.http.stream("POST", "/v1/completions", json=body) as response:
        next(line for line in response.iter_lines() if line.startswith("data: {"))
    assert cluster.settle()["evictable_tokens"] < 50_000


def test_an_unread_stream_gives_up_its_place_on_the_replica(cluster):
    body = {"prompt": words(20), "max_tokens": 100_000, "ignore_eos": True, "logprobs": 20, "stream": True}
    with cluster.http.stream("POST", "/v1/completions", json=body) as response:
        events = (line for line in response.iter_lines() if line.startswith("data: {"))
        next(events)
        made = cluster.settle()["evictable_tokens"]
        assert sum(1 for _ in islice(events, made + 100)) == made + 100


def test_replicas_import_nothing_from_the_current_folder(cluster, decoys):
    assert not (decoys / "imported").exists()


def test_a_local_ray_listens_only_on_loopback(cluster):
    assert_on_loopback(cluster.children)


def test_killing_a_replica_under_load_loses_no_request_and_no_stored_prompt(cluster):
    def ask(seed):
        messages = [{"role": "user", "content": words(40, seed)}]
        stream = cluster.openai.chat.completions.create(
            model="m",
            messages=messages,
            max_tokens=1500,
            temperature=0,
            stream=True,
            extra_body=NO_THINKING,
            timeout=200,
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    stored = [words(300) for _ in range(6)]
    for prompt in stored:
        cluster.complete(prompt)
    cluster.settle()
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(ask, seed) for seed in range(6)]
        wait_until(lambda: all(replica["running"] for replica in cluster.cache()["replicas"]))
        workers_of(cluster.children)[0].parent().kill()
        assert cluster.chat([{"role": "user", "content": "still there?"}])["usage"]["completion_tokens"] == 8
        assert [len(answer.result().split()) for answer in answers] == [1500] * 6
    wait_until(lambda: len(cluster.cache()["replicas"]) == 2, 120)
    time.sleep(1)  # The new replica sends its first report meanwhile.
    assert [cached(cluster.complete(prompt)) for prompt in stored] == [299] * 6
    assert cluster.metrics()["warmstate_prompt_tokens_total", "disk"] >= 299


def test_a_shutdown_writes_what_is_queued_for_the_folder(cluster, folder):
    """This test comes last, since it stops the server."""
    cluster.complete(words(333))
    stop(cluster)
    assert len(list(folder.glob("replica-[01]/*/*/end-332-*.safetensors"))) == 1
