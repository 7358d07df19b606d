"""FP8 and NVFP4 weights keep their values and their size, whatever layout their scales have."""

import re
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import FIXTURES
from tests.support.judge import gap, judge_of, slow_except
from tests.support.scripts import golden
from tests.support.scripts.golden import PROMPT, REQUEST
from tests.support.weights import gguf_files
from tests.support.weights.model_files import FOLDER, OWN_KERNELS, copy_with, top
from tests.support.weights.scaled import FP8, LAYOUTS, ROUNDED, compressed_tensors, write_scaled
from warmstate import Engine
from warmstate.backends.cpu.weights.layout import plan_matrix
from warmstate.core.backend_choice import find_model
from warmstate.errors import ModelError
from warmstate.models.formats.tensors import Tensors
from warmstate.models.inventory import weight_sizes

WIDE = FIXTURES / "models/qwen3_5_wide"
TORCH = {"backend": "torch", "device": "cpu"}


def gap_to(twin, path, **options):
    with Engine(path, kv_dtype="float32", cache_memory="8MiB", **options) as engine:
        return gap(judge_of(twin), PROMPT, engine.generate(PROMPT, **REQUEST))


def check_against(twin, path, is_nvfp4):
    assert gap_to(twin, path, **TORCH if is_nvfp4 else {}) < 1e-3
    if is_nvfp4:
        # The CPU backend rounds the activations that meet 4-bit weights, which may change a chosen expert.
        judge, prompts = judge_of(twin), [PROMPT[:length] for length in range(50, 71)]
        with Engine(path, kv_dtype="float32", cache_memory="8MiB") as engine:
            assert np.median([gap(judge, each, engine.generate(each, **REQUEST)) for each in prompts]) < 0.08


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "fp8-small-blocks"))
def test_safetensors_match_transformers_on_the_same_values(tmp_path, layout):
    folder, twin = write_scaled(WIDE, tmp_path, layout)
    check_against(twin, folder, "nvfp4" in layout)


@pytest.mark.parametrize("layout", slow_except(["fp8-tensor", "nvfp4"], "fp8-tensor"))
def test_so_do_the_converters_files(tmp_path, layout):
    file = FOLDER / f"qwen3_5_wide-{layout}.gguf"
    assert any(place.factors for place in find_model(file, OWN_KERNELS).places.values())
    check_against(write_scaled(WIDE, tmp_path, layout)[1], file, "nvfp4" in layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["mxfp8", "nvfp4-inkling"])
def test_inklings_experts_are_read_as_transformers_reads_them(tmp_path, layout):
    folder, _ = write_scaled(FIXTURES / "models/inkling2_loop", tmp_path, layout, re.compile(r"w\d+_weight$"))
    (folder / "config.json").write_bytes((FIXTURES / "models/inkling2_loop/config.json").read_bytes())
    theirs = judge_of(folder).model.layers[1].mlp.experts.down_proj.detach().flatten(0, 1)
    with closing(Tensors(find_model(folder).places)) as tensors:
        ours = tensors.matrix("layers.1.mlp.experts.w2_weight", *theirs.shape).floats()
    assert np.allclose(ours, theirs, rtol=1e-6, atol=0)
    if layout == "mxfp8":
        assert gap_to(folder, folder) < 1e-3


@pytest.mark.slow
def test_the_shards_of_an_ngram_table_share_one_scale(tmp_path):
    folder, twin = (copy_with(tmp_path / name, "qwen4_exp") for name in ("fp8", "twin"))
    stored, plain = (load_file(each / "model.safetensors") for each in (folder, twin))
    shards = [name for name in stored if ".shard_" in name]
    for name in shards:
        stored[name] = (stored[name].float() / 0.003).to(FP8)
        plain[name] = stored[name].float() * 0.003
    stored[re.sub(r"shard_\d+\.weight", "weight_scale", shards[0])] = torch.tensor(0.003)
    save_file(stored, folder / "model.safetensors")
    save_file(plain, twin / "model.safetensors")
    assert len(shards) > 1 and gap_to(twin, folder) < 1e-3


@pytest.mark.parametrize("shape", [(3, 200, 288), (70, 16 * 11), (300, 1024)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matrices_of_any_size_keep_their_values_and_stay_small(tmp_path, layout, shape):
    source, name = copy_with(tmp_path, "qwen3"), "layers.0.mlp.up_proj.weight"
    torch.manual_seed(0)
    save_file({name: torch.randn(shape) * torch.rand(*shape[:-1], 1)}, source / "model.safetensors")
    folder, twin = write_scaled(source, tmp_path, layout, ROUNDED)
    expected = load_file(twin / "model.safetensors")[name].flatten(0, -2)
    with closing(Tensors(find_model(folder).places)) as tensors:
        matrix = tensors.matrix(name, *expected.shape).take(np.arange(len(expected))[::-1])
        assert np.allclose(matrix.floats()[::-1], expected, rtol=1e-6, atol=0)
        bits = 8 * plan_matrix(matrix, "body", 1, None).panel_bytes / 16 / shape[-1]
    assert bits < (5.5 if "nvfp4" in layout else 10)


def test_a_scale_serves_any_type_and_is_part_of_the_fingerprint(tmp_path):
    metadata, tensors = gguf_files.read(FOLDER / "qwen3-BF16.gguf")
    names = []
    for factor in (2.0, 4.0):
        scale = np.array([factor], np.float32), None
        file = gguf_files.write(tmp_path / f"{factor}", metadata, tensors | {"blk.0.attn_v.scale": scale})
        golden.run(str(file), tmp_path / "cache")
        names.append(golden.fingerprints(tmp_path / "cache"))
    assert [len(each) for each in names] == [1, 2]
    tensors |= {"blk.0.attn_v.scale": scale, "blk.0.attn_output.scale": (1 / scale[0], None)}
    undone = dict(top(gguf_files.write(tmp_path / "undone", metadata, tensors)))
    assert max(abs(value - undone[token]) for token, value in top("qwen3-BF16.gguf")) < 1e-5


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "INT4_AWQ"),
        (compressed_tensors("pack-quantized", type="int", num_bits=4), "int4"),
        (
            compressed_tensors("float-quantized") | {"transform_config": {"config_groups": {}}},
            "transform_config",
        ),
    ],
)
def test_other_quantisations_are_refused_by_name(tmp_path, config, cause):
    with pytest.raises(ModelError, match=f"{cause}.* safetensors are not supported"):
        find_model(copy_with(tmp_path, "qwen3", quantization_config=config))


@pytest.mark.parametrize(
    ("ending", "value", "cause"),
    [
        ("weight_scale", torch.tensor(float("nan")), "NaN or infinite"),
        ("weight_scale", torch.ones(5), "do not cut"),
        ("weight_scale_2", torch.ones(5), "5 scales"),
        ("weight_scale", torch.ones(32, 2), "multiple of 32 columns"),
        ("per_layer_input_scale", torch.ones(1), "per_layer_input_scale has no part"),
        ("weight_zero_point", torch.ones(1), "weight_zero_point has no part"),
        ("weight", torch.ones(32, 32).to(torch.float8_e5m2), "is F8_E5M2"),
        ("weight", torch.ones(32, 16).to(torch.uint8), "other than NVFP4"),
    ],
)
def test_scales_that_cannot_be_applied_are_named(tmp_path, ending, value, cause):
    file = write_scaled(FIXTURES / "models/qwen3", tmp_path, "fp8-tensor")[0] / "model.safetensors"
    save_file(load_file(file) | {f"model.layers.0.mlp.up_proj.{ending}": value}, file)
    with pytest.raises(ModelError, match=cause):
        weight_sizes(find_model(file.parent))


def test_a_nan_among_the_codes_is_refused(tmp_path):
    file = write_scaled(FIXTURES / "models/qwen3", tmp_path, "fp8-tensor")[0] / "model.safetensors"
    damaged = torch.full((32, 32), torch.nan).to(FP8)
    save_file(load_file(file) | {"model.layers.0.mlp.up_proj.weight": damaged}, file)
    with pytest.raises(ModelError, match="up_proj.weight is damaged"):
        Engine(file.parent, cache_memory="8MiB")
