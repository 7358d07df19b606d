"""A server keeps its cache on disk by default, and a client can keep a prompt off it or delete it."""

import os
import shutil
import time
from pathlib import Path

import pytest

from tests.support.servers import Server, cached, computed, run_cli, words
from warmstate import Engine
from warmstate.cache.disk.budget import DAILY_BURST_BYTES

KEYS = ("--api-key", "a", "--api-key", "b")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """This home has an empty default folder, and shares the suite's kernels and packed weights."""
    for name in ("kernels", "weights"):
        shared = Path(os.environ["WARMSTATE_HOME"], name)
        shared.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(shared)
    monkeypatch.setenv("WARMSTATE_HOME", str(tmp_path))
    return tmp_path


def states(folder):
    return list(folder.rglob("end-*"))


def question(length):
    return [{"role": "user", "content": words(length)}]


def test_with_no_flags_a_prompt_outlives_a_restart_and_private_ones_do_not(model, home):
    folder, long, private, uncached = home / "prefixes", question(2000), question(2000), question(2000)
    with Server(model("tiny"), disk=True) as server:
        assert f"disk cache in {folder}: 0 B of at most 20 GiB" in server.log
        for _ in range(3):
            server.chat(question(60))
        for expected in (0, 2000):
            assert cached(server.chat(private, prompt_cache_retention="in_memory")) >= expected
        for messages in (uncached, private):
            answer = server.chat(messages, cache_prompt=False)
            assert (cached(answer), answer["warmstate"]["reason"]) == (0, "cache_off")
        assert cached(server.chat(uncached, prompt_cache_retention="in_memory")) < 20
        server.settle()
        assert not states(folder)
        cold = server.chat(long, store=False, logprobs=True)
        assert server.settle()["disk_entries"] == 1
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")]} == {0}
    with Server(model("tiny"), disk=True) as server:
        warm = server.chat(long, logprobs=True)
        assert computed(warm) <= 40 and warm["choices"] == cold["choices"]
        assert (warm["warmstate"]["tier"], warm["warmstate"]["reason"]) == ("disk", "unknown")
        assert cached(server.chat(private)) < 20


def test_an_engine_has_no_disk_unless_asked_and_goes_on_if_the_default_folder_is_busy(model, home, caplog):
    with Engine(model("tiny")) as engine:
        assert "disk_bytes" not in engine.cache_info() and not (home / "prefixes").exists()
    with Engine(model("tiny"), disk_cache=True) as first, Engine(model("tiny"), disk_cache=True) as second:
        assert "disk_bytes" in first.cache_info() and "disk_bytes" not in second.cache_info()
        assert second.generate("Hello", max_tokens=1).tokens
    assert "in use by another warmstate process; going on without a disk cache" in caplog.text


@pytest.mark.parametrize("is_default", [True, False])
def test_only_the_default_folder_expires_entries(model, home, is_default):
    options = {"disk_cache": True} if is_default else {"cache_dir": home / "named"}
    prompts = {13: words(600), 15: words(600)}
    for days, prompt in prompts.items():
        earlier = set(states(home))
        with Engine(model("tiny"), **options) as engine:
            engine.generate(prompt, max_tokens=1)
        for path in set(states(home)) - earlier:
            os.utime(path, (time.time() - days * 86_400,) * 2)
    with Engine(model("tiny"), **options) as engine:
        hits = [engine.generate(prompt, max_tokens=1).cached_tokens for prompt in prompts.values()]
    assert hits == [599, 0 if is_default else 599]


def test_entries_that_replicas_left_expire_too(model, home):
    for rank, days in enumerate((13, 15)):
        with Engine(model("tiny"), cache_dir=home / f"prefixes/replica-{rank}") as engine:
            engine.generate(words(600), max_tokens=1)
        for path in states(home / f"prefixes/replica-{rank}"):
            os.utime(path, (time.time() - days * 86_400,) * 2)
    Engine(model("tiny"), disk_cache=True).close()
    assert {path.parts[-4] for path in home.glob("prefixes/**/*.safetensors")} == {"replica-0"}


def test_the_write_budget_holds_across_restarts_unless_a_rate_overrides_it(model, tmp_path):
    def write(**options):
        with Engine(model("tiny"), cache_dir=tmp_path, **options) as engine:
            engine.generate(words(600), max_tokens=1)
        return len(states(tmp_path))

    assert write() == 1
    (record,) = tmp_path.rglob("write-budget")
    assert int(record.read_text()) == sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    record.write_text(str(DAILY_BURST_BYTES))
    with Engine(model("tiny"), cache_dir=tmp_path) as engine:
        budget = engine._client._worker.core.scheduler.disk.queue.budget
        assert budget.ready_at(1 << 30) > time.time() + 1000
    assert write(cache_disk_rate="2GiB") == 2
    record.write_bytes(b"\0damaged")
    assert write() == 3


@pytest.mark.slow
def test_delete_removes_only_the_callers_files_and_frees_memory(model, tmp_path):
    prompt, salts = words(3000), (None, "salted")
    with Server(model("small"), *KEYS, "--cache-dir", tmp_path, key="a") as server:

        def hits(key):
            server.http.headers["x-api-key"] = key
            return [cached(server.complete(prompt, cache_salt=salt)) for salt in salts]

        assert hits("b") == hits("a") == [0, 0]
        while len(states(tmp_path)) < 4:
            time.sleep(0.05)
        held, before = server.cache()["used_bytes"], server.resident_bytes()
        assert server.http.delete("/v1/cache").json()["used_bytes"] == 0
        assert len(states(tmp_path)) == len(list(tmp_path.rglob("owner-*"))) == 2
        time.sleep(0.3)  # An idle engine must not take the memory again.
        assert before - server.resident_bytes() > 0.8 * held
        assert hits("a") == [0, 0]
        server.http.delete("/v1/cache")  # These entries were still waiting to be written.
        assert hits("b") == [2999, 2999]
    assert len(states(tmp_path)) == 2


@pytest.mark.parametrize("with_unlabelled", [False, True])
def test_delete_finds_the_entries_of_a_release_that_recorded_no_owners(model, tmp_path, with_unlabelled):
    prompt = words(600)
    with Engine(model("tiny"), cache_dir=tmp_path) as engine:
        for salt in (None, "used again", "not used again"):
            engine.generate(prompt, max_tokens=0, cache_salt=salt)
    for label in tmp_path.rglob("owner-*"):
        label.unlink()
    with Engine(model("tiny"), cache_dir=tmp_path) as engine:
        assert engine.generate(prompt, max_tokens=1, cache_salt="used again").cached_tokens == 599
        engine.clear_cache(disk=True) if with_unlabelled else engine._client.erase("/", with_unlabelled=False)
        assert len(states(tmp_path)) == (0 if with_unlabelled else 1)


@pytest.mark.slow
def test_warm_and_the_cache_command_use_the_default_folder(model, home):
    (home / "prompts.txt").write_text(prompt := words(40))
    assert run_cli("warm", model("tiny"), home / "prompts.txt").returncode == 0
    assert "1 prefixes" in run_cli("cache", "info").stdout
    with Server(model("tiny"), disk=True) as server:
        assert cached(server.complete(prompt)) == 39
        assert "in use by another" in run_cli("warm", model("tiny"), home / "prompts.txt").stderr
    shutil.rmtree(home / "prefixes")
    with Server(model("tiny"), "--no-disk-cache", disk=True) as server:
        server.complete(words(2000))
    assert not (home / "prefixes").exists()
