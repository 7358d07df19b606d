"""Gemma 3 loads as each of its sizes is published."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.judge import gap, judge_of
from tests.support.scripts.golden import FIXTURES, PROMPT, REQUEST
from tests.support.weights import gguf_files
from tests.support.weights.model_files import copy_with
from warmstate import Engine
from warmstate.core.backend_choice import find_model
from warmstate.models.hub.locate import Location
from warmstate.models.model import read_model

SOURCE = FIXTURES / "models/gemma3"
STRETCHED = {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
SMALL = {"hidden_size": 1152, "num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1}
LARGE = {"hidden_size": 5376, "num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16}
# These leave out transformers' defaults, as the published configs do.
SIZES = {
    "1b": SMALL | {"sliding_window": 512, "sliding_window_pattern": 6, "max_position_embeddings": 32768},
    "4b": STRETCHED | {"hidden_size": 2560, "num_hidden_layers": 34},
    "27b": STRETCHED | LARGE | {"head_dim": 128, "query_pre_attn_scalar": 168},
}


@pytest.mark.parametrize("size", SIZES)
def test_a_config_that_leaves_its_defaults_out_is_read_as_transformers_reads_it(tmp_path, size):
    folder, text_config = copy_with(tmp_path, "gemma3"), SIZES[size] | {"intermediate_size": 64}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text_config}))
    short = find_model(folder)
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    whole = find_model(folder)
    assert whole.settings["layer_types"] and whole.settings["rope_parameters"]
    assert (short.memory, short.rope.context_length) == (whole.memory, whole.rope.context_length)
    assert short.config.vocab_size == whole.config.vocab_size


def test_the_older_keys_and_the_multimodal_layout_match_transformers(tmp_path):
    older = {"rope_parameters": None, "rope_theta": 5e4, "rope_local_base_freq": 100.0, "layer_types": None}
    older |= {"rope_scaling": STRETCHED["rope_scaling"], "sliding_window_pattern": 3}
    text_only = copy_with(tmp_path, "gemma3", **older, query_pre_attn_scalar=21)
    folder = shutil.copytree(text_only, tmp_path / "multimodal")
    config = {"model_type": "gemma3", "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"language_model.{name}": x for name, x in load_file(SOURCE / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors")
    with Engine(folder, kv_dtype="float32", cache_memory="4MiB") as engine:
        assert gap(judge_of(text_only), PROMPT, engine.generate(PROMPT, **REQUEST)) < 1e-3


def from_gguf(tmp_path, changes):
    keys = {f"gemma3.{key}": value for key, value in changes.items()}
    file = gguf_files.changed(FIXTURES / "gguf/gemma3-BF16.gguf", tmp_path / "file", **keys)
    return read_model(Location("file", file))


def test_a_gguf_file_of_the_27b_scales_its_queries_by_its_width_over_its_heads(tmp_path):
    sizes = {"embedding_length": 5376, "attention.head_count": 32}
    for layers, scalar in ((62, 168), (48, 16)):
        memory = from_gguf(tmp_path, sizes | {"block_count": layers}).memory
        assert [shape.scale for shape in memory.attention_groups] == [scalar**-0.5] * 2


@pytest.mark.parametrize(
    ("key", "value", "window_layers"),
    [
        ("sliding_window_pattern", 2, 4),
        ("sliding_window_pattern", [True] + [False] * 6, 1),
        ("sliding_window", None, 0),
    ],
)
def test_a_gguf_file_may_give_its_own_pattern_of_windows(tmp_path, key, value, window_layers):
    memory = from_gguf(tmp_path, {f"attention.{key}": value}).memory
    assert sum(map(len, memory.window_groups.values())) == window_layers


def test_the_cap_in_ollamas_file_of_the_1b_is_a_mistake(tmp_path):
    keys = {"block_count": 26, "final_logit_softcapping": 30.0}
    assert from_gguf(tmp_path, keys).config.scales.logit_cap == 30
    assert from_gguf(tmp_path, keys | {"rope.global.freq_base": 1e6}).config.scales.logit_cap == 0
