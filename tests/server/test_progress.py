"""The server reports its work in timings, progress events, log lines and metrics."""

import io
import logging
import random
import re
import socket
import sys

import httpx
import pytest

from tests.support.servers import Server, wait_until, words
from warmstate.system import progress

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
ROUTES = {TEXT: "prompt", CHAT: "messages", "/v1/messages": "messages", "/v1/responses": "input"}


def body_for(route, text):
    return {ROUTES[route]: [{"role": "user", "content": text}] if ROUTES[route] == "messages" else text}


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_tells_its_progress_and_every_response_its_timings(server, route):
    text = words(1500)
    server.post(route, **body_for(route, text), max_tokens=1)
    body = body_for(route, f"{text} {words(1200)}") | {"max_tokens": 6, "ignore_eos": True}
    events = server.events(route, **body, return_progress=True)
    steps = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    (timings,) = [event["timings"] for event in events if "timings" in event]
    total, restored = steps[0]["total"], timings["cache_n"]
    assert restored > 1400 and timings["prompt_n"] == total - restored and timings["predicted_n"] == 6
    assert [step["processed"] for step in steps] == [*range(restored, total, 512), total]
    assert {step["cache"] for step in steps} == {restored}
    times = [step["time_ms"] for step in steps]
    assert times == sorted(times) and times[-1] == pytest.approx(timings["prompt_ms"], abs=1)
    assert timings["prompt_per_second"] == pytest.approx(
        1000 * timings["prompt_n"] / timings["prompt_ms"], 1e-3
    )
    assert timings["predicted_per_token_ms"] == pytest.approx(timings["predicted_ms"] / 5, abs=1e-3)

    assert not any("prompt_progress" in event for event in server.events(route, **body))
    again = server.post(route, **body, return_progress=True)["timings"]
    assert (again["cache_n"], again["prompt_n"], again["predicted_n"]) == (total - 1, 1, 6)


def test_the_vendors_clients_pass_over_progress(server):
    extra = {"model": "any", "extra_body": {"return_progress": True, "timings_per_token": True}}
    messages = [{"role": "user", "content": words(700)}]
    with server.anthropic.messages.stream(messages=messages, max_tokens=3, **extra) as stream:
        assert stream.get_final_message().usage.output_tokens == 3
    with server.openai.responses.stream(input=words(700), max_output_tokens=3, **extra) as stream:
        assert list(stream)[-1].response.usage.output_tokens == 3
    chunks = server.openai.completions.create(
        prompt=words(700), max_tokens=3, temperature=0, stream=True, **extra
    )
    assert [chunk.timings["predicted_n"] for chunk in chunks if chunk.choices[0].text] == [1, 2, 3]


def test_every_request_logs_one_line_and_is_counted(server):
    server.settle()
    mark, before = len(server.log), server.metrics()
    done = server.complete([words(30), words(40)], n=2)
    server.http.post(CHAT, json={"messages": [{"role": "x\n00:00:00 forged \x1b[2J"}]})
    server.http.post(TEXT, content=b"{")
    server.http.get("/missing%0Aforged")
    server.http.post(TEXT, json={"prompt": "a"}, headers={"origin": "https://other.example"})
    server.post("/tokenize", content="a")
    with server.http.stream(
        "POST", TEXT, json={"prompt": words(9), "max_tokens": 19000, "stream": True}
    ) as left:
        next(left.iter_lines())
    wait_until(lambda: "cancelled" in server.log[mark:])
    with socket.create_connection(("127.0.0.1", server.port)) as half:
        half.sendall(b"POST /v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n{")
    wait_until(lambda: server.log[mark:].count("cancelled") == 2)
    status = server.settle()

    expected = [
        rf"{done['id']}: 4 choices; (reused \d+ of )?140 prompt tokens .* "
        r"generated 16 at [\d.]+ tokens/s; .* finished after",
        r"POST /v1/chat/completions: refused after .* 400, messages\[0\].role must be",
        r"POST /v1/completions: refused after .* 400, the request body is not valid JSON",
        r"GET /missing\\nforged: refused after .* 404",
        r"POST /v1/completions: refused after .* 403, a web page",
        r"POST /tokenize: finished after",
        r"cmpl-\w+: .*9 prompt tokens .*; computed \d at [\d.]+ tokens/s; generated \d+.* cancelled after",
        r"POST /v1/messages: cancelled after",
    ]
    lines = server.log[mark:].splitlines()
    assert len(lines) == len(expected) and all(map(re.search, expected, lines)), lines
    assert "\x1b" not in server.log
    after = server.metrics()
    counts = {key[1]: after[key] - before[key] for key in after if key[0] == "warmstate_requests_total"}
    assert counts == {"finished": 2, "refused": 4, "cancelled": 2, "failed": 0}
    for phase in ("prompt", "generation"):
        assert (
            after["warmstate_request_seconds_total", phase] > before["warmstate_request_seconds_total", phase]
        )
    assert [each["outcome"] for each in status["unfinished"][:4]] == ["cancelled"] * 2 + ["refused"] * 2
    assert [(each["id"], each["choice"]) for each in status["recent"][:2]] == [
        (done["id"], 3),
        (done["id"], 2),
    ]
    assert status["active"] == []


def test_a_log_line_leaves_out_what_did_not_happen(server):
    def logged():
        name = server.complete(prompt, cache_salt="log lines", max_tokens=1)["id"]
        return re.sub(r"\d+\.\d+", "X", re.search(rf"{name}: (.*)", server.log)[1])

    prompt = words(30)
    end = "first token after X s; finished after X s"
    assert logged() == f"30 prompt tokens (never seen); computed 30 at X tokens/s; generated 1; {end}"
    reused = "reused 29 of 30 prompt tokens from memory (everything was reused)"
    assert logged() == f"{reused}; computed 1 at X tokens/s; generated 1; {end}"


def test_a_failed_request_is_logged_and_counted(reciter):
    before = reciter.metrics()["warmstate_requests_total", "failed"]
    events = reciter.events(TEXT, prompt=reciter.script("words"), guided_regex="[0-9]+")
    assert "forbids" in events[-1]["error"]["message"]
    assert re.search(r"cmpl-\w+: .*failed after .* 503, .*forbids", reciter.log.splitlines()[-1])
    assert reciter.metrics()["warmstate_requests_total", "failed"] == before + 1


class WatchedServer(Server):
    """Keeps what the port answered before it was ready."""

    early = ()

    def _started(self):
        assert self.process.poll() is None, self.log
        try:
            responses = (
                self.http.post(CHAT, json={"messages": []}),
                self.http.get("/"),
                self.http.get("/health"),
            )
        except httpx.TransportError:
            assert not self.early, "the port closed again"
            return False
        if responses[-1].status_code != 200:
            self.early += (responses,)
        return responses[-1].status_code == 200


def test_the_port_names_the_stage_and_a_long_prefill_logs_its_time_left(model):
    with WatchedServer(model("small"), "--cache-memory", "512MiB", "--log-level", "debug") as server:
        assert len({health.json()["stage"] for _, _, health in server.early}) > 1
        for chat, page, health in server.early:
            assert chat.status_code == page.status_code == health.status_code == 503
            assert (
                chat.json()["error"]["message"].startswith("Loading model: ") and chat.headers["retry-after"]
            )
            assert page.text.startswith("Loading model: ") and page.headers["refresh"]
        assert re.search(r"POST /v1/chat/completions: refused .* 503, Loading model", server.log)
        assert "GET /health: finished" in server.log

        prompt = random.Random(0).choices(range(100, 9000), k=60_000)
        with server.http.stream("POST", TEXT, json={"prompt": prompt, "stream": True}):
            pattern = (
                r"(\S+): prefill at (\d+) of 60000 tokens \(\d+%\), \d+ tokens/s, about \d+ (s|min) left"
            )
            found = wait_until(lambda: re.search(pattern, server.log))
            (running,) = server.cache()["active"]
        assert running["id"] == found[1] and int(found[2]) <= running["timings"]["prompt_n"] < 60_000
        assert "\r" not in server.log


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_bar_writes_whole_lines_to_a_file_and_redraws_on_a_terminal(monkeypatch):
    def written(stream, **options):
        monkeypatch.setattr(sys, "stderr", stream)
        with progress.ProgressBar(total=4, desc="working", unit=" things", leave=False, **options) as bar:
            for _ in range(4):
                bar.update()
        return stream.getvalue()

    assert written(io.StringIO(), delay=1) == ""  # It was over too soon.
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    lines = written(io.StringIO()).split("\n")
    assert [re.sub(r", \S+ left", "", line) for line in lines] == [
        *(f"working: {25 * done}%, {done} of 4 things" for done in range(5)),
        "",
    ]
    assert "\r" in written(Terminal())
    with progress.Stage("starting") as stage:
        assert written(Terminal(), shown=False) == "" and stage.text == "working, 100%"
    assert not logging.getLogger("warmstate.stage").handlers
