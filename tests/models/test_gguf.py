"""These tests read GGUF files that llama.cpp's own tools wrote. See make_fixtures.py."""

import random
import shutil
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from tests.support.bare_backend import exact_in_int8, products
from tests.support.judge import gap, judge_of, slow_except
from tests.support.scripts.golden import FIXTURES, FOLDERS, PROMPT, REQUEST
from tests.support.servers import Server, cached, run_cli
from tests.support.weights import gguf_files
from tests.support.weights.model_files import EXPECTED, FOLDER, OWN_KERNELS, TYPE_FILES, decoded, top
from tests.support.weights.mxfp4 import pack_experts
from warmstate import Engine
from warmstate.api.options import EngineOptions
from warmstate.backends.matrix import FLOAT_TYPES, QUANTISED_TYPES
from warmstate.core.backend_choice import find_model
from warmstate.core.memory_estimate import check_fit
from warmstate.errors import ModelError
from warmstate.frontend.tokenizer_bundle import TokenizerBundle
from warmstate.models.formats.gguf import Strings, read_gguf
from warmstate.models.formats.tensors import Tensors

SPLIT = "moe-BF16-00001-of-00002.gguf"
FUSED = [
    f"{name}-fused-BF16.gguf"
    for name in (
        "qwen3_5_moe",
        "qwen3_next",
        "granite_moe",
        "qwen2",
        "qwen4_exp",
        "gemma4_moe",
        "gpt_oss",
        "nemotron_h_moe",
    )
]


@pytest.mark.parametrize(
    ("name", "file"), [("dense", "dense-F16.gguf"), ("moe", SPLIT), ("llama", "llama-F16.gguf")]
)
def test_a_converted_file_agrees_with_its_source(name, file):
    assert max(abs(value - EXPECTED[name][token]) for token, value in top(file)) < 1e-3


@pytest.mark.parametrize("file", [f"{name}-BF16.gguf" for name in FOLDERS] + slow_except(FUSED, FUSED[0]))
def test_every_family_agrees_with_transformers_fused_or_not(file):
    judge = judge_of(FIXTURES / "models" / file.partition("-")[0])
    with Engine(FOLDER / file, kv_dtype="float32", cache_memory="8MiB") as engine:
        cold, warm = (engine.generate(PROMPT, **REQUEST) for _ in range(2))
    assert gap(judge, PROMPT, cold) < 1e-3 and warm.cached_tokens and warm.logprobs == cold.logprobs


def test_experts_in_mxfp4_keep_their_values_from_safetensors_and_from_gguf(tmp_path):
    judge = judge_of(FIXTURES / "models/gpt_oss")
    folder = pack_experts(shutil.copytree(FIXTURES / "models/gpt_oss", tmp_path / "mxfp4"))
    answers = []
    for path in (folder, FOLDER / "gpt_oss-MXFP4.gguf"):
        with Engine(path, kv_dtype="float32", cache_memory="8MiB", backend="torch", device="cpu") as engine:
            assert gap(judge, PROMPT, engine.generate(PROMPT, **REQUEST)) < 1e-3
        with Engine(path, kv_dtype="float32", cache_memory="8MiB") as engine:
            answers.append(engine.generate(PROMPT, **REQUEST))
    # The CPU backend rounds the activations that meet quantised weights.
    assert max(gap(judge, PROMPT, answer) for answer in answers) < 0.05


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_ollamas_layout_gives_the_same_bits_and_its_end_tokens(tmp_path, name):
    file = gguf_files.as_ollama_writes_it(FOLDER / f"{name}-BF16.gguf", tmp_path / "sha256-0123")
    assert top(file) == top(f"{name}-BF16.gguf")
    assert {1, 40} <= set(TokenizerBundle(find_model(file)).stop_tokens)


def test_an_older_qwen3_next_file_with_its_projections_grouped_gives_the_same_bits(tmp_path):
    metadata, tensors = gguf_files.read(FOLDER / "qwen3_next-BF16.gguf")
    source = load_file(FIXTURES / "models/qwen3_next/model.safetensors")
    del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
    tensors["blk.0.ssm_in.weight"] = gguf_files.stored(
        source["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    )
    assert top(gguf_files.write(tmp_path / "file", metadata, tensors)) == top("qwen3_next-BF16.gguf")


@pytest.mark.slow
def test_the_quantiser_wrote_a_matrix_of_every_type_and_each_keeps_its_values():
    x, seen = exact_in_int8(9, 256), set()
    for file in TYPE_FILES:
        places = read_gguf(FOLDER / file)[1]
        with closing(Tensors(places)) as tensors:
            for name, place in places.items():
                if len(place.shape) == 2 and place.dtype not in seen:
                    seen.add(place.dtype)
                    matrix = tensors.matrix(name, *place.shape)
                    expected = x.astype(np.float64) @ decoded(matrix).T
                    (product,) = products(matrix, x, [9])
                    assert np.abs(product - expected).max() < 5e-6 * np.abs(expected).max(), place.dtype
    assert seen == {*FLOAT_TYPES, *QUANTISED_TYPES}


def test_the_header_is_read_as_the_gguf_package_reads_it():
    for name in ("types-small.gguf", "granite_moe-BF16.gguf"):
        reader, (metadata, places) = gguf.GGUFReader(FOLDER / name), read_gguf(FOLDER / name)
        ours = {key: list(value) if isinstance(value, Strings) else value for key, value in metadata.items()}
        assert ours == gguf_files.read(FOLDER / name)[0]
        assert {name: (place.offset, place.dtype) for name, place in places.items()} == {
            tensor.name: (tensor.data_offset, tensor.tensor_type.name) for tensor in reader.tensors
        }


@pytest.mark.parametrize("file", ["llama-Q4_K_M.gguf", *slow_except(["dense-IQ4_NL.gguf", *TYPE_FILES])])
def test_a_quantised_file_agrees_with_its_own_values_in_floats(file):
    """The torch backend dequantises with the gguf package. The CPU one also rounds activations to 8 bits."""
    exact = dict(top(file, backend="torch", device="cpu"))
    assert max(abs(value - exact[token]) for token, value in top(file)[:10]) < 0.08


@pytest.mark.parametrize("name", ["blk.0.attn_norm.bias", "blk.0.attn_qkv.bias", "blk.1.attn_sinks.weight"])
def test_a_tensor_that_would_be_ignored_is_refused(tmp_path, name):
    metadata, tensors = gguf_files.read(FOLDER / "qwen3_5-BF16.gguf")
    file = gguf_files.write(tmp_path / "file", metadata, tensors | {name: tensors["output_norm.weight"]})
    with pytest.raises(ModelError, match=f"{name} belongs to no supported model"):
        find_model(file, OWN_KERNELS)


@pytest.mark.slow
def test_a_damaged_header_is_an_error_or_harmless(tmp_path):
    content, path = (FOLDER / "granite_moe-BF16.gguf").read_bytes(), tmp_path / "damaged.gguf"
    header_bytes, refused = (
        min(place.offset for place in read_gguf(FOLDER / "granite_moe-BF16.gguf")[1].values()),
        0,
    )
    for position in random.sample(range(header_bytes), 600):
        path.write_bytes(content[:position] + bytes([random.randrange(256)]) + content[position + 1 :])
        try:
            check_fit(find_model(path, OWN_KERNELS), EngineOptions(), threads=1)
        except ModelError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.architecture": "jamba"}, "'jamba' is not supported"),
        ({"qwen35.block_count": "2"}, "block_count has the wrong type"),
        ({"qwen35.ssm.state_size": 1.5}, "'linear_key_head_dim' should be a valid integer"),
        ({"qwen35.attention.head_count_kv": [1, 2]}, "differs between layers"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer t5/gpt-2 is not supported"),
        ({"tokenizer.ggml.model": "llama"}, "has no tokenizer.ggml.scores"),
    ],
)
def test_metadata_that_cannot_be_used_is_named(tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        find_model(gguf_files.changed(FOLDER / "dense-F16.gguf", tmp_path / "file", **changes), OWN_KERNELS)


def test_tokenizer_and_template_come_from_the_file():
    tokenizer = TokenizerBundle(find_model(FOLDER / "dense-F16.gguf")).tokenizer
    assert tokenizer.encode(EXPECTED["text"]).ids == EXPECTED["tokens"]
    assert tokenizer.decode(EXPECTED["tokens"]) == EXPECTED["text"]
    with Server(FOLDER / "dense-F16.gguf") as server:
        responses = [server.chat([{"role": "user", "content": "Hello there"}]) for _ in range(2)]
    assert cached(responses[1]) == responses[0]["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize(
    ("file", "kept_bytes", "cause"),
    [
        ("dense-F16.gguf", 3000, "truncated"),
        ("dense-F16.gguf", -100, "truncated"),
        ("expected.json", None, "not a GGUF file"),
        (SPLIT, None, "00002-of-00002.gguf"),
    ],
)
def test_a_cut_or_foreign_file_gets_one_line(tmp_path, file, kept_bytes, cause):
    path = Path(shutil.copy(FOLDER / file, tmp_path))
    path.write_bytes(path.read_bytes()[:kept_bytes])
    result = run_cli("serve", path, "--port", 0)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and cause in result.stderr
