"""Judges every family that the Triton backend runs against transformers."""

import pytest
import torch
from PIL import Image

from tests.backends.triton.interpreter import DEVICE, OPTIONS
from tests.support.judge import gap, judge_of
from tests.support.scripts.golden import FIXTURES, PROMPT, REQUEST
from tests.support.servers import Server
from warmstate import Engine
from warmstate.backends.support import TRITON
from warmstate.core.backend_choice import find_model
from warmstate.errors import ModelError
from warmstate.models.families import family_of
from warmstate.models.model import read_settings

MODELS = [
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "granite_moe", "granite_dense", "granite_attention"),
    *("llama3", "qwen2", "qwen3", "qwen3_moe"),
]
SHORT = PROMPT[:20]


def test_the_models_here_are_of_every_family_with_kernels():
    def family(folder):
        return family_of(read_settings(folder / "config.json")).model_types

    folders = (FIXTURES / "models").iterdir()
    running = [folder for folder in folders if find_model(folder).config.needed_ops() <= TRITON.ops]
    assert set(map(family, running)) == {family(FIXTURES / "models" / name) for name in MODELS}


@pytest.mark.parametrize(
    ("name", "path"),
    [(name, f"models/{name}") for name in MODELS]
    + [(name, f"gguf/{name}-BF16.gguf") for name in ("qwen3_5", "granite_moe")],
)
def test_log_probabilities_match_transformers_cold_and_from_a_hit(name, path):
    judge = judge_of(FIXTURES / "models" / name)
    with Engine(FIXTURES / path, **OPTIONS, kv_dtype="float32", step_tokens=13) as engine:
        cold = engine.generate(SHORT, **REQUEST)
        longer = [*SHORT, *cold.tokens, 5]
        warm = engine.generate(longer, **REQUEST | {"max_tokens": 1})
    assert warm.cached_tokens >= len(SHORT)
    assert max(gap(judge, SHORT, cold), gap(judge, longer, warm)) < 1e-3


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 0.05), ("int8", 0.1)])
def test_sixteen_bits_and_int8_stay_close_to_transformers(quantize, tolerance):
    folder = FIXTURES / "models/qwen3_5"
    with Engine(folder, **OPTIONS, quantize=quantize) as engine:
        assert gap(judge_of(folder), SHORT, engine.generate(SHORT, **REQUEST)) < tolerance


def test_a_quantised_gguf_file_agrees_with_its_expanded_weights():
    answers = []
    for backend in ("triton", "torch"):
        options = OPTIONS | {"backend": backend, "kv_dtype": "float32"}
        with Engine(FIXTURES / "gguf/llama-Q4_K_M.gguf", **options) as engine:
            answers.append(dict(engine.generate(SHORT, max_tokens=1, logprobs=5).logprobs[0].top))
    assert answers[0] == pytest.approx(answers[1], abs=1e-3)


def test_an_image_is_seen_as_on_the_torch_backend():
    image = Image.radial_gradient("L").resize((64, 64))
    messages = [{"role": "user", "content": [image]}]
    answers = []
    for backend in ("triton", "torch"):
        options = OPTIONS | {"backend": backend, "kv_dtype": "float32", "image_max_tokens": 16}
        with Engine(FIXTURES / "vision/model", **options, prewarm=False) as engine:
            reply = engine.chat(messages, **REQUEST | {"max_tokens": 2})
        answers.append(dict(reply.logprobs[1].top))
    assert answers[0] == pytest.approx(answers[1], abs=1e-3)


def test_a_real_server_answers_and_hits():
    flags = ["--backend", "triton", "--device", DEVICE, "--cache-memory", "8MiB"]
    body = {
        "prompt": PROMPT[:4],
        "max_tokens": 2,
        "temperature": 0.8,
        "seed": 1,
        "logprobs": 2,
        "ignore_eos": True,
    }
    with Server(FIXTURES / "models/qwen3_5_head", *flags) as server:
        first, second = (server.post("/v1/completions", **body) for _ in range(2))
    assert first["choices"] == second["choices"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 3


def test_weights_that_do_not_fit_are_refused_with_advice(monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("warmstate.backends.triton.backend.load_weight", full)
    with pytest.raises(ModelError, match="do not fit in the memory of .*--quantize"):
        Engine(FIXTURES / "models/llama3", **OPTIONS)


@pytest.mark.parametrize(
    ("name", "cause"), [("qwen3_5-rotated", "rotated weights"), ("qwen3_5_wide-nvfp4", "separate scales")]
)
def test_weights_that_only_other_backends_read_are_refused(name, cause):
    with pytest.raises(ModelError, match=f"{cause}.*--backend cpu"):
        Engine(FIXTURES / f"gguf/{name}.gguf", **OPTIONS)


def test_a_processor_or_int8_keys_are_refused_with_the_reason(monkeypatch):
    with pytest.raises(ValueError, match="int8 keys and values need"):
        Engine(FIXTURES / "models/llama3", **OPTIONS, kv_dtype="int8")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ModelError, match="needs an NVIDIA GPU"):
        Engine(FIXTURES / "models/llama3", **OPTIONS | {"device": "cpu"})
