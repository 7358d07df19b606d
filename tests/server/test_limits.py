"""Costly requests, slow clients and foreign pages are answered or refused, and stall nobody."""

import contextlib
import json
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support import FIXTURES, faulty
from tests.support.capped import BYSTANDER_SECONDS, bystander, capped
from tests.support.chats import slow
from tests.support.costly import CHAT, COSTLY, TEXT, encoded, said
from tests.support.servers import Server, wait_until
from warmstate.server.http.bodies import MAX_HELD_BYTES

FLAGS = ["--cache-memory", "64MiB", "--threads", 1]
SPINNING = """
{%- if messages[0].content.startswith('spin') %}
{%- set many = range(99999) | list %}{% for _ in many %}{% for _ in many %}{% endfor %}{% endfor %}
{%- endif %}"""
PADDING = {"ignored": "a" * 100_000}  # This gives a request another worker thread than the bystander's.
QUICK = ["doubling unions", "doubling rules", "short tokens in a prompt", "empty lists", "many tools"]


@pytest.fixture(scope="module")
def plain(model):
    with Server(model("one-head"), *FLAGS, "--max-model-len", 65536) as running:
        yield running


@pytest.fixture(scope="module")
def hasty(model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "spinning.jinja"
    template.write_text(SPINNING + (FIXTURES / "templates/xml_calls.jinja").read_text())
    flags = [*FLAGS, "--chat-template", template]
    with Server(model("tiny"), *flags, program=faulty.program("hasty")) as running:
        yield running


@pytest.mark.parametrize("name", [*QUICK, *slow(*(name for name in COSTLY if name not in QUICK))])
def test_a_costly_request_is_answered_or_refused_and_stalls_nobody(plain, name):
    route, _, cause = COSTLY[name]
    body = encoded(name)
    with capped(plain), bystander(plain):
        response = plain.http.post(route, content=body)
    if cause is None:
        assert response.status_code == 200, response.text
    else:
        assert response.status_code == 400 and cause in response.json()["error"]["message"], response.text


@pytest.mark.parametrize("name", ["a union of itself, forced", "repeats of repeats", "empty lists"])
@pytest.mark.slow
def test_several_at_once_stall_nobody_either(plain, name):
    body = encoded(name)
    with capped(plain), bystander(plain), ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda _: plain.http.post(CHAT, content=body), range(4)))
    assert {response.status_code for response in responses} == {400 if COSTLY[name][2] else 200}


@pytest.mark.slow
def test_preparing_stops_when_the_client_leaves(hasty):
    with capped(hasty), bystander(hasty), pytest.raises(httpx.ReadTimeout):
        hasty.http.post(CHAT, json=said("spin") | PADDING, timeout=0.5)
    on_same_thread = said("hi") | PADDING | {"max_tokens": 1}
    assert hasty.http.post(CHAT, json=on_same_thread, timeout=BYSTANDER_SECONDS).status_code == 200
    hasty.settle()
    assert psutil.Process(hasty.process.pid).cpu_percent(0.5) < 25
    assert "Traceback" not in hasty.log


@pytest.mark.slow
def test_preparing_has_a_deadline(hasty):
    with capped(hasty), bystander(hasty):
        response = hasty.http.post(CHAT, json=said("spin") | PADDING)
    assert response.status_code == 400 and "s to prepare" in response.text


def head(length):
    return f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def connect(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    connection.sendall(data)
    return connection


def has_answer(connection, seconds=0):
    return bool(select.select([connection], [], [], seconds)[0])


def test_half_sent_bodies_have_a_total_cap(model):
    """The server is new, since what earlier requests left in the heap would blur the measurement."""
    half = b" " * (14 << 20)
    with (
        Server(model("one-head"), *FLAGS) as server,
        capped(server, extra_bytes=MAX_HELD_BYTES + (64 << 20)),
        bystander(server),
        contextlib.ExitStack() as stack,
    ):
        stalled = [stack.enter_context(connect(server, head(15 << 20) + half)) for _ in range(40)]
        dropped = stalled[: -(MAX_HELD_BYTES // len(half)) - 1]
        wait_until(lambda: all(map(has_answer, dropped)), 5)
        assert {connection.recv(12) for connection in dropped} == {b"HTTP/1.1 429"}
        whole = json.dumps({"prompt": "a", "max_tokens": 1}).encode() + half
        assert server.http.post(TEXT, content=whole).status_code == 200


@pytest.mark.parametrize("drips", [False, True], ids=["silent", "dripping"])
@pytest.mark.parametrize(
    ("start", "answer"),
    [(head(1000) + b"{", b"HTTP/1.1 408"), (b"POST / HTTP/1.1\r\nX: ", b"")],
    ids=["body", "headers"],
)
@pytest.mark.slow
def test_half_sent_requests_have_a_deadline(hasty, start, answer, drips):
    with capped(hasty, seconds=4 * faulty.SILENCE_SECONDS), bystander(hasty), connect(hasty, start) as client:
        while not has_answer(client, 0.3):
            if drips:
                client.sendall(b" ")
        assert client.recv(12) == answer
    assert "Traceback" not in hasty.log


@pytest.mark.slow
def test_a_body_that_comes_slowly_but_steadily_is_read(hasty):
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
    with connect(hasty, head(len(body))) as client:
        for byte in body:
            time.sleep(1.25 * faulty.SILENCE_SECONDS / len(body))
            client.sendall(bytes([byte]))
        assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("https://example.com", None, 403),
        ("null", None, 403),
        ("http://localhost.example.com", None, 403),
        ("http://192.168.1.9:8000", "192.168.1.5:8000", 403),
        ("http://example.com:8000", "example.com:8000", 403),  # A public name points at this server.
        ("http://[", None, 403),
        ("http://localhost:3000", None, 200),
        ("http://[::1]:3000", None, 200),
        ("http://192.168.1.5:8000", "192.168.1.5:8000", 200),
        ("http://attic.local:8000", "attic.local:8000", 200),
        ("vscode-webview://1a2b", None, 200),
        ("app://obsidian.md", None, 200),
    ],
)
def test_without_a_key_a_foreign_page_gets_403(plain, origin, host, status):
    headers = {"origin": origin} | ({"host": host} if host else {})
    with capped(plain), bystander(plain):
        posted = plain.http.post(TEXT, json={"prompt": "a", "max_tokens": 1}, headers=headers)
        assert posted.status_code == status
        assert plain.http.get("/v1/cache", headers=headers).status_code == status
