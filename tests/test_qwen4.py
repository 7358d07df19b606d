"""What is particular to Qwen4: ties in its indexer, and a table that stays in its file."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.golden import FIXTURES, PROMPT, REQUEST, fingerprints
from tests.test_conformance import BACKENDS, gap, judge_of
from warmstate import Engine
from warmstate.errors import WarmstateError

OPTIONS = {"kv_dtype": "float32", "cache_memory": "8MiB"}


def with_zeros(folder, part, rows=slice(None)):
    """The small model, with these rows zeroed in the tensors whose names have `part`."""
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
    """With one head left, half of the scores are zero. With none, all are."""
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


def test_a_table_that_is_overwritten_gives_an_error_and_no_answer(tmp_path):
    folder = shutil.copytree(FIXTURES / "models/qwen4_exp", tmp_path / "model")
    changed = (with_zeros(tmp_path / "other", "shard_") / "model.safetensors").read_bytes()
    with Engine(folder, **OPTIONS) as engine:
        engine.generate(PROMPT[:9], **REQUEST)
        (folder / "model.safetensors").write_bytes(changed)
        with pytest.raises(WarmstateError, match="changed"):
            engine.generate(PROMPT, **REQUEST)
