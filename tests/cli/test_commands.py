"""`run`, `list`, `ps` and `launch` work as a user would run them."""

import json
import os
import shutil
import sys
import tomllib

import pytest

from tests.support import FIXTURES
from tests.support.servers import free_port, run_cli, words

AGENT = f"""#!{sys.executable}
import json, os, sys
files = [open(each).read() for each in sys.argv[1:] if os.path.isfile(each)]
print(json.dumps([sys.argv[1:], dict(os.environ), files]))
sys.exit(7)
"""


@pytest.mark.slow
def test_run_chats_and_leaves_its_cache_on_disk(model, tmp_path):
    flags, text = ["--cache-dir", tmp_path, "--max-tokens", 4, "--ctx-size", 600], words(400)
    result = run_cli("run", model("tiny"), *flags, input=f"{text}\n{words(300)}\n/clear\nHello\n")
    assert result.returncode == 0 and result.stdout.count("generated 4") == 2
    assert "The context is full. /clear" in result.stderr
    result = run_cli("run", model("tiny"), text, *flags, "--max-tokens", 500)
    assert result.returncode == 0 and "[reused 4" in result.stdout and "The reply was cut" in result.stdout


def test_list_shows_what_can_be_served_under_the_names_that_serve_takes(tmp_path):
    def snapshot(repository):
        folder = tmp_path / "hub" / f"models--own--{repository}" / "snapshots" / "abc"
        folder.mkdir(parents=True)
        return folder

    shutil.copytree(FIXTURES / "models/qwen3", snapshot("plain"), dirs_exist_ok=True)
    shutil.copy(FIXTURES / "models/qwen3/config.json", snapshot("no-weights"))
    files = snapshot("files")
    shutil.copy(FIXTURES / "gguf/llama-Q4_K_M.gguf", files)
    (files / "broken-Q8_0.gguf").write_text("GGUF")
    manifest = tmp_path / "ollama/manifests/registry.ollama.ai/library/small/1b"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(
        json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "a:1"}]})
    )
    (tmp_path / "ollama/blobs").mkdir()
    shutil.copy(FIXTURES / "gguf/qwen3-BF16.gguf", tmp_path / "ollama/blobs/a-1")
    result = run_cli(
        "list",
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "OLLAMA_MODELS": str(tmp_path / "ollama")},
    )
    names = [line.split()[0] for line in result.stdout.splitlines()]
    assert names == ["NAME", "own/files:Q4_K_M", "own/plain", "ollama:small:1b"]
    assert "1 more cannot be served" in result.stderr


def test_clients_share_a_config_in_which_the_port_is_0(server, tmp_path):
    (tmp_path / "shared.toml").write_text("port = 0\nmax-tokens = 2\n[models.a]\nmodel = 'm'\nctx-size = 9")
    config = f"--config={tmp_path / 'shared.toml'}"
    assert "generated 2" in run_cli("chat", config, "--url", server.url, input="Hello\n").stdout
    proxied = os.environ | {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
    _, row = run_cli("ps", config, "--port", server.port, env=proxied).stdout.splitlines()
    assert row.startswith(server.cache()["model"]) and " 20000 " in row
    assert "give --port or --url" in run_cli("chat", config).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for an agent is a script")
@pytest.mark.parametrize("agent", ["claude", "codex", "opencode", "pi"])
def test_launch_tells_an_agent_the_address_and_context_and_writes_nothing_at_home(server, tmp_path, agent):
    (tmp_path / "home").mkdir()
    (tmp_path / agent).write_text(AGENT)
    (tmp_path / agent).chmod(0o755)
    variables = os.environ | {"PATH": str(tmp_path), "HOME": str(tmp_path / "home")}
    result = run_cli(
        "launch", agent, "--port", server.port, "--api-key", "secret", "--", "-p", "--port=1", env=variables
    )
    arguments, environment, files = json.loads(result.stdout)
    assert result.returncode == 7 and arguments[-2:] == ["-p", "--port=1"] and "secret" not in str(arguments)
    told = str([arguments, environment.items() - variables.items(), files])
    assert all(each in told for each in (server.url, "20000", "secret")) and not os.listdir(tmp_path / "home")
    if agent == "codex":
        assert tomllib.loads("\n".join(arguments[1:-2:2]))["model_context_window"] == 20000
