"""`make test-wine` runs these tests of the engine and the server on Windows. They need no torch."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.costly import encoded
from tests.support.scripts.golden import FIXTURES, PROMPT, REQUEST
from tests.support.servers import Server, cached, run_cli, wait_until
from warmstate import Engine, WarmstateError
from warmstate.backends.cpu.weights import store
from warmstate.system import build_cache, files, sockets

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows, or Wine")

MODEL = FIXTURES / "models/qwen3_5"
HELLO = [{"role": "user", "content": "héllo 世界"}]
LONG = {"prompt": PROMPT, "max_tokens": 600, "ignore_eos": True, "temperature": 0}
PRESS_CTRL_C = """
import ctypes, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
kernel32 = ctypes.windll.kernel32
kernel32.FreeConsole()
assert kernel32.AttachConsole(int(sys.argv[1])) and kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
"""


def serve(*flags):
    return Server(MODEL, "--cache-memory", "64MiB", *flags, creationflags=subprocess.CREATE_NO_WINDOW)


def children(server, module):
    return [child for child in server.children if module in child.cmdline()]


def answer(model, **options):
    with Engine(model, **{"cache_memory": "8MiB"} | options) as engine:
        return engine.generate(PROMPT, **REQUEST).logprobs


def text_of(lines):
    return "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines if line.startswith("data: {"))


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("trace") / "trace.jsonl"


@pytest.fixture(scope="module")
def server(trace):
    with serve("--record", trace) as running:
        yield running


def test_streams_side_by_side_equal_whole_replies_and_the_engines(server):
    expected = server.complete(**LONG)["choices"][0]
    with ThreadPoolExecutor(4) as pool:
        streams = list(pool.map(lambda _: server.events("/v1/completions", **LONG), range(4)))
    assert {"".join(each["choices"][0]["text"] for each in events) for events in streams} == {
        expected["text"]
    }
    assert expected["logprobs"]["token_logprobs"][:3] == [each.logprob for each in answer(MODEL)]


def test_a_schema_is_enforced_and_a_costly_grammar_is_refused_and_its_process_ended(server):
    formatted = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
    reply = server.chat(HELLO, response_format=formatted, max_tokens=40)["choices"][0]["message"]
    assert json.loads(reply["content"]) in ("yes", "no")
    assert server.chat(HELLO, guided_regex="ab{2}")["choices"][0]["message"]["content"] == "abb"
    (child,) = children(server, "warmstate.frontend.grammar.process")
    refused = server.http.post("/v1/chat/completions", content=encoded("repeats of repeats"))
    assert refused.status_code == 400 and "to compile" in refused.text, refused.text
    assert not child.is_running()
    assert server.chat(HELLO)["choices"]


def test_a_stream_outlives_its_worker(server):
    expected = server.complete(**LONG)["choices"][0]["text"]
    (worker,) = children(server, "warmstate.core.worker")
    with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as response:
        lines = response.iter_lines()
        first = next(lines)
        worker.kill()
        assert text_of([first, *lines]) == expected


def test_the_terminal_client_and_the_trace_write_utf_8_and_the_trace_replays(server, trace):
    chatted = run_cli(
        "chat", "--port", server.port, "--max-tokens", 40, input="héllo 世界\n", encoding="utf-8"
    )
    expected = server.post("/v1/chat/completions", messages=HELLO, max_tokens=1)["usage"]["prompt_tokens"]
    assert chatted.returncode == 0 and f"{expected} prompt tokens" in chatted.stdout, chatted.stderr
    assert b"\r" not in trace.read_bytes()
    assert run_cli("replay", trace, "--model", MODEL, "--cache-memory", "64MiB").returncode == 0


def test_a_cache_folder_is_locked_and_outlives_a_kill_which_the_worker_does_not(tmp_path):
    folder = tmp_path / "caché 世界"
    with serve("--cache-dir", folder) as first:
        cold = first.complete(PROMPT, cache_control={"type": "ephemeral"})
        first.settle()
        refused = run_cli("serve", MODEL, "--cache-dir", folder, "--port", 0, encoding="utf-8")
        assert refused.returncode == 1 and f"{folder} is in use by another" in refused.stderr
        (worker,) = children(first, "warmstate.core.worker")
        worker.parent().kill()
        worker.wait(30)
    with serve("--cache-dir", folder) as second:
        warm = second.complete(PROMPT)
    assert cached(warm) == len(PROMPT) - 1 and warm["warmstate"]["tier"] == "disk"
    assert warm["choices"] == cold["choices"]
    assert run_cli("cache", "verify", folder).returncode == 0


def test_ctrl_c_drains_flushes_and_exits(tmp_path):
    with serve("--cache-dir", tmp_path) as server:
        (worker,) = children(server, "warmstate.core.worker")
        with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(server.process.pid)], check=True)
            assert '"finish_reason":"length"' in "".join(lines).replace(" ", "")
        assert server.process.wait(60) == 0 and "Traceback" not in server.log, server.log
    assert list(tmp_path.rglob("end-*.safetensors"))
    wait_until(lambda: not psutil.pid_exists(worker.pid))


def test_a_folder_takes_a_quantisation_after_its_drive(tmp_path):
    for name in ("llama-F16.gguf", "llama-Q4_K_M.gguf"):
        shutil.copy(FIXTURES / "gguf" / name, tmp_path)
    assert answer(f"{tmp_path}:Q4_K_M") == answer(tmp_path / "llama-Q4_K_M.gguf") != answer(f"{tmp_path}:F16")


def test_packed_weights_are_replaced_when_the_model_changes_or_they_are_damaged(tmp_path, caplog):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    before = answer(folder)
    weights = folder / "model.safetensors"
    status = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-2000] + bytes(2000))
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = answer(folder)
    assert before != after == answer(shutil.copytree(folder, tmp_path / "copy"))
    (entry,) = (each for each in build_cache.entries() if each.model == str(folder))
    os.truncate(entry.path, 5000)
    assert answer(folder) == after and "damaged" in caplog.text and "in memory" not in caplog.text


def test_weights_that_cannot_be_kept_are_packed_into_memory(tmp_path, monkeypatch, caplog):
    expected = answer(MODEL)
    monkeypatch.setattr(store, "free_disk", lambda path: 1000)
    assert answer(shutil.copytree(MODEL, tmp_path / "model")) == expected and "in memory" in caplog.text


def test_a_budget_that_cannot_be_committed_is_refused_by_name(monkeypatch):
    from warmstate.system import win32

    def stingy(address, size_bytes, kind, protection, allocate=win32.virtual_alloc):
        if kind == win32.MEM_COMMIT and size_bytes > 1 << 30:
            raise OSError(0, "The paging file is too small", None, 1455)
        return allocate(address, size_bytes, kind, protection)

    monkeypatch.setattr(win32, "virtual_alloc", stingy)
    assert answer(MODEL)
    with pytest.raises(WarmstateError, match="paging file is too small.*lower --cache-memory"):
        answer(MODEL, cache_memory="2GiB")


def test_a_file_is_replaced_once_its_reader_lets_go(tmp_path):
    for name in ("new", "old"):
        (tmp_path / name).write_text(name)
    threading.Timer(0.1, (tmp_path / "old").open().close).start()
    files.replace_file(tmp_path / "new", tmp_path / "old")
    assert (tmp_path / "old").read_text() == "new"


def test_a_client_that_leaves_before_it_is_accepted_does_not_close_the_port(monkeypatch):
    accept, failures = asyncio.IocpProactor.accept, [OSError(0, "The network name is gone", None, 64)]

    def failing_once(proactor, listener):
        if not failures:
            return accept(proactor, listener)
        failed = asyncio.get_running_loop().create_future()
        failed.set_exception(failures.pop())
        return failed

    async def greeting():
        listener = socket.create_server(("127.0.0.1", 0))
        server = await asyncio.start_server(lambda _, writer: writer.write(b"hi"), sock=listener)
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        received = await reader.readexactly(2)
        writer.close()
        server.close()
        return received

    monkeypatch.setattr(asyncio.IocpProactor, "accept", failing_once)
    with asyncio.Runner(loop_factory=sockets.new_loop) as runner:
        assert runner.run(greeting()) == b"hi" and not failures
