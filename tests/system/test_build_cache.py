"""The build cache saves time, and can never change an answer."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.reuse import copy_kernels
from tests.support.scripts.golden import FIXTURES, PROMPT, REQUEST
from tests.support.servers import WARMSTATE, Server, run_cli, wait_until
from tests.support.weights.sparse import sparse_model
from warmstate import Engine, WarmstateError
from warmstate.backends.cpu.weights import store
from warmstate.system import build_cache
from warmstate.system.files import new_file


@pytest.fixture(scope="module")
def compiled():
    answer(FIXTURES / "models/qwen3_5")


@pytest.fixture
def home(tmp_path, monkeypatch, compiled):
    """Gives the test a home of its own, which starts with the shared home's kernels."""
    copy_kernels(tmp_path / "home")
    monkeypatch.setenv("WARMSTATE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "models/qwen3_5", tmp_path / "model")


def answer(model, **options):
    with Engine(model, cache_memory="8MiB", **options) as engine:
        return engine.generate(PROMPT, **REQUEST).logprobs


def packed(home):
    return sorted(home.glob("weights/*.packed"))


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position % path.stat().st_size)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 0x40]))


def negate_weights(folder):
    """Changes the weights in place, and keeps the file's size and modification time."""
    path = folder / "model.safetensors"
    before, start = path.stat(), 8 + int.from_bytes(path.read_bytes()[:8], "little")
    np.memmap(path, np.uint16, "r+", start)[:] ^= 0x8000
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def empty_weights(folder):
    os.truncate(folder / "model.safetensors", 0)


def test_damaged_packed_weights_are_rebuilt(home, folder, caplog):
    expected, (path,) = answer(folder), packed(home)
    content = path.read_bytes()
    for position in (101, len(content) // 2, -3000, -100, -20, -1):
        flip(path, position)
        assert answer(folder) == expected and path.read_bytes() == content
    for length in (0, 10, len(content) - 1):
        os.truncate(path, length)
        assert answer(folder) == expected and path.read_bytes() == content
    assert sum("damaged; packing them again" in line for line in caplog.messages) == 9


def test_packed_weights_that_change_under_a_running_engine_are_rebuilt(home, folder):
    expected = answer(folder)
    with Engine(folder, cache_memory="8MiB") as engine:
        flip(packed(home)[0], 101)
        assert engine.generate(PROMPT, **REQUEST).logprobs == expected
        os.truncate(packed(home)[0], 0)
        assert engine.generate(PROMPT, **REQUEST).logprobs == expected


def test_damaged_kernel_files_are_compiled_again_and_the_log_counts_them(home, folder):
    expected = answer(folder)
    (cut,), (flipped,), (index,) = (
        home.glob(f"kernels/*/{name}/*/*.{kind}")
        for name, kind in (("gather", "1.nbc"), ("gate", "1.nbc"), ("_run_thread", "nbi"))
    )
    os.truncate(cut, 100)
    os.truncate(index, 10)
    flip(flipped, 1000)
    damaged = flipped.read_bytes()
    with Server(folder) as server:  # Bad code could end a process, so it must not be this one.
        served = server.complete(PROMPT, max_tokens=3)["choices"][0]["logprobs"]["token_logprobs"]
        assert "compiling CPU kernels for this machine (this happens once): 0%, 0 of 3 kernels" in server.log
    assert served == [each.logprob for each in expected]
    assert cut.stat().st_size > 100 and flipped.read_bytes() != damaged


def test_an_engine_compiles_in_silence(home, folder):
    (kernel,) = home.glob("kernels/*/gather")
    shutil.rmtree(kernel)
    program = "import sys, warmstate; warmstate.Engine(sys.argv[1], cache_memory='64MiB').close()"
    result = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "") and list(kernel.glob("*/*.nbc"))


@pytest.mark.parametrize("name", ["models/qwen3_5", "gguf/dense-F16.gguf"])
def test_a_new_mode_or_time_of_the_source_keeps_the_packed_file(home, tmp_path, name):
    source = (shutil.copytree if "models" in name else shutil.copy)(FIXTURES / name, tmp_path / "model")
    expected, (path,) = answer(source), packed(home)
    written = path.stat().st_mtime_ns
    for file in (source, *source.glob("*")):
        file.chmod(0o755)
        file.touch()
    assert answer(source) == expected and packed(home) == [path] and path.stat().st_mtime_ns == written


def test_new_weights_of_the_same_size_and_time_replace_the_packed_file(home, folder, tmp_path):
    before = answer(folder)
    negate_weights(folder)
    after = answer(folder)
    assert len(packed(home)) == 1
    assert before != after == answer(shutil.copytree(folder, tmp_path / "copy"))


def test_a_config_that_reads_the_same_tensors_in_another_order_packs_them_again(home, tmp_path):
    folder = shutil.copytree(FIXTURES / "models/qwen3_next", tmp_path / "next")
    answer(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"linear_num_key_heads": 1, "linear_key_head_dim": 32})
    )
    assert answer(folder) == answer(shutil.copytree(folder, tmp_path / "copy"))


@pytest.mark.parametrize("spoil", [negate_weights, pytest.param(empty_weights, marks=pytest.mark.slow)])
def test_overwriting_the_source_while_serving_is_an_error_and_stores_nothing(home, folder, tmp_path, spoil):
    with Server(folder, "--cache-dir", tmp_path / "disk") as server:
        server.complete(PROMPT[:30], max_tokens=0)
        server.settle()
        stored = sorted((tmp_path / "disk").rglob("*.safetensors"))
        spoil(folder)
        response = server.http.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 0})
    assert response.status_code == 503 and str(folder) in response.text
    assert stored and sorted((tmp_path / "disk").rglob("*.safetensors")) == stored


@pytest.mark.slow
def test_a_start_that_is_killed_while_packing_leaves_nothing(home, tmp_path):
    model = sparse_model(tmp_path / "large", layers=4)
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen([*WARMSTATE, "serve", model, "--port", "0"], stderr=log)
    try:
        wait_until(lambda: "packing weights" in (tmp_path / "log").read_text())
    finally:
        server.kill()
        server.wait()
    assert not list((home / "weights").iterdir())


def test_without_nameless_files_a_partial_one_is_used_and_never_left(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE")
    with new_file(tmp_path / "whole") as file:
        file.write(b"1")
    with pytest.raises(KeyboardInterrupt), new_file(tmp_path / "cut"):
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["whole"]


def test_the_limit_removes_what_was_used_longest_ago(home, folder, tmp_path, monkeypatch):
    models = [shutil.copytree(folder, tmp_path / name) for name in "abc"]
    for model in (models[0], models[1], models[0]):
        answer(model)
    limit = sum(entry.size_bytes for entry in build_cache.entries()) + packed(home)[0].stat().st_size // 2
    monkeypatch.setenv("WARMSTATE_HOME_SIZE", str(limit))
    answer(models[2])
    assert [Path(entry.model).name for entry in build_cache.entries() if entry.model] == ["a", "c"]
    assert sum(entry.size_bytes for entry in build_cache.entries()) <= limit


def test_list_and_prune_leave_running_models_and_other_peoples_files(home, folder):
    answer(FIXTURES / "gguf/dense-F16.gguf")
    (home / "weights/mine.bin").write_text("mine")
    (home / f"weights/{'0' * 32}.partial").touch()
    with Engine(folder, cache_memory="8MiB"):
        listed = run_cli("models", "list").stdout
        assert str(folder) in listed and "dense-F16.gguf" in listed and "compiled kernels" in listed
        assert run_cli("models", "prune").stdout.startswith("freed ")
        assert [entry.model for entry in build_cache.entries()] == [str(folder)]
    assert "\n0 B in" in run_cli("models", "prune").stdout
    assert [path.name for path in home.rglob("*") if path.is_file()] == ["mine.bin"]


@pytest.mark.parametrize("cause", ["the disk has 1000 B free", "WARMSTATE_HOME_SIZE allows", "File exists"])
def test_weights_that_cannot_be_kept_are_packed_only_into_memory_that_is_there(
    home, folder, monkeypatch, caplog, cause
):
    expected = answer(folder)
    shutil.rmtree(home / "weights")
    if "disk" in cause:
        monkeypatch.setattr(store, "free_disk", lambda path: 1000)
    elif "SIZE" in cause:
        monkeypatch.setenv("WARMSTATE_HOME_SIZE", "1KB")
    else:
        (home / "weights").touch()
    assert answer(folder) == expected and cause in caplog.text and not packed(home)
    monkeypatch.setattr(store, "available_memory", lambda: 2000)
    with pytest.raises(WarmstateError, match=f"{cause}.* 1.953 KiB of available memory"):
        answer(folder)
