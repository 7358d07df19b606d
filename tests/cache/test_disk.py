"""The disk tier must survive restarts, damage and kills, and keep within its limit."""

import contextlib
import logging
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from safetensors import safe_open

from tests.support import FIXTURES, faulty
from tests.support.scripts.kills import kill_while_writing
from tests.support.servers import Server, cached, run_cli, wait_until, words
from warmstate import Engine
from warmstate.cache.disk.files import Content, read_file, write_file
from warmstate.cache.disk.folder import CacheFolder, delete_files
from warmstate.cache.tokens import PrefixHasher, as_ids
from warmstate.errors import StorageError

FIXTURE = FIXTURES / "cache-v1"
GREEDY = {"max_tokens": 3, "temperature": 0, "logprobs": 5}
PROMPT = random.Random(0).choices(range(100, 40000), k=700)


def ask(folder, disk, prompt=PROMPT, salt=None, **options):
    with Engine(folder, cache_dir=disk, cache_memory="16MiB", **options) as engine:
        return engine.generate(prompt, cache_salt=salt, **GREEDY)


def folder_bytes(disk):
    return sum(path.stat().st_blocks * 512 for path in disk.rglob("*"))


def test_a_folder_is_private_and_has_one_writer_at_a_time(model, tmp_path):
    ask(model("tiny"), tmp_path)
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    with contextlib.closing(CacheFolder(tmp_path)), pytest.raises(StorageError, match="in use by another"):
        ask(model("tiny"), tmp_path)


@pytest.mark.slow
def test_a_prompt_survives_kill_9_and_the_worker_does_not(model, tmp_path):
    prompt = [{"role": "user", "content": words(3000)}]
    flags = ["--cache-dir", tmp_path, "--cache-memory", "64MiB"]
    with Server(model("tiny"), *flags) as first:
        cold = first.chat(prompt, logprobs=True, top_logprobs=5)
        refused = run_cli("serve", model("tiny"), *flags, "--port", 0)
        assert (
            refused.returncode == 1
            and refused.stderr.count("\n") == 1
            and "in use by another" in refused.stderr
        )
        first.settle()
        (worker,) = first.children
        first.process.kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            wait_until(lambda: worker.status() == "zombie", 10)
    with Server(model("tiny"), *flags) as second:
        assert cached(second.chat(prompt, cache_salt="other")) == 0
        warm = second.chat(prompt, logprobs=True, top_logprobs=5)
        assert (
            cached(warm) >= 3000
            and warm["warmstate"]["tier"] == "disk"
            and warm["choices"] == cold["choices"]
        )


@pytest.mark.slow
def test_sigterm_drains_and_flushes(model, tmp_path):
    server = Server(model("tiny"), "--cache-dir", tmp_path, program=faulty.program("patient"))
    with server, ThreadPoolExecutor() as pool:
        answer = pool.submit(server.complete, PROMPT, max_tokens=2000, logprobs=None)
        wait_until(lambda: server.cache()["running"])
        server.process.terminate()
        assert answer.result()["usage"]["completion_tokens"] == 2000
        assert server.process.wait(30) == 0
    assert max(name.length for name, _ in CacheFolder(tmp_path, lock=False).listing()) == 700 + 1999


@pytest.mark.parametrize("name", ["tiny", "granite", "qwen3"])
def test_an_entry_is_used_only_where_it_gives_the_same_bits(model, tmp_path, name):
    disk, copy = tmp_path / "disk", shutil.copytree(model(name), tmp_path / "copy")
    cold, warm = ask(model(name), disk), ask(copy, disk, page_size=3)
    assert (warm.cached_tokens, warm.cache.tier, warm.logprobs) == (699, "disk", cold.logprobs)
    for options in ({"kv_dtype": "float32"}, {"quantize": "int8"}, {"backend": "torch"}, {"salt": "x"}):
        assert ask(copy, disk, **options).cached_tokens == 0
    with (copy / "model.safetensors").open("r+b") as weights:
        weights.seek(-2, os.SEEK_END)
        weights.write(b"\x01\x3f")
    assert ask(copy, disk).cached_tokens == 0


@pytest.mark.parametrize("kind", ["kv-256", "end-699"])
@pytest.mark.parametrize("damage", ["flip header", "flip body", "cut", "remove"])
def test_a_damaged_file_is_a_miss_and_one_log_line(model, tmp_path, caplog, kind, damage):
    cold = ask(model("tiny"), tmp_path)
    (path,) = tmp_path.rglob(f"{kind}-*")
    with Engine(model("tiny"), cache_dir=tmp_path, cache_memory="16MiB") as engine:
        content = bytearray(path.read_bytes())
        content[60 if damage == "flip header" else -9] ^= 4
        path.unlink() if damage == "remove" else path.write_bytes(
            content[:900] if damage == "cut" else content
        )
        caplog.clear()
        with caplog.at_level(logging.WARNING, "warmstate"):
            again = engine.generate(PROMPT, **GREEDY)
    assert (again.cached_tokens, again.logprobs) == (0, cold.logprobs)
    assert [path.name in record.getMessage() for record in caplog.records] == [True]
    assert ask(model("tiny"), tmp_path).cached_tokens == 699  # The file was written again.


def test_an_evicted_prefix_comes_back_and_a_loop_writes_only_what_is_new(model, tmp_path):
    with Engine(model("small"), cache_dir=tmp_path, cache_memory="64MiB") as engine:

        def turn(prompt):
            answer = engine.generate(prompt, **GREEDY)
            wait_until(lambda: not engine.cache_info()["disk_pending"])
            return answer, engine.cache_info()["counts"]["disk_written_bytes"]

        long = PROMPT * 4
        cold, written = turn(long)
        state = engine._client._worker.core.scheduler.cache.spec.state_bytes
        assert len(list(tmp_path.rglob("end-*"))) == 1, "opportunistic checkpoints stay in memory"
        assert turn(long + PROMPT[:100])[1] - written < state + 400 * 2048
        engine.clear_cache()
        warm, _ = turn(long)
    assert (warm.cache.tier, warm.logprobs) == ("disk", cold.logprobs)


def test_a_full_disk_turns_writing_off_and_serving_goes_on(model, tmp_path):
    with Server(model("tiny"), "--cache-dir", tmp_path) as server:
        server.children[0].rlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        server.complete(PROMPT)
        assert not server.settle()["disk_writable"]
        server.complete(words(400))
        assert cached(server.complete(PROMPT)) == 699
        assert server.log.count("writing is off") == 1 and not list(tmp_path.rglob("*.partial"))


def content_of(name):
    return np.frombuffer(name.digest * 2000, np.uint8).reshape(100, -1), np.frombuffer(
        name.parent * 500, np.uint8
    )


def write_for_ever(disk, limit, seed):
    folder, pick = CacheFolder(disk), random.Random(seed)
    index = folder.tidy("a" * 32, limit)
    while True:
        tokens = as_ids([pick.randrange(2)] * 512 + pick.choices(range(9), k=pick.randrange(1, 600)))
        chain = index.names_for("", tokens, PrefixHasher("").key(tokens, len(tokens)))
        files = [name for name in chain if name not in index]
        for name in files:
            index.add(name, 512 + 40_000)
        delete_files(folder.files, [name.path for name in index.shrink(spare=chain[-1])])
        for name in files:
            write_file(folder.files / name.path, Content(*content_of(name)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_100_kills_while_writing_leave_only_whole_files_within_the_limit(tmp_path):
    limit, pick, seen = 600_000, random.Random(0), 0
    for seed in range(100):
        if (child := os.fork()) == 0:
            try:
                write_for_ever(tmp_path, limit, seed)
            finally:
                os._exit(1)
        time.sleep(pick.uniform(0.01, 0.05))
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        assert folder_bytes(tmp_path) <= limit
        with contextlib.closing(CacheFolder(tmp_path)) as folder:
            for name, _ in folder.listing():
                seen += 1
                assert all(map(np.array_equal, read_file(folder.files / name.path), content_of(name)))
    assert seen > 500


def test_a_newer_format_is_refused_by_name_and_left_alone(model, tmp_path):
    (tmp_path / "format-2").mkdir()
    with pytest.raises(StorageError, match="cache format 2"):
        ask(model("tiny"), tmp_path)
    assert "cache format 2" in run_cli("cache", "prune", tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["format-2"]


def test_the_version_1_fixture_opens_whole(tmp_path):
    """The fixture has tokens 0 to 299 under the salt "/". KV row n repeats n % 256; the state is 0 to 63."""
    with contextlib.closing(CacheFolder(shutil.copytree(FIXTURE, tmp_path / "disk"))) as folder:
        index = pickle.loads(pickle.dumps(folder.tidy("1" * 32, 1 << 20)))  # The core gets it in this way.
        chain = index.deepest("/", as_ids(range(400)))
        parts = [read_file(folder.files / name.path) for name in chain]
    assert np.concatenate([part.kv for part in parts]).tolist() == [[n % 256] * 4 for n in range(300)]
    assert parts[-1][1].tolist() == list(range(64))
    with safe_open(folder.files / chain[-1].path, "numpy") as file:
        assert file.metadata()["warmstate_format"] == "1" and file.get_tensor("state").tolist() == list(
            range(64)
        )


def test_warm_then_info_verify_and_prune(model, tmp_path):
    disk, file, system = tmp_path / "disk", tmp_path / "prompts.jsonl", words(400)
    file.write_text(
        f'{{"messages": [{{"role": "system", "content": "{system}"}}]}}\r\n\n{{"prompt": {PROMPT}}}\n',
        "utf-8-sig",
    )
    warmed = run_cli("warm", model("tiny"), file, "--cache-dir", disk)
    assert warmed.returncode == 0 and "warming" in warmed.stderr
    with Engine(model("tiny"), cache_dir=disk) as engine:
        assert (
            engine.chat(
                [{"role": "system", "content": system}, {"role": "user", "content": "hi"}], max_tokens=1
            ).cached_tokens
            > 400
        )
        assert engine.generate(PROMPT, max_tokens=1).cached_tokens == 699
    assert "the longest of 699 tokens" in run_cli("cache", "info", disk).stdout
    assert run_cli("cache", "verify", disk).returncode == 0
    next(disk.rglob("kv-512-*")).write_bytes(b"broken")
    assert (checked := run_cli("cache", "verify", disk)).returncode == 1 and "damaged: " in checked.stdout
    assert run_cli("cache", "prune", disk).returncode == run_cli("cache", "verify", disk).returncode == 0
    assert "0 files" in run_cli("cache", "prune", disk, "--cache-disk", "0").stdout
    file.write_text('"fine"\n{"prompt": [-1]}\n')
    assert "line 2: prompt" in run_cli("warm", model("tiny"), file, "--cache-dir", disk).stderr


def test_an_engine_that_is_never_closed_still_flushes(model, tmp_path):
    engine = f"warmstate.Engine({str(model('tiny'))!r}, cache_dir={str(tmp_path)!r})"
    code = f"import warmstate; engine = {engine}; engine.generate({PROMPT}, max_tokens=1)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "Traceback" not in result.stderr
    assert ask(model("tiny"), tmp_path).cached_tokens == 699


@pytest.mark.slow
def test_a_server_that_is_killed_while_writing_starts_and_answers_rightly(model):
    assert kill_while_writing(model("tiny"), kills=4)["disk"] > 0
