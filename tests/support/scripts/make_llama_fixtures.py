"""This script writes what tests/fixtures/llama lacks, with llama.cpp's converter.

    python -m tests.support.scripts.make_llama_fixtures LLAMA_CPP_SOURCE

The models are random and very small. Only their GGUF files are kept, and in expected.json what transformers
says of them.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support import FIXTURES
from tests.support.judge import judge_of
from tests.support.models import delta, mamba, mixture, ngrams, qwen4
from tests.support.scripts.golden import PROMPT
from tests.support.scripts.make_fixtures import GRANITE, HYBRID, KEPT, PLAIN, UNTIED, Tools, save_model

FOLDER = FIXTURES / "llama"
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "pad_token_id": 0, **UNTIED}
SIZES |= {"bos_token_id": 0, "num_attention_heads": 2, "num_key_value_heads": 2}
MLA = {"kv_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
DEEPSEEK = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "q_lora_rank": 32}
DEEPSEEK |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
DEEPSEEK |= {"scoring_func": "sigmoid"}
KIMI = {"num_experts": 4, "num_experts_per_token": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
KIMI |= {"moe_router_activation_func": "sigmoid"}
KIMI_LAYERS = {"kda_layers": [1], "full_attn_layers": [2]}
KIMI_LAYERS |= {"num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 4}
FALCON = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16, "head_dim": 16}
WIDE_GRANITE = PLAIN | {"intermediate_size": GRANITE["shared_intermediate_size"]}

# Our kernels have none of these architectures.
FOREIGN = {
    "falcon_h1": ("falcon_h1", SIZES | FALCON),
    "kimi_linear": ("kimi_linear", SIZES | MLA | KIMI | {"linear_attn_config": KIMI_LAYERS}),
    "deepseek": ("deepseek_v3", SIZES | MLA | DEEPSEEK),
    "mamba": ("mamba", {"num_hidden_layers": 2, "hidden_size": 32}),
}
# llama.cpp cannot load the files of these names in fixtures/gguf, whose shapes no published model has.
AS_PUBLISHED = {
    # Every row of the embedding has a token.
    "gemma4_moe": ("gemma4_text", KEPT["gemma4_moe"][1] | {"vocab_size": 316}),
    "gemma4_shared": (
        "gemma4_text",
        KEPT["gemma4_shared"][1] | {"vocab_size": 316, "vocab_size_per_layer_input": 316},
    ),
    # A dense model gives its two widths the same value.
    "granite_dense": ("granitemoehybrid", mamba(WIDE_GRANITE, "MA", 4, 16, num_experts_per_tok=0, **GRANITE)),
    "granite_attention": (
        "granitemoehybrid",
        mamba(WIDE_GRANITE, "AA", 4, 16, num_experts_per_tok=0, position_embedding_type="rope", **GRANITE),
    ),
    # The converter must not see the experts that transformers adds to a dense model's config.
    "nemotron_h": KEPT["nemotron_h"],
    # The n-gram embedding is as wide as the hidden state.
    "qwen4_exp": (
        "qwen4_exp_text",
        qwen4(delta(HYBRID, 2, 4, 16), 16, 32, **mixture(4, 2, 32), **ngrams([1], 32, 2, rows=50)),
    ),
}


def lay_out_as_published(folder):
    """Undoes what transformers does differently from the publishers of three families.

    Without a model type, the converter reads a config as it is written, and not through transformers.
    """
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "nemotron_h":
        config = {
            key: value for key, value in config.items() if not re.search("model_type|expert|moe|group$", key)
        }
    elif config["model_type"] == "qwen4_exp_text":
        del config["model_type"]  # Otherwise transformers renames the layer types, and the indexer is lost.
    elif config["model_type"] == "kimi_linear":
        tensors = load_file(folder / "model.safetensors")
        dense = {name.replace(".0.block_sparse_moe.", ".0.mlp."): each for name, each in tensors.items()}
        save_file(dense, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def main(source):
    tools, record = Tools(source, binaries=""), FOLDER / "expected.json"
    FOLDER.mkdir(exist_ok=True)
    expected = json.loads(record.read_text()) if record.exists() else {}
    for name, description in (FOREIGN | AS_PUBLISHED).items():
        if name in expected:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / name
            save_model(folder, *description)
            logits = judge_of(folder)(torch.tensor([PROMPT])).logits[0, -1]
            lay_out_as_published(folder)
            tools.convert(folder, FOLDER / f"{name}.gguf", "f16")
        expected[name] = [round(value, 4) for value in logits.log_softmax(-1).tolist()]
        record.write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
