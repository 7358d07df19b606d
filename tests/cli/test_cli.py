"""Each command runs as a user would run it."""

import json
import os
import re
import shutil
import socket
from functools import partial

import pytest

from tests.support.servers import run_cli, words

slow = partial(pytest.param, marks=pytest.mark.slow)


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
        (truncate, [], "model.safetensors is truncated"),
        (lambda folder: None, ["--chat-template", "missing\x1b[2J.jinja"], r"missing\x1b[2J.jinja"),
        slow(shutil.rmtree, [], "no such model folder"),
        slow(change_config(model_type="mixtral"), [], "'mixtral' is not supported"),
        slow(change_config(intermediate_size=256), [], "the config implies"),
        slow(lambda folder: (folder / "config.json").write_text("{"), [], "not valid JSON"),
        slow(lambda folder: (folder / "tokenizer.json").unlink(), [], "tokenizer"),
        slow(lambda folder: None, ["--cache-memory", "1KB"], "cannot hold one request"),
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


@pytest.mark.slow
def test_verify_passes_every_check(model, tmp_path):
    result = run_cli("verify", model("tiny"), "--cache-dir", tmp_path / "not made yet")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Loading weights" not in result.stderr
    assert [line.split(":")[0] for line in result.stdout.splitlines()] == [
        "skip prediction",
        *(f"ok   {name}" for name in ("cached", "batched", "from disk", "drafted", "transformers")),
    ]


def test_the_terminal_client_prints_reuse_and_speeds_and_obeys_its_commands(server):
    typed = f"{words(50)}\n\n{words(5)}\n /clear \n/etc/hosts {words(5)}\n/exit\n{words(5)}\n"
    result = run_cli("chat", "--url", server.url, "--max-tokens", 5, input=typed)
    found = re.findall(r"\[(?:reused ([1-9]\d*) of )?(\d+) prompt tokens", result.stdout)
    reused, totals = zip(*((int(count or 0), int(total)) for count, total in found), strict=True)
    assert result.returncode == 0 and reused[0] < 10 and reused[1] >= 50 and totals[2] < 50 < totals[0]
    speeds = re.findall(r"computed \d+ at ([\d.]+) tokens/s, generated 5 at ([\d.]+) tokens/s", result.stdout)
    assert len(speeds) == 3 and all(float(each) > 0 for pair in speeds for each in pair)
