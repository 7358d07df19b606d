"""A model that is broken is found out: by its start if it gives NaN, and otherwise by `warmstate verify`."""

import argparse
import math
import os
import re
import shutil

import numpy as np
import pytest
import torch

from tests.support.scripts.golden import FIXTURES
from tests.support.servers import run_cli
from warmstate import Engine
from warmstate.backends.matrix import row_bytes
from warmstate.cli import verify
from warmstate.core.backend_choice import find_model
from warmstate.errors import ModelError

BF16_NAN, BF16_INFINITY = b"\xc0\x7f", b"\x80\x7f"
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def copy(source, tmp_path):
    return (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / source.name)


def overwrite(path, pattern, data):
    """Writes `data` at the start of each tensor whose name matches, or zeros over all of it."""
    places = [place for name, place in find_model(path).places.items() if re.search(pattern, name)]
    assert places
    for place in places:
        os.chmod(place.path, 0o600)
        with place.path.open("r+b") as file:
            file.seek(place.offset)
            file.write(data or bytes(math.prod(place.shape[:-1]) * row_bytes(place.dtype, place.shape[-1])))
    return path


def run_verify(path, *flags):
    parser = argparse.ArgumentParser()
    verify.configure(parser)
    return verify.run(parser.parse_args([str(path), "--no-transformers", "--cache-memory", "64MiB", *flags]))


@pytest.mark.slow
def test_a_trained_model_predicts_the_story_and_its_first_half_does_not(model, tmp_path):
    with Engine(model("smollm2"), cache_memory="64MiB") as engine:
        whole = verify.predict_story(engine)
    assert whole.bits < whole.bits_without_context / 2
    half = overwrite(copy(model("smollm2"), tmp_path), r"layers\.(1[5-9]|2\d)\.", None)
    with Engine(half, cache_memory="64MiB") as engine:
        assert verify.predict_story(engine).bits > 2 * whole.bits_without_context


def test_a_model_that_knows_only_chats_passes(model):
    with Engine(model("smollm2"), cache_memory="64MiB") as engine:
        score = engine.score
        engine.score = lambda text: score(" ".join(reversed(text.split())))
        assert verify.predict_story(engine).bits < 3.5


@pytest.mark.parametrize(
    "name", ["models/qwen3_5", pytest.param("gguf/llama-Q4_K_M.gguf", marks=pytest.mark.slow)]
)
def test_random_weights_that_do_not_say_so_fail(name, tmp_path, capsys):
    path = copy(FIXTURES / name, tmp_path)
    if path.is_dir():
        (path / "README.md").unlink()
    else:
        path.write_bytes(path.read_bytes().replace(b"random-weights", b"untold-weights"))
    assert run_verify(path) == 1
    printed = capsys.readouterr().out
    assert printed.startswith("FAIL prediction") and printed.count("FAIL") == 1
    assert "random-weights" in printed and printed.count("identical to cold") == 4


@pytest.mark.parametrize(
    ("flags", "shortest"),
    [([], 500 + 64), pytest.param(["--max-model-len", "200"], 150, marks=pytest.mark.slow)],
)
def test_prompts_pass_a_sliding_window_and_a_warning_comes_once(
    flags, shortest, tmp_path, monkeypatch, caplog
):
    path = copy(FIXTURES / "models/gpt_oss", tmp_path)
    (path / "chat_template.jinja").unlink()
    config = path / "config.json"
    config.write_text(config.read_text().replace('"sliding_window": 24', '"sliding_window": 500'))
    lengths, generate = [], Engine.generate

    def recording(engine, prompt, **options):
        lengths.append(len(prompt))
        return generate(engine, prompt, **options)

    monkeypatch.setattr(Engine, "generate", recording)
    assert run_verify(path, *flags) == 0 and min(lengths) == shortest
    assert caplog.text.count("no chat template") == 1  # Each of the five engines would warn of it.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantize": "int8"},
        {"backend": "torch", "device": "cpu"},
        pytest.param({"backend": "torch", "device": "cuda"}, marks=NEEDS_CUDA),
    ],
)
@pytest.mark.parametrize(
    ("tensor", "value"),
    [(r"^norm\.", BF16_NAN), (r"0\.mlp\.down_proj", BF16_NAN), (r"0\.mlp\.down_proj", BF16_INFINITY)],
)
def test_a_model_that_gives_nan_does_not_start(tensor, value, options, tmp_path):
    path = overwrite(copy(FIXTURES / "models/qwen3_5", tmp_path), tensor, value)
    with pytest.raises(ModelError, match="NaN or infinite"):
        Engine(path, cache_memory="4MiB", **options)


@pytest.mark.slow
def test_nor_does_a_server_whose_quantised_weights_have_a_nan_scale(tmp_path):
    path = copy(FIXTURES / "gguf/llama-Q4_K_M.gguf", tmp_path)
    assert find_model(path).places["layers.0.mlp.up_proj.weight"].dtype == "Q4_K"
    overwrite(path, r"layers\.0\.mlp\.up_proj", np.float16("nan").tobytes())
    result = run_cli("serve", path, "--port", 0)
    assert result.returncode == 1 and "gives NaN or infinite logits" in result.stderr.splitlines()[-1]
