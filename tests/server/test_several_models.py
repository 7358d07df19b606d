"""One server has several models, loads them on demand, and keeps their caches while they are unloaded."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest

from tests.support.servers import Server, cached, computed, wait_until, words
from warmstate.cli import make_parser
from warmstate.cli.serve import model_settings
from warmstate.errors import WarmstateError
from warmstate.server.app import ADAPTERS, POOLING_ADAPTERS

slow = pytest.mark.slow
MODELS = {"a": "tiny", "b": "qwen3", "c": "granite"}


def write_config(folder, text="", **tables):
    """Each table is a model's path, or that and more lines."""
    for name, table in tables.items():
        path, *lines = table if isinstance(table, tuple) else (table,)
        text += "\n".join([f"\n[models.{name}]", f"model = '{path}'", *lines])
    (folder / "models.toml").write_text(text)
    return f"--config={folder / 'models.toml'}"


def loaded(server):
    return [each["name"] for each in server.http.get("/api/ps").json()["models"]]


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def swapping(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swapping")
    tables = {name: model(kind) for name, kind in MODELS.items()}
    tables["b"] = (tables["b"], "alias = ['second', 'b:2']", "ctx-size = 3000", "n-predict = 3")
    config = write_config(folder, **tables, missing=folder / "missing")
    flags = ["--max-loaded", 1, "--cache-memory", "128MiB", "--cache-dir", folder / "cache"]
    with Server(config, *flags, "--api-key", "one", "--api-key", "two", key="one") as server:
        yield server


def test_a_conversation_outlives_its_models_unloading(swapping):
    messages = [user(words(2500))]
    messages += [
        swapping.chat(messages, model="a", max_tokens=60)["choices"][0]["message"],
        user("And then?"),
    ]
    other = swapping.post("/v1/completions", model="second", prompt="Hello")
    assert (other["model"], other["usage"]["completion_tokens"], loaded(swapping)) == ("b", 3, ["b"])
    warm = swapping.chat(messages, model="a", logprobs=True, top_logprobs=5)
    assert computed(warm) <= 40 and warm["warmstate"]["tier"] == "disk"
    cold = swapping.chat(messages, model="a", logprobs=True, top_logprobs=5, cache_prompt=False)
    assert warm["choices"] == cold["choices"] and cached(cold) == 0

    assert f"{warm['id']} on a: reused" in swapping.log and "unloading a to make room for b" in swapping.log
    metrics = swapping.metrics()
    assert [metrics["warmstate_model_loaded", name] for name in "abc"] == [1, 0, 0]
    samples = swapping.http.get("/metrics").text
    assert f'warmstate_prompt_tokens_total{{model="a",tier="disk"}} {cached(warm)}.0' in samples
    assert metrics["warmstate_disk_written_bytes_total", "a"] > 1 << 19
    status = swapping.http.get("/v1/cache?model=b:2").json()
    assert (status["model"], [each["id"] for each in status["recent"]]) == ("b", [other["id"]])


def test_only_the_given_names_are_served(swapping, model):
    listed = {each["id"]: each["max_model_len"] for each in swapping.http.get("/v1/models").json()["data"]}
    assert list(listed) == ["a", "b", "second", "b:2", "c", "missing"] and listed["second"] == 3000
    for path in (*ADAPTERS, *POOLING_ADAPTERS, "/tokenize", "/api/show"):
        for name in (str(model("qwen2")), None):
            response = swapping.http.post(path, json={"model": name})
            assert response.status_code == 404 and "a, b, second, b:2, c, missing" in response.text
    before = loaded(swapping)
    response = swapping.http.post("/v1/completions", json={"model": "missing", "prompt": "Hello"})
    assert response.status_code == 503 and "no such model folder" in response.text
    assert loaded(swapping) == before


def test_every_route_needs_a_key_and_keeps_the_limits(swapping):
    read = ("/props", "/models", "/api/tags", "/api/ps", "/api/version", "/v1/responses/resp_1")
    posted = (*ADAPTERS, *POOLING_ADAPTERS, "/api/show")
    routes = [*(("GET", path) for path in read), *(("POST", path) for path in (*posted, "/api/pull"))]
    for method, path in routes:
        assert swapping.http.request(method, path, headers={"x-api-key": "wrong"}).status_code == 401, path
    for path in posted:
        response = swapping.http.post(path, content=b"[" * 100 + b"]" * 100 + b" " * 10)
        assert response.status_code == 400, path
        assert swapping.http.post(path, content=b" " * (16 << 20) + b"{}").status_code == 413, path


def test_a_stored_response_is_its_keys_alone(swapping):
    stored = swapping.post("/v1/responses", model="a", input="Hello", max_tokens=2)["id"]
    path, stranger = f"/v1/responses/{stored}", {"x-api-key": "two"}
    body = {"model": "a", "input": "Go on.", "previous_response_id": stored, "max_tokens": 2}
    assert swapping.http.get(path, headers=stranger).status_code == 404
    assert swapping.http.delete(path, headers=stranger).status_code == 404
    assert swapping.http.post("/v1/responses", json=body, headers=stranger).status_code == 400
    assert swapping.http.post("/v1/responses", json=body | {"cache_salt": "other"}).status_code == 400
    assert swapping.post("/v1/responses", **body)["previous_response_id"] == stored
    salted = swapping.post("/v1/responses", model="a", input="Hello", max_tokens=2, cache_salt="s")["id"]
    queries = ("", "?cache_salt=s")
    assert [swapping.http.get(f"/v1/responses/{salted}{each}").status_code for each in queries] == [404, 200]


@slow
def test_thirty_clients_on_three_models_with_room_for_one_get_the_right_answers(swapping):
    def talk(number, **options):
        messages = []
        for turn in range(3):
            messages.append(user(words(40, seed=100 * number + turn)))
            answer = swapping.chat(messages, model="abc"[number % 3], logprobs=True, **options)["choices"][0]
            messages.append(answer["message"])
        return messages, answer["logprobs"]

    with ThreadPoolExecutor(30) as clients:
        together = list(clients.map(talk, range(30)))
    for number in sorted(range(30), key=lambda number: number % 3):
        assert talk(number, cache_prompt=False) == together[number]


@slow
def test_a_model_that_is_never_idle_does_not_starve_another(swapping):
    def keep_busy():
        while not answer.done():
            swapping.complete(words(20), model="a", max_tokens=200)

    with ThreadPoolExecutor(5) as clients:
        answer = clients.submit(lambda: time.sleep(1) or swapping.complete("Hello", model="c"))
        for busy in [clients.submit(keep_busy) for _ in range(4)]:
            busy.result(120)
    assert answer.result()["model"] == "c"


@slow
def test_keep_alive_unloads_and_deleting_the_cache_reaches_unloaded_models(swapping):
    client, prompt = ollama.Client(swapping.url, headers={"x-api-key": "one"}), words(600)
    swapping.complete(prompt, model="a")
    assert client.generate("a", keep_alive=0).done_reason == "unload" and loaded(swapping) == []
    assert client.generate("c", keep_alive="1s").done_reason == "load" and loaded(swapping) == ["c"]
    wait_until(lambda: not swapping.children)
    wait_until(lambda: swapping.resident_bytes() < 300 << 20, 10)
    swapping.http.delete("/v1/cache", headers={"x-api-key": "two"}).raise_for_status()
    assert cached(swapping.complete(prompt, model="a")) > 550
    client.generate("a", keep_alive=0)
    swapping.http.delete("/v1/cache").raise_for_status()
    assert cached(swapping.complete(prompt, model="a")) == 0


@slow
def test_a_lone_model_is_unloaded_when_idle_and_comes_back_under_any_name(model, tmp_path):
    with Server(model("tiny"), "--idle-unload", 1, "--cache-dir", tmp_path) as server:
        prompt = words(600)
        first = server.complete(prompt)
        wait_until(lambda: not server.children)
        assert server.http.get("/health").status_code == 200 and server.cache()["used_bytes"] == 0
        again = server.complete(prompt, model="whatever")
        assert again["choices"] == first["choices"] and cached(again) > 550


@slow
def test_models_run_side_by_side_within_one_budget_and_fail_alone(model, tmp_path):
    """The first two have the same weights, and so the same fingerprint."""
    late = shutil.copytree(model("qwen3"), tmp_path / "late")
    tables = {
        "a": model("tiny"),
        "twin": (model("tiny"), "alias = '*'"),
        "late": (late, "cache-memory = '8MiB'"),
    }
    flags = ["--cache-memory", "64MiB", "--cache-disk", "9MiB", "--cache-dir", tmp_path / "cache"]
    with Server(write_config(tmp_path, **tables), *flags) as server, ThreadPoolExecutor(2) as clients:
        (late / "tokenizer.json").rename(tmp_path / "away")
        assert server.http.post("/v1/completions", json={"model": "late", "prompt": "a"}).status_code == 503
        (tmp_path / "away").rename(late / "tokenizer.json")
        for _ in range(8):
            prompt = words(2000)
            one, other = clients.map(
                lambda name, prompt=prompt: server.complete(prompt, model=name), ("a", "any")
            )
            assert other["model"] == "twin" and one["choices"] == other["choices"]
            time.sleep(0.6)
            assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.safetensors")) < 6 << 20
        os.kill(server.children[0].pid, signal.SIGKILL)
        assert all(server.complete(prompt, model=name)["choices"] == one["choices"] for name in ("a", "twin"))
        wait_until(lambda: server.http.post("/tokenize", json={"model": "late", "prompt": "a"}).is_success)
        statuses = [server.http.get(f"/v1/cache?model={name}").json() for name in tables]
        assert [each["budget_bytes"] >> 20 for each in statuses] == [32, 32, 8]
        assert not any(each["counts"].get("disk_errors") for each in statuses)


@slow
def test_what_earlier_runs_left_on_disk_hits_and_stays_until_its_room_is_needed(model, tmp_path):
    def disk_bytes():
        return sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))

    prompt, flags = words(2000), ["--cache-dir", tmp_path, "--cache-disk", "6MiB", "--cache-memory", "64MiB"]
    for kind in ("qwen2", "tiny"):
        with Server(model(kind), *flags) as server:
            server.complete(prompt)
        if kind == "qwen2":
            (unserved,) = tmp_path.glob("format-1/*")
    names = [str(model(kind)) for kind in ("tiny", "granite")]
    with Server(*names, *flags) as server:
        assert [cached(server.complete(prompt, model=name)) > 1950 for name in names] == [True, False]
        assert unserved.exists()
        for name in names * 8:
            server.complete(words(2000), model=name)
            time.sleep(0.3)
        server.settle()
    assert 4 << 20 < disk_bytes() <= 6 << 20


@slow
def test_requests_that_wait_for_a_load_count_against_the_queue(model):
    name = str(model("tiny"))
    body = {"model": name, "prompt": "Hello", "max_tokens": 1}
    with Server(name, model("qwen3"), "-np", 1, "--max-queue", 1) as server, ThreadPoolExecutor(5) as clients:
        answers = clients.map(lambda _: server.http.post("/v1/completions", json=body).status_code, range(5))
        assert sorted(answers) == [200, 200, 429, 429, 429]


@slow
def test_memory_decides_how_many_stay_loaded(model, tmp_path):
    """Each model asks for a cache of two fifths of the memory, which it never fills."""
    from warmstate.system.sizes import available_memory

    line = f"cache-memory = {(available_memory() - (2 << 30)) * 2 // 5}"
    config = write_config(tmp_path, **{name: (model(kind), line) for name, kind in MODELS.items()})
    with Server(config) as server:
        for name in "abac":
            server.complete("Hello", model=name)
        assert loaded(server) == ["a", "c"]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("[models.a]\nctx-size = 5", [], "in [models.a], model is missing"),
        ("[models.a]\nmodel = 'm'\nport = 1", [], "port is not one model's flag"),
        ("[models.a]\nmodel = 'm'\ntemprature = 1", [], "did you mean temperature"),
        ("[models.a]\nmodel = 'm'\nthreads = 'two'", [], "in [models.a], threads: 'two' is not"),
        ("[models.a]\nmodel = 'm'\ntop-p = 2", [], "in [models.a], --top-p must be"),
        ("[models.qwen3.5]\nmodel = 'm'", [], "needs quotes"),
        ("[[models]]\nmodel = 'm'", [], "a table for each model"),
        (
            "[models.a]\nmodel = 'm'\n[models.b]\nmodel = 'm'\nalias = 'a:latest'",
            [],
            "two models have the name a",
        ),
        ("", ["one", "--alias", "a", "two"], "--alias names one model"),
        ("", ["one", "two", "--replicas", "2"], "--replicas serves one model"),
    ],
)
def test_a_wrong_list_of_models_gets_one_line(tmp_path, capsys, text, flags, cause):
    with pytest.raises((SystemExit, WarmstateError)) as refusal:
        arguments = make_parser().parse_args(["serve", *flags, write_config(tmp_path, text), "--port", "0"])
        arguments.run(arguments)
    message = capsys.readouterr().err or str(refusal.value)
    assert len(message.splitlines()) == 1 and cause in message


def test_a_table_overrides_the_shared_flags_for_its_model_alone(tmp_path):
    shared = "preserve-thinking = true\nctx-size = 900\nidle-unload = '5m'"
    config = write_config(tmp_path, shared, a=("m", "preserve_thinking = false", "temp = 0.5"), b="n")
    arguments = make_parser().parse_args(["serve", config, "--temp", "0.1"])
    found = [
        (each.source, each.options.preserve_thinking, each.defaults.sampling["temperature"])
        for each in model_settings(arguments, [], progress=False)
    ]
    assert found == [("m", False, 0.5), ("n", True, 0.1)]
    chosen = model_settings(arguments, ["b", "other"], progress=False)
    assert [(each.source, each.options.max_model_len, each.idle_seconds) for each in chosen] == [
        ("n", 900, 300),
        ("other", 900, 300),
    ]
