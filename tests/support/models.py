"""Makes seeded, random-weight models of every family, for tests and benchmarks.

    python -m tests.support.models NAME OUT_DIR

Their text is nonsense, and their arithmetic is the real models'. Decay gates remember 20 to 2,000 tokens:
default weights forget at once, and would hide a wrongly restored state. Greedy decoding emits whole
words and never EOS. The tokenizer is SmolLM2's. `talking` and `vision` are the models of talking.py and
vision_model.py. With `+head` after its name, a Qwen hybrid gets an MTP head. `bonsai-cut` is `27b-cut`
with the rotation of Ternary Bonsai 2.
"""

import json
import math
import re
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import FIXTURES
from tests.support.weights.rotated import write_rotated
from tests.support.weights.talking import make_talking_hybrid
from tests.support.weights.vision_model import make_vision_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = 2  # This is an id in its vocabulary.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TEMPLATES = FIXTURES / "templates"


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
    layer_types = ["full_attention" if kind == "A" else "linear_attention" for kind in kinds]
    shared = {"shared_intermediate_size": sizes["intermediate_size"], "num_local_experts": 0}
    return {
        **sizes,
        **GRANITE_SCALES,
        **shared,
        "layer_types": layer_types,
        "mamba_n_heads": heads,
        "mamba_d_state": state,
        **rest,
    }


def qwen4(sizes, width, budget, **rest):
    indexer = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": width}
    indexer |= {"indexer_budget": budget, "indexer_compress_ratio": 4}
    return {**sizes, **indexer, "hc_lowrank": 32, "output_gate_type": "sigmoid", **rest}


def ngrams(layers, width, heads, rows=500):
    table = {"ngram_vocab_size_base": rows, "split_ngram_parts": 3}
    return {"ple_layer_ids": layers, "ple_embed_dim": width, "heads_per_ngram": heads, **table}


def gemma(sizes, kinds, window, global_head_dim, **rest):
    return {
        **sizes,
        "layer_types": ["full_attention" if kind == "A" else "sliding_attention" for kind in kinds],
        "sliding_window": window,
        "global_head_dim": global_head_dim,
        "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 0,
        **rest,
    }


def gemma3(sizes, kinds, window, **rest):
    """Only the full layers have their RoPE stretched, as in the larger published models."""
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    }
    return {
        **sizes,
        "num_hidden_layers": len(kinds),
        "layer_types": ["full_attention" if kind == "A" else "sliding_attention" for kind in kinds],
        "sliding_window": window,
        "rope_parameters": ropes,
        "final_logit_softcapping": 20.0,
        **rest,
    }


def gemma_mixture(count, used, width, kv_heads):
    heads = {"attention_k_eq_v": True, "num_global_key_value_heads": kv_heads}
    experts = {"num_experts": count, "top_k_experts": used, "moe_intermediate_size": width}
    return {"enable_moe_block": True, **heads, **experts}


def nemotron(sizes, pattern, heads, head_dim, state, groups, **rest):
    scan = {"mamba_num_heads": heads, "mamba_head_dim": head_dim, "ssm_state_size": state, "n_groups": groups}
    return {**sizes, **scan, "hybrid_override_pattern": pattern, "tie_word_embeddings": False, **rest}


def nemotron_mixture(count, used, width):
    widths = {"moe_intermediate_size": width, "moe_shared_expert_intermediate_size": 2 * width}
    return {"n_routed_experts": count, "num_experts_per_tok": used, "routed_scaling_factor": 2.5, **widths}


def lfm2(sizes, kinds, **rest):
    sizes = {name: value for name, value in sizes.items() if name != "head_dim"}
    return {**sizes, "layer_types": ["full_attention" if kind == "A" else "conv" for kind in kinds], **rest}


def lfm3(sizes, kinds, window, **rest):
    names = {"A": "full_attention", "S": "sliding_attention", "C": "conv"}
    layers = {"num_hidden_layers": len(kinds), "layer_types": [names[kind] for kind in kinds]}
    return {**sizes, **layers, "sliding_window": window, "pad_token_id": None, "bos_token_id": None, **rest}


def inkling(sizes, kinds, window, count, used, loop=None, **rest):
    """`loop` has the first looped layer, the one after the last, the passes and the gates' rank."""
    sliding = {
        f"swa_{name}": sizes[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim")
    }
    settings = {
        **sizes,
        **sliding,
        "num_hidden_layers": len(kinds),
        "layer_types": ["hybrid" if kind == "A" else "hybrid_sliding" for kind in kinds],
        "sliding_window_size": window,
        "n_routed_experts": count,
        "num_experts_per_tok": used,
        "unpadded_vocab_size": 49158,  # The tokenizer has so many.
        "tie_word_embeddings": False,
    }
    if loop:
        names = ("core_start", "core_end", "num_passes", "gate_rank")
        settings["loop_config"] = dict(zip(names, loop, strict=True)) | {"is_varloop": False}
    return settings | rest


# With these limits, a small model's short prompts meet every clip, cap and scale.
INKLING_LIMITS = {
    "qk_l2_clip_threshold": 4.0,
    "rel_l2_clip_threshold": 2.5,
    "rel_extent": 45,
    "log_scaling_n_floor": 20,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.0,
    "final_logit_softcapping": 8.0,
    "n_layers_per_attn_res_block": 2,
}
ODD_INKLING = {
    "swa_num_attention_heads": 6,
    "swa_num_key_value_heads": 3,
    "swa_head_dim": 16,
    "d_rel": 5,
    "conv_kernel_size": 3,
    "n_layers_per_attn_res_block": 3,
    "rel_extent": 150,
}
GRANITE_SCALES = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
SHARED_KEYS = {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 16}
LFM2_MIXTURE = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "num_dense_layers": 1,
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
    # This serves prompts of tens of thousands of tokens, whose cost is nearly all attention.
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
    "qwen4": ("qwen4_text", qwen4(delta(TINY, 2, 4, 32), 32, 72, output_gate_type="silu", hc_count=2)),
    "qwen4-moe": (
        "qwen4_moe_text",
        qwen4(delta(TINY, 2, 4, 32), 16, 66, **mixture(8, 3, 48), indexer_compress_ratio=3),
    ),
    "qwen4-exp": (
        "qwen4_exp_text",
        qwen4(delta(TINY, 2, 4, 32), 32, 136, **mixture(8, 3, 48), **ngrams([2, 3], 64, 2)),
    ),
    "gemma": ("gemma4_text", gemma(TINY, "SSSA", 140, 64, **gemma_mixture(8, 3, 48, 1))),
    "gemma-small": ("gemma4_text", gemma(TINY | {"num_hidden_layers": 6}, "SSASSA", 40, 512, **SHARED_KEYS)),
    "gemma-unified": ("gemma4_unified_text", gemma(TINY, "SASA", 64, 32)),
    "gemma3": ("gemma3_text", gemma3(TINY, "SSAS", 136, query_pre_attn_scalar=21)),
    "gpt-oss": ("gpt_oss", TINY | {"num_local_experts": 6, "sliding_window": 72, "swiglu_limit": 1.5}),
    "nemotron": ("nemotron_h", nemotron(TINY, "ME*EM-", 4, 32, 16, 2, **nemotron_mixture(8, 3, 48))),
    "nemotron-latent": (
        "nemotron_h",
        nemotron(TINY, "MEM*", 4, 16, 32, 1, **nemotron_mixture(8, 3, 48), moe_latent_size=32),
    ),
    "lfm2": ("lfm2", lfm2(TINY, "CCAC", block_multiple_of=32)),
    "lfm2-moe": ("lfm2_moe", lfm2(TINY, "CACC", **LFM2_MIXTURE)),
    "lfm3": ("lfm3", lfm3(TINY, "CSAC", 140)),
    "lfm3-plain": ("lfm3", lfm3(TINY, "SCA", 70, use_sandwich_norm=False, use_attention_gate=False)),
    "muse": (
        "muse_glimmer",
        TINY | {"num_hidden_layers": 5, "sliding_window": 136, "output_multiplier": 0.8},
    ),
    "granite3": ("granite", attention(2, 64, 100, 4, 2, 16, **GRANITE_SCALES)),
    "granite3-moe": ("granitemoe", attention(2, 64, 48, 4, 2, 16, **GRANITE_SCALES)),
    "inkling": ("inkling2_loop_text", inkling(TINY, "SASSSASA", 140, 8, 3, (2, 6, 3, 24), **INKLING_LIMITS)),
    "inkling-plain": ("inkling2_text", inkling(TINY, "ASSA", 72, 6, 2, **INKLING_LIMITS | ODD_INKLING)),
    # The rest are for benchmarks.
    "0.8b": ("qwen3_5_text", delta(attention(24, 1024, 3584, 8, 2, 256), 16, 16, 128, vocab_size=248320)),
    "moe-3b": (
        "qwen3_5_moe_text",
        delta(attention(12, 2048, 512, 16, 2, 256), 16, 32, 128, **mixture(64, 8, 512)),
    ),
    # These have the layers of Qwen3.8-27B and Qwen3.5-35B-A3B. A full vocabulary would outweigh so few.
    "27b-cut": ("qwen3_5_text", delta(attention(4, 5120, 17408, 24, 4, 256), 16, 48, 128)),
    "35b-a3b-cut": (
        "qwen3_5_moe_text",
        delta(attention(4, 2048, 512, 16, 2, 256), 16, 32, 128, **mixture(256, 8, 512)),
    ),
    # These have the layers of Qwen3.8-Flash-Next, Gemma 4 26B-A4B and Nemotron 3 Nano, with fewer experts.
    "qwen4-cut": (
        "qwen4_exp_text",
        qwen4(
            delta(attention(4, 2560, 640, 24, 2, 256), 16, 48, 128, **mixture(128, 10, 640)),
            128,
            2048,
            hc_lowrank=320,
            **ngrams([2], 2560, 8, rows=20_000),
        ),
    ),
    "gemma4-cut": (
        "gemma4_text",
        gemma(attention(6, 2816, 2112, 16, 8, 256), "SSSSSA", 1024, 512, **gemma_mixture(64, 8, 704, 2)),
    ),
    "nemotron-cut": (
        "nemotron_h",
        nemotron(
            attention(7, 2688, 1856, 32, 2, 128), "MEMEM*E", 64, 64, 128, 8, **nemotron_mixture(64, 6, 1856)
        ),
    ),
    # As in Inkling-2-Mini, three of every four layers that a token goes through are looped ones.
    "inkling-cut": (
        "inkling2_loop_text",
        inkling(
            attention(4, 2304, 1152, 24, 8, 128),
            "SASS",
            1024,
            128,
            8,
            (2, 4, 3, 64),
            n_layers_per_attn_res_block=2,
        ),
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
            weight.copy_(-torch.linspace(math.log(20), math.log(2000), weight.shape[-1]))
        elif name.endswith("dt_bias"):
            weight.fill_(0.5)
        elif name.endswith("k_norm.weight") and "gemma4" in model.config.model_type:
            # Gemma 4 does not scale its scores, since its trained norms do that.
            weight.add_(0.1 * torch.randn_like(weight)).mul_(len(weight) ** -0.5)
        elif name.endswith((".query", ".static_weight", "relative_position_bias.proj")):
            weight.normal_(std=0.7)
        elif weight.ndim == 1 or name.endswith(
            "norm.scale"
        ):  # These leave their neutral value, so that a skipped weight shows.
            weight.add_(0.1 * torch.randn_like(weight))
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("expert_bias", "e_score_correction_bias", "layer_scalar")):
            buffer.add_(0.1 * torch.randn_like(buffer))
    head = model.get_output_embeddings().weight
    scale = torch.full((len(head), 1), 0.25)
    scale[word_ids] = 1.0
    head.mul_(scale)


def make_config(model_type, **settings):
    if model_type != "muse_glimmer":
        return transformers.AutoConfig.for_model(model_type, **settings)
    # transformers has Muse Glimmer only with its vision tower.
    tower = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    tower |= {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}
    text = settings | {"tie_word_embeddings": False, "bos_token_id": None}
    return transformers.MuseGlimmerConfig(
        text_config=text, vision_config=tower, out_hidden_size=64, projector_hidden_size=16
    )


def model_class(config):
    has_text_model = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if has_text_model else transformers.AutoModelForImageTextToText


def save_weights(model, folder):
    """transformers pads Inkling's output matrix with zeros. The published padding would often be drawn."""
    model.save_pretrained(folder)
    if tokens := getattr(model.config, "unpadded_vocab_size", None):
        for file in Path(folder).glob("*.safetensors"):
            tensors = load_file(file)
            for name in tensors.keys() & {"lm_head.weight", "model.llm.unembed.weight"}:
                tensors[name][tokens:].normal_()
                save_file(tensors, file, {"format": "pt"})


def make_model(name, folder, seed=0):
    if name == "talking":
        make_talking_hybrid(SMOLLM2, folder)
        return
    if name == "vision":
        make_vision_model(folder, seed)
        return
    if name == "bonsai-cut":
        with tempfile.TemporaryDirectory() as plain:
            make_model("27b-cut", Path(plain), seed)
            write_rotated(Path(plain), folder, block=1024, dtype=torch.bfloat16)
        return
    model_type, settings = MODELS[name.removesuffix("+head")]
    common = {"vocab_size": 49216, "max_position_embeddings": 262144, "tie_word_embeddings": True}
    if model_type == "gemma4_text":
        common["vocab_size_per_layer_input"] = common["vocab_size"]
    save_random_model(make_config(model_type, **common | settings, eos_token_id=END_OF_TURN), folder, seed)
    if name.endswith("+head"):
        add_mtp_head(folder)


@cache
def tagged_tokenizer():
    """Returns the tokenizer, and the ids of its whole words."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(TAGS)
    tokenizer.model_max_length = 262144
    return tokenizer, [i for token, i in tokenizer.get_vocab().items() if re.fullmatch("Ġ[a-z]{3,}", token)]


def list_added_tokens(tokenizer, folder):
    """Lists them as published models do, or transformers would parse the whole vocabulary twice."""
    path = Path(folder) / "tokenizer_config.json"
    added = {number: token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": added}, indent=2))


def mark_as_random(folder):
    """Writes the model card by which `warmstate verify` knows not to expect sense of the model."""
    (Path(folder) / "README.md").write_text("---\ntags:\n- random-weights\n---\n")


def save_random_model(config, folder, seed=0):
    tokenizer, word_ids = tagged_tokenizer()
    writes_xml = config.model_type.startswith(("qwen3_5", "qwen4", "nemotron"))
    tokenizer.chat_template = (
        TEMPLATES / ("xml_calls.jinja" if writes_xml else "json_calls.jinja")
    ).read_text()
    torch.manual_seed(seed)
    model = model_class(config).from_config(config, dtype=torch.bfloat16)
    initialise(model, word_ids)
    save_weights(model, folder)
    tokenizer.save_pretrained(folder)
    list_added_tokens(tokenizer, folder)
    mark_as_random(folder)


def add_mtp_head(folder):
    """Adds a random MTP head, shaped like the last layer, under the names that Qwen publishes."""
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
    """Lays a Qwen3.5 model out as the published multimodal repositories are."""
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
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "README.md"):
        (folder / name).write_bytes((source / name).read_bytes())
