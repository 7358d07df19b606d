"""Judges each published config, with its sizes shrunk and all else as it is, against transformers."""

import json

import pytest
from transformers import AutoConfig

from tests.support.judge import BASE, GREEDY, OPTIONS, gap, judge_of
from tests.support.models import save_random_model
from tests.support.weights.mxfp4 import pack_experts, round_experts
from warmstate import Engine

# No size may be larger than these.
SIZES = {
    **dict.fromkeys(("hidden_size", "block_dim", "conv_dim", "ple_embed_dim", "global_head_dim"), 64),
    **dict.fromkeys(("intermediate_size", "block_ff_dim", "block_multiple_of", "hc_lowrank"), 32),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim", "indexer_head_dim"), 32),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "mamba_head_dim", "ssm_state_size"), 32),
    **dict.fromkeys(("num_attention_heads", "num_heads", "linear_num_value_heads", "mamba_num_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads", "n_groups"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 12),
    **dict.fromkeys(("sliding_window", "indexer_budget", "ngram_vocab_size_base"), 48),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 49216),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 2),
    "num_hidden_layers": 6,
}
PUBLISHED = [
    *("Qwen3.8-Flash-Next", "gemma-4-26B-A4B", "gpt-oss-20b", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    *("LFM2.5-350M", "LFM2.5-8B-A1B"),
]


def shrunk(settings):
    small = {
        key: min(value, SIZES[key]) if key in SIZES and value else value for key, value in settings.items()
    }
    for key in {"layer_types", "hybrid_override_pattern"} & set(small):
        small[key] = small[key][: SIZES["num_hidden_layers"]]
    return small


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_loads_and_matches_transformers(shared, tmp_path, name):
    config = json.loads((shared / f"data/configs/{name}.config.json").read_text())
    text_config = shrunk(config.get("text_config", config))
    settings = {key: value for key, value in text_config.items() if key not in ("model_type", "auto_map")}
    is_packed = settings.pop("quantization_config", None)
    save_random_model(AutoConfig.for_model(text_config["model_type"], **settings), tmp_path)
    judge = judge_of(tmp_path)
    if is_packed:
        round_experts(judge)
        pack_experts(tmp_path)
    published = config | {"text_config": text_config} if "text_config" in config else text_config
    (tmp_path / "config.json").write_text(json.dumps(published))
    # The CPU backend would round the activations that meet MXFP4.
    backend = {"backend": "torch", "device": "cpu"} if is_packed else {}
    with Engine(tmp_path, **OPTIONS, **backend) as engine:
        assert gap(judge, BASE[:90], engine.generate(BASE[:90], **GREEDY)) < 1e-3
