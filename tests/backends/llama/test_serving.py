"""A real server on llama.cpp does all that it does on our own kernels."""

import json
import signal

import jsonschema
import pytest

from tests.backends.llama.models import FOREIGN, HYBRID, MEMORIES
from tests.backends.llama.rig import text
from tests.support.protocols import PROTOCOLS, answer, body_for, fields, tool
from tests.support.scripts.golden import PROMPT
from tests.support.servers import Server, cached, computed, run_cli, words
from warmstate import Engine

FLAGS = ["--backend", "llama", "--threads", 1, "--cache-memory", "64MiB"]
SHORT = fields(mode={"enum": ["a", "b"]}, note={"type": "string", "maxLength": 4})


@pytest.fixture(scope="module")
def server():
    """Our own kernels cannot run this model, so it needs no flag."""
    with Server(FOREIGN, *FLAGS[2:]) as running:
        yield running


def logprobs(response):
    return response["choices"][0]["logprobs"]


def test_the_start_says_which_backend_runs_on_what_and_why(server):
    assert "the llama backend runs on " in server.log
    assert "since our own kernels refuse the file: the GGUF architecture 'falcon-h1'" in server.log


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("streamed", [False, True])
def test_each_protocol_gets_a_call_that_fits_its_schema(server, protocol, streamed):
    body = body_for(protocol, [{"role": "user", "content": "Set it."}], [tool("set", SHORT, strict=True)])
    body["tool_choice"] = {"type": "any"} if protocol == "messages" else "required"
    said = answer(server, protocol, streamed, **body, enable_thinking=False, parallel_tool_calls=False)
    jsonschema.validate(said.calls[0], SHORT)


def test_a_turn_computes_and_copies_only_its_new_tokens_and_says_so(server):
    history = [{"role": "system", "content": words(200)}]
    for turn in range(3):
        history.append({"role": "user", "content": "Go on."})
        before = server.metrics()
        response = server.chat(history, json_schema=SHORT, max_tokens=100)
        history.append(response["choices"][0]["message"])
        jsonschema.validate(json.loads(history[-1]["content"]), SHORT)
        server.settle()
        loaded, saved = (
            server.metrics()[key] - before[key]
            for key in [("warmstate_context_tokens_total", way) for way in ("loaded", "saved")]
        )
        if turn:  # The prewarm has computed the last reply as the template writes it.
            assert computed(response) < 50 and loaded == 0 and 0 < saved < 250
            assert response["warmstate"]["reason"] == "never_seen"
    assert server.cache()["tree"] and server.http.get("/").status_code == 200


def test_a_prompt_is_scored_as_it_would_be_sampled_and_a_seed_repeats(server):
    prompt = text(300)
    sampled = [
        server.complete(prompt, max_tokens=1, temperature=1, seed=7, cache_prompt=False) for _ in range(2)
    ]
    scored = logprobs(server.complete([*prompt, 5], max_tokens=0, echo=True, logprobs=5))
    assert logprobs(sampled[0]) == logprobs(sampled[1]) and len(scored["token_logprobs"]) == 301
    best = [
        max(each.values()) for each in (scored["top_logprobs"][-1], logprobs(sampled[0])["top_logprobs"][0])
    ]
    assert best[0] == pytest.approx(best[1], abs=0.01)


def test_an_image_is_refused_with_the_reason(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    response = server.http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": [image]}]}
    )
    assert response.status_code == 400 and "only text" in response.text


def test_a_crash_costs_a_restart_of_the_core_and_the_stream_goes_on(server):
    request = {"prompt": text(50), "max_tokens": 3000, "ignore_eos": True, "stream": True}
    request["stream_options"] = {"include_usage": True}
    with server.http.stream("POST", "/v1/completions", json=request) as response:
        lines = response.iter_lines()
        next(lines)
        (worker,) = (child for child in server.children if "warmstate.core.worker" in child.cmdline())
        worker.send_signal(signal.SIGABRT)  # A failed check in llama.cpp does this.
        last = [line for line in lines if line.startswith("data: {")][-1]
    assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == 3000
    assert server.cache()["counts"]["worker_restarts"] == 1


def test_after_a_restart_only_new_tokens_are_computed_and_other_kv_types_share_nothing(tmp_path):
    prompt, more = text(2000), text(20)
    with Server(HYBRID, *FLAGS, "--cache-dir", tmp_path) as first:
        first.complete(prompt)
    for flags, reused in (
        (["-ctk", "q8_0", "-ctv", "q8_0"], 0),
        (["--backend", "cpu"], 0),
        (["-np", 1], 1999),
    ):
        with Server(HYBRID, *FLAGS, "--cache-dir", tmp_path, *flags) as later:
            assert cached(later.complete(prompt + more)) == reused


@pytest.mark.parametrize("kind", MEMORIES)
def test_verify_finds_the_same_bits_after_a_restore_from_memory_and_from_disk(kind):
    result = run_cli("verify", MEMORIES[kind], *FLAGS)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("identical to an unbroken run, bit for bit") == 2


def test_a_python_program_gets_the_answer_of_our_own_kernels_and_a_process_of_its_own():
    with Engine(HYBRID, backend="cpu", cache_memory="8MiB") as engine:
        ours = engine.generate(PROMPT, max_tokens=1, temperature=0, logprobs=5)
    with Engine(HYBRID, n_gpu_layers=99, n_cpu_moe=2, tensor_split=[1], cache_memory="8MiB") as engine:
        engine._client._worker.kill()
        theirs = engine.generate(PROMPT, max_tokens=1, temperature=0, logprobs=5)
    assert theirs.tokens == ours.tokens
    assert theirs.logprobs[0].logprob == pytest.approx(ours.logprobs[0].logprob, abs=0.05)


def test_a_model_on_llama_cpp_takes_turns_with_one_of_ours_and_keeps_its_cache(tmp_path):
    flags = ["--max-loaded", 1, "--cache-dir", tmp_path, *FLAGS[2:]]
    with Server(FOREIGN, HYBRID, *flags) as server:
        prompt = text(400)
        answers = [server.complete(prompt, model=str(each)) for each in (FOREIGN, HYBRID, FOREIGN)]
        assert [cached(each) > 350 for each in answers] == [False, False, True]
        assert server.log.count("the llama backend runs") == 2 and "the cpu backend runs" in server.log
