"""Everything that a model's files declare is applied, harmless, or refused by name."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.scripts.golden import FIXTURES
from tests.support.weights import gguf_files
from tests.support.weights.model_files import FOLDER, OWN_KERNELS, copy_with, top
from warmstate.core.backend_choice import find_model
from warmstate.errors import ModelError
from warmstate.models.formats.gguf import read_gguf
from warmstate.models.inventory import weight_sizes


def changed(tmp_path, name, changes):
    return gguf_files.changed(FOLDER / f"{name}-BF16.gguf", tmp_path / "file", **changes)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_5", "prism.offsets.version", 1),
        ("lfm2", "lfm2.attention.sliding_window", 8),
        ("lfm2", "lfm2.decision.block_count", 1),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1),
        ("qwen3", "qwen3.attention.causal", False),
        ("qwen3", "qwen3.pooling_type", 1),
        ("qwen3", "qwen3.attention.value_length", 32),
        ("qwen3", "qwen3.a_key_of_next_year", 0.5),
        ("qwen3_moe", "qwen3moe.expert_weights_scale", 2.5),
        ("qwen3_moe", "qwen3moe.expert_group_count", 2),
        ("qwen3_5", "qwen35.ssm.v_head_reordered", False),
        ("qwen3_next", "qwen3next.ssm.v_head_reordered", True),
        ("qwen2", "qwen2.rope.scaling.attn_factor", 1.2),
        ("qwen2", "qwen2.rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen4_exp", "qwen4exp.attention.compress_ratios", [2, 4]),
        ("llama3", "llama.attention.rope_pattern", [True, False]),
        ("llama3", "llama.attention.scale", 0.3),
        ("llama3", "llama.rope.scaling.factor", 2.0),
        ("gpt_oss", "gpt-oss.rope.freq_base_swa", 1e4),
        ("gpt_oss", "gpt-oss.attention.sliding_window_pattern", 4),
        ("gemma3", "gemma3.attn_logit_softcapping", 50.0),
        ("gemma4_moe", "gemma4.rope.dimension_count_swa", 8),
        ("granite_attention", "granite.attention.sliding_window", 8),
        ("qwen3", "tokenizer.ggml.normalizer.lowercase", True),
        ("qwen3", "tokenizer.ggml.metaspace.prepend_scheme", "first"),
        ("qwen3", "general.sampling.mirostat", 2),
        ("qwen3", "general.sampling.xtc_probability", 0.5),
        ("qwen3", "general.sampling.sequence", "top_p;top_k"),
    ],
)
def test_a_gguf_key_that_is_not_applied_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(ModelError, match=".*".join(key.split(".")[1:])):
        find_model(changed(tmp_path, name, {key: value}), OWN_KERNELS)


def test_gguf_keys_that_ask_for_nothing_change_nothing(tmp_path):
    keys = {"attention.causal": True, "attention.sliding_window": 1 << 20, "pooling_type": 0}
    keys |= {"attention.max_alibi_bias": 0.0, "expert_weights_norm": True, "vision.block_count": 3}
    notes = {"general.quantized_by": "x", "quantize.imatrix.file": "x", "someone.url": "x"}
    notes |= {"general.sampling.mirostat": 0, "general.sampling.xtc_threshold": 0.1}
    file = changed(tmp_path, "qwen3", {f"qwen3.{key}": value for key, value in keys.items()} | notes)
    model, plain = find_model(file), find_model(FOLDER / "qwen3-BF16.gguf")
    assert (model.settings, model.sampling) == (plain.settings, plain.sampling)


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.scale_linear"])
def test_a_rope_factor_with_no_type_is_linear_as_in_llama_cpp(tmp_path, key):
    changes = {"gemma3.rope.scaling.type": None, "gemma3.rope.scaling.factor": None} | {f"gemma3.{key}": 8.0}
    assert top(changed(tmp_path, "gemma3", changes)) == top("gemma3-BF16.gguf")


def test_nemotrons_epsilon_is_read_under_either_name(tmp_path):
    keys = {"layer_norm_rms_epsilon": None, "layer_norm_epsilon": 0.25}
    changes = {f"nemotron_h_moe.attention.{key}": value for key, value in keys.items()}
    assert find_model(changed(tmp_path, "nemotron_h_moe", changes)).config.rms_norm_eps == 0.25


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3", "is_causal", False),
        ("qwen3", "use_sliding_window", True),
        ("qwen3", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "attn_output_gate", False),
        ("lfm2", "sliding_window", 8),
        ("lfm3", "head_dim", 1 << 30),
        ("lfm3", "conv_L_cache", 1),
        ("llama3", "attention_chunk_size", 8),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma4_moe", "use_bidirectional_attention", "all"),
        ("gemma4_moe", "per_layer_config", {"1": {"sliding_window": 8}}),
    ],
)
def test_a_config_key_that_is_not_applied_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(ModelError, match=key):
        weight_sizes(find_model(copy_with(tmp_path, name, **{key: value})))


def test_no_published_config_is_refused(shared, tmp_path):
    folder = copy_with(tmp_path, "qwen3")
    for config in (shared / "data/configs").glob("*.config.json"):
        shutil.copy(config, folder / "config.json")
        assert find_model(folder).memory.paged_groups


def test_a_qwen_hybrid_rotates_a_quarter_of_each_head_unless_its_config_says_otherwise(tmp_path):
    folder = copy_with(
        tmp_path, "qwen3_next", partial_rotary_factor=None, rope_parameters={"rope_theta": 1e7}
    )
    assert find_model(folder).memory == find_model(FIXTURES / "models/qwen3_next").memory


def with_tensor(tmp_path, model, name):
    folder = copy_with(tmp_path, model)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: tensors["model.norm.weight"].clone()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "model.norm.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.2.mlp.up_proj.weight",
        "score.weight",
    ],
)
def test_a_tensor_that_would_stay_unread_is_refused_by_name(tmp_path, name):
    with pytest.raises(ModelError, match=name):
        weight_sizes(find_model(with_tensor(tmp_path, "llama3", name)))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("llama3", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gemma3", "vision_tower.vision_model.post_layernorm.weight"),
        ("gemma3", "multi_modal_projector.mm_soft_emb_norm.weight"),
        ("gemma4_shared", "model.embed_audio.embedding_projection.weight"),
        ("gemma4_shared", "model.layers.3.self_attn.k_norm.weight"),
    ],
)
def test_published_leftovers_and_towers_are_passed_over(tmp_path, model, name):
    plain = weight_sizes(find_model(FIXTURES / "models" / model))
    assert weight_sizes(find_model(with_tensor(tmp_path, model, name))) == plain


@pytest.mark.parametrize(
    "name",
    ["blk.0.attn_q.weight", "blk.0.ffn_gate_inp.weight", "blk.1.ffn_norm.weight", "blk.2.attn_norm.weight"],
)
def test_a_gguf_tensor_that_would_stay_unread_is_refused_by_name(tmp_path, name):
    metadata, tensors = gguf_files.read(FOLDER / "qwen3_5-BF16.gguf")
    file = gguf_files.write(tmp_path / "file", metadata, tensors | {name: tensors["output_norm.weight"]})
    with pytest.raises(ModelError, match=name):
        find_model(file, OWN_KERNELS)


def test_gguf_tensors_that_overlap_or_share_a_name_are_refused(tmp_path):
    source, file = FOLDER / "qwen3-BF16.gguf", tmp_path / "file"
    content, name = source.read_bytes(), b"blk.1.attn_norm.weight"
    offset = content.index(name) + len(name) + 16  # Its one dimension and its type come first.
    earlier = int.from_bytes(content[offset : offset + 8], "little") - 32
    file.write_bytes(content[:offset] + earlier.to_bytes(8, "little") + content[offset + 8 :])
    with pytest.raises(ModelError, match=r"and blk\.1\.attn_norm\.weight overlap"):
        read_gguf(file)
    file.write_bytes(content.replace(name, b"blk.0.attn_norm.weight"))
    with pytest.raises(ModelError, match=r"two tensors named blk\.0\.attn_norm\.weight"):
        read_gguf(file)


@pytest.mark.parametrize(("shifts", "cause"), [((-2, -2), "overlap"), ((0, -2), "do not match its shape")])
def test_safetensors_that_overlap_are_refused(tmp_path, shifts, cause):
    file = copy_with(tmp_path, "qwen3") / "model.safetensors"
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    entry = header["model.norm.weight"]
    entry["data_offsets"] = [sum(pair) for pair in zip(entry["data_offsets"], shifts, strict=True)]
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
    with pytest.raises(ModelError, match=rf"model\.norm\.weight {cause}"):
        find_model(file.parent)
