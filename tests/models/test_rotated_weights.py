"""A model with a Hadamard rotation folded into its weights answers as its plain twin does."""

import numpy as np
import pytest

from tests.support import FIXTURES
from tests.support.bare_backend import in_memory
from tests.support.judge import gap, judge_of, slow_except
from tests.support.scripts import golden
from tests.support.scripts.golden import PROMPT, REQUEST
from tests.support.weights import gguf_files
from tests.support.weights.model_files import FOLDER, OWN_KERNELS, top
from tests.support.weights.rotated import write_rotated
from warmstate import Engine
from warmstate.backends.cpu.weights.layout import plan_matrix
from warmstate.backends.matrix import row_bytes
from warmstate.core.backend_choice import find_model
from warmstate.errors import ModelError

ROTATED = FOLDER / "qwen3_5-rotated.gguf"
KEY = "prism.hadamard."


def gap_to_twin(name, path, **options):
    with Engine(path, kv_dtype="float32", cache_memory="8MiB", **options) as engine:
        return gap(judge_of(FIXTURES / "models" / name), PROMPT, engine.generate(PROMPT, **REQUEST))


@pytest.mark.parametrize("options", slow_except([{}, {"backend": "torch", "device": "cpu"}], {}))
@pytest.mark.parametrize("name", slow_except(["qwen3_5", "qwen3"], "qwen3_5"))
def test_the_converters_file_gives_the_answers_of_its_plain_twin(name, options):
    assert gap_to_twin(name, FOLDER / f"{name}-rotated.gguf", **options) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("block", [1, 2, 8, 16, 64])
def test_so_does_a_folder_with_experts_and_blocks_of_any_size(tmp_path, block):
    folder = write_rotated(FIXTURES / "models/qwen3_5_wide", tmp_path / "rotated", block)
    assert gap_to_twin("qwen3_5_wide", folder) < 1e-3


def test_other_signs_are_another_model_to_the_cache(tmp_path):
    signs = gguf_files.read(ROTATED)[0][f"{KEY}sign_values"]
    flipped = gguf_files.changed(ROTATED, tmp_path / "file", **{f"{KEY}sign_values": [-signs[0], *signs[1:]]})
    assert golden.run(str(ROTATED), tmp_path / "cache")[0] != golden.run(str(flipped), tmp_path / "cache")[0]
    assert len(golden.fingerprints(tmp_path / "cache")) == 2


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("version", 3, "version"),
        ("version", 1, "tied_output"),
        ("transform", "haar", "transform"),
        ("axis", None, "axis"),
        ("block_size", 24, "power of two"),
        ("block_size", 1 << 20, "divides"),
        ("sign_widths", [32], "do not add up"),
        ("sign_widths", [16, 16, 64, 128], "no signs for a width of 32"),
        ("sign_values", [2] * 224, "sign_values"),
        ("weight_names", ["blk.9.ffn_up.weight"], "blk.9.ffn_up.weight"),
        ("weight_names", ["output_norm.weight"], "output_norm.weight"),
        ("inverse_weight_names", ["output.weight"], "inverse_weight_names"),
        ("a_key_of_next_year", 1, "a_key_of_next_year"),
    ],
)
def test_a_rotation_that_cannot_be_applied_is_refused_by_name(tmp_path, key, value, cause):
    with pytest.raises(ModelError, match=cause):
        find_model(gguf_files.changed(ROTATED, tmp_path / "file", **{KEY + key: value}), OWN_KERNELS)


@pytest.mark.parametrize(
    ("edited", "cause"),
    [
        ('"block_size": "16"', "'block_size' in 'transform' should be a valid integer"),
        ('"size": 16', "has no 'block_size' in 'transform'"),
    ],
)
def test_a_wrong_setting_inside_the_manifest_is_named(tmp_path, edited, cause):
    manifest = write_rotated(FIXTURES / "models/qwen3", tmp_path / "model", 16) / "hadamard_packing.json"
    manifest.write_text(manifest.read_text().replace('"block_size": 16', edited))
    with pytest.raises(ModelError, match=cause):
        find_model(manifest.parent)


def in_prisms_type(values, kind):
    """Stores ternary rows as PrismML's fork of llama.cpp defines it, one weight at a time."""
    blocks = values.reshape(-1, 128)
    scales = np.abs(blocks).max(axis=1, keepdims=True).astype(np.float16).view(np.uint8)
    codes, packed = np.sign(blocks).astype(np.int64) + 1, np.zeros((len(blocks), 32), np.int64)
    for index in range(128):
        if kind == 142:
            packed[:, index // 4] |= codes[:, index] << 2 * (index % 4)
            continue
        first, run, first_byte = (0, 16, 0) if index < 80 else (80, 8, 16) if index < 120 else (120, 2, 24)
        digit, byte = divmod(index - first, run)
        packed[:, first_byte + byte] += codes[:, index] * 3 ** (4 - digit)
    parts = [scales, packed] if kind == 142 else [-(-packed[:, :26] * 256 // 243), scales]
    return np.hstack(parts).astype(np.uint8).reshape(len(values), -1)


@pytest.mark.parametrize("kind", slow_except([142, 143], 143))
def test_prisms_types_give_the_bits_of_the_same_values_in_ggmls(tmp_path, kind):
    source = gguf_files.with_types(FOLDER / "llama-F16.gguf", tmp_path / "ggml", "TQ2_0")
    prisms = gguf_files.with_types(
        source, tmp_path / "prism", kind, lambda values: in_prisms_type(values, kind)
    )
    types = {place.dtype for place in find_model(prisms).places.values()}
    assert types == {"F32", "PQ2_0" if kind == 142 else "PTQ1_0"} and top(prisms) == top(source)


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [("Q1_0", 1.125), ("Q2_0", 2.25), ("PQ2_0", 2.125), ("PTQ1_0", 2.125), ("TQ2_0", 2.125)],
)
def test_ternary_weights_stay_small(dtype, bits):
    matrix = in_memory(np.zeros((64, row_bytes(dtype, 1024)), np.uint8), dtype, 1024)
    assert 8 * plan_matrix(matrix, "body", 1, None).total_bytes == bits * 64 * 1024
