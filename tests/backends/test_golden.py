"""What a release computed and stored stays valid. If one of these fails, mend the code, never the record."""

import json
import shutil

import pytest

from tests.support.scripts import golden
from warmstate.backends.cpu.runtime.host import HOST

RECORD = json.loads(golden.RECORD.read_text())
WIDTH = f"fingerprint with {HOST.lanes} lanes"


def slow_if_swept(case):
    """The quick suite runs every family from safetensors, and only a few in other formats."""
    is_swept = "quantize=" in case or "-BF16.gguf" in case or "types-" in case or "_wide-" in case
    is_quick = not is_swept or case.startswith(("models/qwen3_5 ", "models/granite_moe ", "gguf/qwen3_5-"))
    return pytest.param(case, marks=() if is_quick else pytest.mark.slow)


def test_every_case_is_recorded():
    assert sorted(RECORD) == sorted([*golden.CASES, golden.OLDER_NUMERICS])


@pytest.mark.parametrize("case", [slow_if_swept(case) for case in golden.CASES])
def test_logits_and_fingerprint_are_the_recorded_ones(case, tmp_path):
    logits, _ = golden.run(case, tmp_path)
    assert logits == RECORD[case]["logits"]
    assert golden.fingerprints(tmp_path) == [RECORD[case][WIDTH]]


@pytest.mark.parametrize("case", golden.STORED)
def test_a_released_cache_folder_hits_with_the_same_bits(case, tmp_path):
    logits, completion = golden.run(case, shutil.copytree(golden.CACHE, tmp_path / "cache"))
    assert (completion.cache.tier, completion.cached_tokens) == ("disk", len(golden.PROMPT) - 1)
    assert logits == RECORD[case]["logits"]


def test_a_released_cache_folder_hits_on_an_image(tmp_path):
    logits, completion = golden.run(golden.SEEING, shutil.copytree(golden.CACHE, tmp_path / "cache"))
    assert completion.cache.tier == "disk" and completion.prompt_tokens - completion.cached_tokens < 16
    assert logits == RECORD[golden.SEEING]["logits"]


@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {HOST.lanes}))
@pytest.mark.parametrize("case", ["models/qwen3_5", golden.SEEING])
def test_a_cache_folder_from_another_processor_hits_with_the_same_bits(case, lanes, tmp_path):
    fingerprint = RECORD[case][f"fingerprint with {lanes} lanes"]
    shutil.copytree(golden.CACHE / "format-1" / fingerprint, tmp_path / "format-1" / fingerprint)
    logits, completion = golden.run(case, tmp_path)
    assert completion.cache.tier == "disk" and completion.prompt_tokens - completion.cached_tokens < 16
    assert logits == RECORD[case]["logits"]
    assert golden.fingerprints(tmp_path) == [fingerprint]


def test_an_older_numerics_version_runs_for_its_cache_folder_and_says_how_to_move_on(tmp_path, caplog):
    case, folder = golden.OLDER_NUMERICS, shutil.copytree(golden.CACHE, tmp_path / "cache")
    logits, completion = golden.run(case, folder, cache_salt="cold")
    assert (logits, completion.cached_tokens) == (RECORD[case]["logits"], 0)
    (advice,) = (line for line in caplog.messages if "version 1, which wrote" in line)
    shutil.rmtree(advice.rpartition("delete ")[2])
    assert golden.run(case, folder)[0] == RECORD[f"{case} (arithmetic 2)"]["logits"] != logits
