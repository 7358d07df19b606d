import json
import os
import shutil
import socket
import subprocess

import pytest

from tests.servers import run_cli, words


def truncate(folder):
    os.truncate(folder / "model.safetensors", 100_000)


def change_config(**changes):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("spoil", "flags", "cause"),
    [
        (shutil.rmtree, [], "no such model folder"),
        (change_config(model_type="mixtral"), [], "'mixtral' is not supported"),
        (change_config(intermediate_size=256), [], "the config implies"),
        (truncate, [], "model.safetensors is truncated"),
        (lambda folder: (folder / "config.json").write_text("{"), [], "not valid JSON"),
        (lambda folder: (folder / "tokenizer.json").unlink(), [], "tokenizer"),
        (lambda folder: None, ["--cache-memory", "1KB"], "cannot hold one request"),
        (lambda folder: None, ["--chat-template", "missing.jinja"], "missing.jinja"),
    ],
)
def test_a_model_that_cannot_be_served_gets_one_line(model, tmp_path, spoil, flags, cause):
    folder = shutil.copytree(model("tiny"), tmp_path / "model")
    spoil(folder)
    result = run_cli("serve", folder, "--port", 0, *flags)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and cause in result.stderr


def test_a_busy_port_gets_one_line(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_cli("serve", model("tiny"), "--port", taken.getsockname()[1])
    assert (
        result.returncode == 1 and len(result.stderr.splitlines()) == 1 and "already in use" in result.stderr
    )


def test_the_server_loads_no_torch(server):
    import psutil

    for process in (psutil.Process(server.process.pid), *server.children):
        assert not [each.path for each in process.memory_maps() if "libtorch" in each.path]


def test_verify_passes_every_check(model):
    result = run_cli("verify", model("tiny"))
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.split(":")[0] for line in result.stdout.splitlines()] == [
        f"ok   {name}" for name in ("cached", "batched", "from disk", "drafted", "transformers")
    ]


def test_the_terminal_client_prints_each_turns_reuse(server):
    result = run_cli("chat", "--url", server.url, "--max-tokens", 5, input=f"{words(50)}\n\n{words(5)}\n")
    first, second = (
        int(line.split()[1]) for line in result.stdout.splitlines() if line.startswith("[reused")
    )
    assert first < 10 and second >= 50


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_the_page_shows_the_cache_and_users_text_stays_text(server, tmp_path):
    system = {"role": "system", "content": words(300)}
    server.chat([{"role": "user", "content": words(5)}])
    # More branches than the page draws, begun after the one that all chats share.
    server.complete([[900 + number, 5] for number in range(250)], max_tokens=1)
    for _ in range(2):
        server.chat([system, {"role": "user", "content": words(100)}], user="<img src=x onerror=alert(1)>")
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    quiet += [
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={tmp_path}",
    ]
    command = [
        "chromium",
        "--headless",
        *quiet,
        *["--no-sandbox"] * (os.geteuid() == 0),
        "--virtual-time-budget=1500",
        "--dump-dom",
    ]
    page = subprocess.run([*command, server.url], capture_output=True, text=True, timeout=120).stdout
    assert "&lt;img src=x onerror=alert(1)&gt;" in page and "<img" not in page
    for part in ("</b>hit rate", 'class="checkpoint"', 'title="system at', "diverged in message 1"):
        assert part in page
    assert "http://" not in page and "https://" not in page
