"""Tests what is particular to Qwen4: ties in its indexer, and a table that stays in its file."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save, save_file

from tests.support.judge import BACKENDS, ON_DISK, gap, judge_of
from tests.support.scripts.golden import CACHE, FIXTURES, PROMPT, REQUEST, fingerprints
from warmstate import Engine
from warmstate.errors import WarmstateError
from warmstate.executor import ngram_digest
from warmstate.system import build_cache

OPTIONS = {"kv_dtype": "float32", "cache_memory": "8MiB"}


def with_zeros(folder, part, rows=slice(None)):
    """Copies the small model, with these rows zeroed in the tensors whose names have `part`."""
    shutil.copytree(FIXTURES / "models/qwen4_exp", folder)
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        if part in name:
            tensors[name][rows] = 0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("silent_heads", [3, 4])
def test_the_earlier_group_wins_a_tie(tmp_path, silent_heads, backend):
    """Half of the scores are zero with one head left, and all are with none."""
    folder = with_zeros(tmp_path / "model", "index_qk_proj", slice(16 * silent_heads))
    with Engine(folder, **OPTIONS, **backend) as engine:
        assert gap(judge_of(folder), PROMPT, engine.generate(PROMPT, **REQUEST)) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_ngram_reaches_past_an_end_token_wherever_a_step_ends(backend):
    folder, prompt = FIXTURES / "models/qwen4_exp", [1, 5, 6, 1, 1, 7, 1, 8, 9, 10, 1, 11]
    with Engine(folder, **OPTIONS, **backend, step_tokens=2) as engine:
        assert gap(judge_of(folder), prompt, engine.generate(prompt, **REQUEST)) < 1e-3


def test_another_table_makes_another_fingerprint(tmp_path):
    for folder in (FIXTURES / "models/qwen4_exp", with_zeros(tmp_path / "model", "shard_1")):
        with Engine(folder, **OPTIONS, cache_dir=tmp_path / "cache") as engine:
            engine.generate(PROMPT, **REQUEST)
    assert len(fingerprints(tmp_path / "cache")) == 2


def edit(folder, part, row):
    """Changes one row or number, in place, in the last tensor whose name has `part`."""
    tensors = load_file(folder / "model.safetensors")
    name = max(name for name in tensors if part in name)
    tensors[name][row] += 2
    (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))


def ask(folder, disk):
    with Engine(folder, cache_dir=disk, cache_memory="4MiB") as engine:
        return engine.generate(PROMPT, **REQUEST, **ON_DISK)


@pytest.fixture
def large_table(model, tmp_path):
    """This table has twice the rows that the fingerprint samples, and the last but one is not sampled."""
    return shutil.copytree(model("qwen4-exp"), tmp_path / "model")


@pytest.mark.parametrize("is_labelled", [True, False])
def test_each_table_gets_only_its_own_entries(model, large_table, tmp_path, is_labelled):
    disk = tmp_path / "cache"
    cold = ask(large_table, disk)
    if not is_labelled:  # The first release left its folders so.
        next(disk.rglob("ngrams-*")).unlink()
    assert ask(large_table, disk).cached_tokens == len(PROMPT) - 1
    edit(large_table, "shard_2", -2)
    ask(large_table, tmp_path / "apart")
    assert fingerprints(tmp_path / "apart") == fingerprints(disk), "the edited row is a sampled one"
    assert [ask(large_table, disk).cached_tokens for _ in range(2)] == [0, len(PROMPT) - 1]
    original = ask(model("qwen4-exp"), disk)
    assert (original.cached_tokens, original.logprobs) == (len(PROMPT) - 1, cold.logprobs)


def test_a_released_folder_hits_and_is_then_closed_to_other_hashes(tmp_path, caplog):
    """The fingerprint has the multipliers only to 24 bits."""
    disk = shutil.copytree(CACHE, tmp_path / "cache")
    folder = shutil.copytree(FIXTURES / "models/qwen4_exp", tmp_path / "model")
    assert ask(folder, disk).cache.tier == ask(folder, disk).cache.tier == "disk"
    assert caplog.text.count("now belongs to this one") == 1
    edit(folder, "layer_multipliers", 0)
    assert ask(folder, disk).cached_tokens == 0


def test_a_folder_that_cannot_be_labelled_is_not_used(tmp_path, monkeypatch, caplog):
    def touch(path, touch=Path.touch, **options):
        if path.name.startswith("ngrams-"):
            raise PermissionError(13, "Permission denied")
        touch(path, **options)

    monkeypatch.setattr(Path, "touch", touch)
    assert ask(FIXTURES / "models/qwen4_exp", shutil.copytree(CACHE, tmp_path / "cache")).cached_tokens == 0
    assert "cannot be labelled: Permission denied" in caplog.text


@pytest.mark.parametrize("name", ["models/qwen4_exp", "gguf/qwen4_exp-BF16.gguf"])
def test_the_table_is_read_once_and_again_if_its_digest_is_damaged(name, tmp_path, monkeypatch):
    reads, read = [], ngram_digest._read_through
    monkeypatch.setattr(ngram_digest, "_read_through", lambda *given: reads.append(given) or read(*given))
    path = tmp_path / Path(name).name
    (shutil.copy if name.endswith("gguf") else shutil.copytree)(FIXTURES / name, path)
    ask(path, tmp_path / "cache")
    assert ask(path, tmp_path / "cache").cache.tier == "disk" and len(reads) == 1
    (kept,) = (e for e in build_cache.entries() if e.kind == "n-gram digest" and e.model == str(path))
    kept.path.write_text("0" * 32)
    assert ask(path, tmp_path / "cache").cache.tier == "disk" and len(reads) == 2


def test_a_new_worker_does_not_go_on_with_another_table(large_table):
    with Engine(large_table, **OPTIONS) as engine:
        edit(large_table, "shard_2", -2)
        with pytest.raises(WarmstateError, match="has changed since it was loaded"):
            engine.generate(PROMPT, **REQUEST)


def test_a_table_that_is_overwritten_gives_an_error_and_no_answer(tmp_path):
    folder = shutil.copytree(FIXTURES / "models/qwen4_exp", tmp_path / "model")
    changed = (with_zeros(tmp_path / "other", "shard_") / "model.safetensors").read_bytes()
    with Engine(folder, **OPTIONS) as engine:
        engine.generate(PROMPT[:9], **REQUEST)
        (folder / "model.safetensors").write_bytes(changed)
        with pytest.raises(WarmstateError, match="changed"):
            engine.generate(PROMPT, **REQUEST)
