"""Seeded, random-weight models of every family, for tests and benchmarks.

    python -m tests.models NAME OUT_DIR

Their text is nonsense, and their arithmetic is the real models'. Decay gates remember 20 to 2,000 tokens:
default weights forget at once, and would hide a wrongly restored state. Greedy decoding emits whole
words and never EOS. The tokenizer is SmolLM2's. The name `talking` gives the model of talking.py.
With `+head` after its name, a Qwen hybrid gets a draft head.
"""

import json
import math
import re
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.talking import make_talking_hybrid

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TEMPLATES = Path(__file__).parent / "templates"


def attention(layers, hidden, mlp, heads, kv_heads, head_dim, **rest):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    return {
        **sizes,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        **rest,
    }


def delta(sizes, key_heads, value_heads, width, sections=True, **rest):
    pairs = sizes["head_dim"] // 8
    rope = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
    if sections:
        third = math.ceil(pairs / 3)
        rope |= {"mrope_interleaved": True, "mrope_section": [third, third, pairs - 2 * third]}
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return {
        **sizes,
        **heads,
        "linear_key_head_dim": width,
        "linear_value_head_dim": width,
        "rope_parameters": rope,
        **rest,
    }


def mixture(count, used, width):
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return {"num_experts": count, "num_experts_per_tok": used, **widths}


def mamba(sizes, kinds, heads, state, **rest):
    sizes = {name: value for name, value in sizes.items() if name != "head_dim"}
    scales = {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
    }
    layer_types = ["full_attention" if kind == "A" else "linear_attention" for kind in kinds]
    shared = {"shared_intermediate_size": sizes["intermediate_size"], "num_local_experts": 0}
    return {
        **sizes,
        **scales,
        **shared,
        "layer_types": layer_types,
        "mamba_n_heads": heads,
        "mamba_d_state": state,
        **rest,
    }


TINY = attention(4, 64, 128, 4, 2, 32)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "tiny": ("qwen3_5_text", delta(TINY, 2, 4, 32)),
    # For prompts of tens of thousands of tokens, whose cost is nearly all attention.
    "one-head": ("qwen3_5_text", delta(attention(4, 64, 128, 1, 1, 32), 2, 4, 32)),
    "small": ("qwen3_5_text", delta(attention(8, 512, 1536, 4, 2, 128), 8, 8, 64)),
    "moe": ("qwen3_5_moe_text", delta(TINY, 2, 4, 32, **mixture(8, 3, 48))),
    "next": (
        "qwen3_next",
        delta(TINY, 2, 4, 32, False, mlp_only_layers=[1], norm_topk_prob=False, **mixture(8, 2, 32)),
    ),
    "granite": ("granitemoehybrid", mamba(TINY, "MMAM", 4, 32, mamba_n_groups=2, num_local_experts=4)),
    "granite-dense": ("granitemoehybrid", mamba(TINY, "MAMM", 2, 16, position_embedding_type="rope")),
    "qwen3": ("qwen3", attention(2, 64, 100, 4, 2, 48, tie_word_embeddings=False)),
    "qwen2": ("qwen2", attention(2, 64, 100, 4, 2, 16, rope_parameters=YARN)),
    "qwen3-moe": ("qwen3_moe", attention(2, 64, 96, 4, 2, 32, mlp_only_layers=[0], **mixture(8, 3, 48))),
    "yarn": ("qwen3_5_text", delta(TINY, 2, 4, 32, rope_parameters=YARN | {"partial_rotary_factor": 0.5})),
    "biased": ("llama", attention(2, 64, 100, 4, 2, 16, attention_bias=True)),
    "llama3": (
        "llama",
        {**TINY, "rope_parameters": {**LLAMA3_ROPE, "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    # For benchmarks.
    "0.8b": ("qwen3_5_text", delta(attention(24, 1024, 3584, 8, 2, 256), 16, 16, 128, vocab_size=248320)),
    "moe-3b": (
        "qwen3_5_moe_text",
        delta(attention(12, 2048, 512, 16, 2, 256), 16, 32, 128, **mixture(64, 8, 512)),
    ),
    # The layers of Qwen3.8-27B and Qwen3.5-35B-A3B. A full vocabulary would outweigh so few of them.
    "27b-cut": ("qwen3_5_text", delta(attention(4, 5120, 17408, 24, 4, 256), 16, 48, 128)),
    "35b-a3b-cut": (
        "qwen3_5_moe_text",
        delta(attention(4, 2048, 512, 16, 2, 256), 16, 32, 128, **mixture(256, 8, 512)),
    ),
    "granite-1b": (
        "granitemoehybrid",
        mamba(attention(30, 1536, 4096, 12, 4, 128), "MMMMMAMMMM" * 3, 48, 128, num_experts_per_tok=0),
    ),
}


@torch.no_grad()
def initialise(model, word_ids):
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(-torch.linspace(math.log(20), math.log(2000), len(weight)))
        elif name.endswith("dt_bias"):
            weight.fill_(0.5)
        elif weight.ndim == 1:  # off their neutral value, so that a skipped weight shows
            weight.add_(0.1 * torch.randn_like(weight))
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    head = model.get_output_embeddings().weight
    scale = torch.full((len(head), 1), 0.25)
    scale[word_ids] = 1.0
    head.mul_(scale)


def make_model(name, folder, seed=0):
    if name == "talking":
        make_talking_hybrid(SMOLLM2, folder)
        return
    model_type, settings = MODELS[name.removesuffix("+head")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(TAGS)
    template = "xml_calls.jinja" if model_type.startswith("qwen3_5") else "json_calls.jinja"
    tokenizer.chat_template = (TEMPLATES / template).read_text()
    tokenizer.model_max_length = 262144
    common = {"vocab_size": 49216, "max_position_embeddings": 262144, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(
        model_type, **common | settings, eos_token_id=tokenizer.eos_token_id
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    initialise(model, [i for token, i in tokenizer.get_vocab().items() if re.fullmatch("Ġ[a-z]{3,}", token)])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if name.endswith("+head"):
        add_draft_head(folder)


def add_draft_head(folder):
    """A random one, shaped like the last layer, under the names that Qwen publishes."""
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    hidden, last = config["hidden_size"], f"layers.{config['num_hidden_layers'] - 1}."
    shapes = {
        f"layers.0.{name.partition(last)[2]}": each.shape for name, each in tensors.items() if last in name
    }
    shapes["fc.weight"] = (hidden, 2 * hidden)
    shapes |= {
        f"{name}.weight": (hidden,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    for name, shape in shapes.items():
        deviation = shape[-1] ** -0.5 if len(shape) > 1 else 0.1
        tensors[f"mtp.{name}"] = (deviation * torch.randn(shape)).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}, indent=2))


def publish(source, folder):
    """The same Qwen3.5 model, laid out as the published multimodal repositories are."""
    folder.mkdir()
    tensors = {"model.visual.merger.weight": torch.ones(3, 5), "mtp.fc.weight": torch.ones(2, 2)}
    for name, tensor in load_file(source / "model.safetensors").items():
        exact = name.endswith(("A_log", "linear_attn.norm.weight"))
        name = "model.language_model." + name.removeprefix("model.").removeprefix("language_model.")
        tensors[name] = tensor.float() if exact else tensor
    shard = "model.safetensors-00001-of-00001.safetensors"
    save_file(tensors, folder / shard)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(tensors, shard)})
    )
    text_config = json.loads((source / "config.json").read_text()) | {"eos_token_id": 0}
    config = {
        "model_type": "qwen3_5",
        "text_config": text_config,
        "tie_word_embeddings": True,
        "vision_config": {},
    }
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_bytes((source / name).read_bytes())


if __name__ == "__main__":
    make_model(sys.argv[1], Path(sys.argv[2]))
