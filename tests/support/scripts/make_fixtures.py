"""This script writes what tests/fixtures/models lacks, and with llama.cpp's tools what fixtures/gguf lacks.

    python -m tests.support.scripts.make_fixtures LLAMA_CPP_SOURCE LLAMA_CPP_BINARIES

The models are random and very small. Files that exist are left alone, since golden.py pins their bits.
"""

import json
import shutil
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from tests.support import FIXTURES
from tests.support.models import (
    GRANITE_SCALES,
    INKLING_LIMITS,
    LFM2_MIXTURE,
    LLAMA3_ROPE,
    ODD_INKLING,
    SHARED_KEYS,
    TAGS,
    TEMPLATES,
    YARN,
    add_mtp_head,
    attention,
    delta,
    gemma,
    gemma3,
    gemma_mixture,
    initialise,
    inkling,
    lfm2,
    lfm3,
    make_config,
    mamba,
    mark_as_random,
    mixture,
    model_class,
    nemotron,
    nemotron_mixture,
    ngrams,
    qwen4,
    save_weights,
)
from tests.support.weights.mxfp4 import pack_experts, round_experts
from tests.support.weights.rotated import write_rotated
from tests.support.weights.scaled import write_scaled

FOLDERS = FIXTURES / "models"
GGUF = FIXTURES / "gguf"
TEXT = (
    "<|im_start|>def größe(x):\n    return x**2  # 平方, квадрат  123\n<think>I'll say: it's 4.5 🙂</think>"
    * 2
)
HYBRID = attention(2, 32, 32, 4, 2, 32, layer_types=["linear_attention", "full_attention"])
PLAIN = attention(2, 32, 32, 2, 1, 16)
GRANITE = {"mamba_d_head": 16, "shared_intermediate_size": 64}
INKLING = INKLING_LIMITS | {"unpadded_vocab_size": 306, "n_layers_per_attn_res_block": 1}
UNTIED = {"tie_word_embeddings": False}

# These are kept as safetensors, so that transformers can judge their GGUF files.
KEPT = {
    "qwen3_5": ("qwen3_5_text", delta(HYBRID, 2, 4, 16)),
    "qwen3_5_moe": ("qwen3_5_moe_text", delta(HYBRID, 2, 4, 16, **mixture(4, 2, 32))),
    "qwen3_next": ("qwen3_next", delta(HYBRID, 2, 4, 16, False, **mixture(4, 2, 32))),
    "granite_moe": ("granitemoehybrid", mamba(PLAIN, "MA", 4, 16, num_local_experts=4, **GRANITE)),
    "granite_dense": ("granitemoehybrid", mamba(PLAIN, "MA", 4, 16, num_experts_per_tok=0, **GRANITE)),
    "granite_attention": (
        "granitemoehybrid",
        mamba(PLAIN, "AA", 4, 16, num_experts_per_tok=0, position_embedding_type="rope", **GRANITE),
    ),
    "qwen3": ("qwen3", PLAIN | UNTIED),
    "llama3": (
        "llama",
        PLAIN | {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "tiny_weights": ("llama", PLAIN),
    "qwen2": ("qwen2", PLAIN | {"rope_parameters": YARN, "max_position_embeddings": 256}),
    "qwen3_moe": (
        "qwen3_moe",
        PLAIN
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "qwen4_exp": (
        "qwen4_exp_text",
        qwen4(delta(HYBRID, 2, 4, 16), 16, 32, **mixture(4, 2, 32), **ngrams([1], 64, 2, rows=50)),
    ),
    # The converter assumes this pattern and this scale, and keeps this many rows of the embedding.
    "gemma3": ("gemma3_text", gemma3(PLAIN, "SSSSSAS", 24, query_pre_attn_scalar=16, vocab_size=308)),
    "gemma4_moe": (
        "gemma4_text",
        gemma(PLAIN | {"num_key_value_heads": 2}, "SA", 24, 32, **gemma_mixture(4, 2, 32, 1)),
    ),
    "gemma4_shared": (
        "gemma4_text",
        gemma(
            PLAIN | {"num_hidden_layers": 4},
            "SASA",
            24,
            32,
            **SHARED_KEYS | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 320},
        ),
    ),
    "gpt_oss": (
        "gpt_oss",
        PLAIN | UNTIED | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24},
    ),
    "nemotron_h": ("nemotron_h", nemotron(PLAIN, "M*-", 4, 16, 16, 2)),
    "nemotron_h_moe": ("nemotron_h", nemotron(PLAIN, "ME*", 4, 16, 16, 2, **nemotron_mixture(4, 2, 32))),
    "lfm2": ("lfm2", lfm2(PLAIN, "CA", block_multiple_of=32)),
    "lfm2_moe": ("lfm2_moe", lfm2(PLAIN, "CA", **LFM2_MIXTURE | {"num_experts": 4})),
    "lfm3": ("lfm3", lfm3(PLAIN, "CSA", 24)),
    "muse_glimmer": ("muse_glimmer", PLAIN | {"sliding_window": 24}),
    "granite3": ("granite", PLAIN | GRANITE_SCALES),
    "inkling2": ("inkling2_text", inkling(PLAIN, "AS", 24, 4, 2, **INKLING | ODD_INKLING)),
    "inkling2_loop": ("inkling2_loop_text", inkling(PLAIN, "SASA", 24, 4, 2, (1, 3, 3, 8), **INKLING)),
    # NVFP4 in GGUF needs rows of 64.
    "qwen3_5_wide": (
        "qwen3_5_moe_text",
        delta(HYBRID | {"hidden_size": 64, "num_attention_heads": 2}, 2, 4, 16, **mixture(3, 2, 64)),
    ),
}
FUSED = {
    "qwen3_5_moe": ("--fuse-qkv", "--fuse-gate-up-exps"),
    "qwen3_next": ("--fuse-qkv", "--fuse-gate-up-exps"),
    "granite_moe": ("--fuse-qkv",),
    "qwen2": ("--fuse-qkv",),
    "qwen4_exp": ("--fuse-qkv", "--fuse-gate-up-exps"),
    "gemma4_moe": ("--fuse-qkv",),
    "gpt_oss": ("--fuse-qkv",),
    "nemotron_h_moe": ("--fuse-qkv",),
}

# Only their GGUF files are kept, and in expected.json what transformers says of them.
JUDGED = {
    "dense": ("qwen3_5_text", delta(HYBRID, 2, 6, 16)),
    "moe": ("qwen3_5_moe_text", delta(HYBRID, 2, 4, 16, **mixture(4, 2, 32)) | UNTIED),
    "llama": ("llama", attention(1, 256, 256, 4, 2, 64)),
}

# These Llama files have a matrix of each type. The first two types are the embedding's and the head's.
MIXED = {
    "types-plain": "Q4_K Q6_K Q8_0 F32 F16 BF16 Q4_0 Q5_0 Q5_K",
    "types-small": "Q3_K IQ4_XS Q4_1 Q5_1 Q2_K Q3_K IQ4_NL MXFP4 NVFP4",
    "types-codebook": "Q2_0 IQ3_S IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S",
    "types-ternary": "IQ3_S Q2_K TQ1_0 TQ2_0 Q1_0 Q2_0 TQ1_0 TQ2_0 Q1_0",
}
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")

# The converter recognises a pre-tokenizer by a hash of the vocabulary, so it has to be told this one.
CONVERT = """
import runpy, sys
sys.argv.pop(0); sys.path[:0] = [sys.argv[0], sys.argv[0] + "/gguf-py"]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
runpy.run_path(sys.argv[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def make_tokenizer():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        [TEXT], vocab_size=300, min_frequency=1, special_tokens=["<|im_start|>", "<|im_end|>"]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="<|im_end|>"
    )
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = (TEMPLATES / "xml_calls.jinja").read_text()
    return tokenizer


def make_gemma_tokenizer():
    """The converter wants a tokenizer that falls back to bytes."""
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *string.ascii_letters, "▁a", "ab"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = transformers.GemmaTokenizer(vocabulary, [("▁", "a"), ("a", "b")])
    tokenizer.chat_template = (TEMPLATES / "json_calls.jinja").read_text()
    return tokenizer


def write_published_names(file):
    """The converter expects the published names of layer types, and transformers saves others."""
    config = json.loads(file.read_text())
    kinds = config.get("layer_types") or config.get("layers_block_type")
    if config["model_type"] == "granitemoehybrid":
        text = file.read_text().replace("linear_attention", "mamba").replace("full_attention", "attention")
        config = json.loads(text)
    elif config["model_type"] == "qwen4_exp_text":
        config["layer_types"] = [kind.replace("indexed", "full") for kind in kinds]
    elif config["model_type"] == "lfm2":
        del config["full_attn_idxs"]
    elif config["model_type"] == "nemotron_h":
        letters = {"linear_attention": "M", "full_attention": "*", "moe": "E", "mlp": "-"}
        config |= {
            "hybrid_override_pattern": "".join(map(letters.get, kinds)),
            "num_hidden_layers": len(kinds),
        }
        unused = ["layers_block_type", *([] if "moe" in kinds else ["num_experts_per_tok"])]
        config = {key: value for key, value in config.items() if key not in unused}
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def save_model(folder, model_type, settings):
    tokenizer = make_gemma_tokenizer() if model_type == "gemma4_text" else make_tokenizer()
    torch.manual_seed(0)
    common = {"vocab_size": 320, "tie_word_embeddings": True, "eos_token_id": 1}
    config = make_config(model_type, **common | settings)
    model = model_class(config).from_config(config, dtype=torch.bfloat16)
    initialise(model, list(range(len(tokenizer))))
    if folder.name == "tiny_weights":  # It gets too many outliers for 12 bits, off the middle rows.
        model.model.layers[0].mlp.up_proj.weight.data[:16, ::2] *= 2.0**-18
    if model_type == "gpt_oss":
        round_experts(model)
    save_weights(model, folder)
    tokenizer.save_pretrained(folder)
    write_published_names(folder / "config.json")
    mark_as_random(folder)


class Tools:
    def __init__(self, source, binaries):
        self._source, self._binaries = source, Path(binaries)

    def run(self, program, *arguments):
        subprocess.run([self._binaries / program, *arguments], check=True)

    def convert(self, folder, file, kind, *flags):
        if not file.exists():
            config = (folder / "config.json").read_text()
            if "linear_num_key_heads" in config and "mtp_num_hidden_layers" not in config:
                flags = (*flags, "--no-mtp")
            command = [sys.executable, "-c", CONVERT, self._source, folder]
            subprocess.run([*command, "--outfile", file, "--outtype", kind, *flags], check=True)


def write_kept(tools):
    for name, description in KEPT.items():
        if not (FOLDERS / name).exists():
            save_model(FOLDERS / name, *description)
        if name not in ("tiny_weights", "qwen3_5_wide"):
            tools.convert(FOLDERS / name, GGUF / f"{name}-BF16.gguf", "bf16")
        if name in FUSED:
            tools.convert(FOLDERS / name, GGUF / f"{name}-fused-BF16.gguf", "bf16", *FUSED[name])


def write_mxfp4(tools, scratch):
    pack_experts(shutil.copytree(FOLDERS / "gpt_oss", scratch / "mxfp4"))
    tools.convert(scratch / "mxfp4", GGUF / "gpt_oss-MXFP4.gguf", "bf16")


def write_scaled_and_rotated(tools, scratch):
    for layout in ("fp8-tensor", "nvfp4"):
        folder, _ = write_scaled(FOLDERS / "qwen3_5_wide", scratch, layout)
        tools.convert(folder, GGUF / f"qwen3_5_wide-{layout}.gguf", "auto")  # Only this keeps FP8.
    for name, block, with_signs in (("qwen3_5", 32, True), ("qwen3", 16, False)):
        folder = write_rotated(FOLDERS / name, scratch / name, block, with_signs)
        tools.convert(folder, GGUF / f"{name}-rotated.gguf", "f32")


def write_with_mtp_heads(tools):
    for name in ("qwen3_5", "qwen3_5_moe"):
        folder = FOLDERS / f"{name}_head"
        if not folder.exists():
            torch.manual_seed(0)
            add_mtp_head(shutil.copytree(FOLDERS / name, folder))
        tools.convert(folder, GGUF / f"{name}_head-BF16.gguf", "bf16")


def write_judged(tools, scratch):
    expected = {"text": TEXT, "tokens": make_tokenizer().encode(TEXT)}
    for name, description in JUDGED.items():
        save_model(scratch / name, *description)
        model = transformers.AutoModelForCausalLM.from_pretrained(scratch / name, dtype=torch.float32)
        logits = model(torch.tensor([expected["tokens"]])).logits[0, -1]
        expected[name] = [round(value, 5) for value in logits.log_softmax(-1).tolist()]
        if name == "moe":
            tools.convert(scratch / name, scratch / "moe.gguf", "bf16")
            tools.run(
                "llama-gguf-split", "--split-max-tensors", "20", scratch / "moe.gguf", GGUF / "moe-BF16"
            )
        else:
            tools.convert(scratch / name, GGUF / f"{name}-F16.gguf", "f16")
    for name, kind in (("llama", "Q4_K_M"), ("dense", "IQ4_NL")):
        tools.run("llama-quantize", GGUF / f"{name}-F16.gguf", GGUF / f"{name}-{kind}.gguf", kind)
    (GGUF / "expected.json").write_text(json.dumps(expected) + "\n")


def write_mixed(tools, scratch):
    if all((GGUF / f"{name}.gguf").exists() for name in MIXED):
        return
    source, importance, text = scratch / "mixed.gguf", scratch / "imatrix.gguf", scratch / "text.txt"
    save_model(scratch / "mixed", "llama", attention(1, 256, 256, 4, 1, 64) | UNTIED)
    tools.convert(scratch / "mixed", source, "bf16")
    text.write_text(TEXT * 20)
    tools.run("llama-imatrix", "-m", source, "-f", text, "-o", importance, "-c", "128", "--process-output")
    for name, types in MIXED.items():
        embedding, head, *body = types.split()
        flags = ["--imatrix", importance, "--token-embedding-type", embedding, "--output-tensor-type", head]
        for matrix, kind in zip(MATRICES, body, strict=True):
            flags += ["--tensor-type", f"{matrix}={kind}"]
        if not (GGUF / f"{name}.gguf").exists():
            tools.run("llama-quantize", *flags, source, scratch / "out.gguf", "Q8_0")
            shutil.move(scratch / "out.gguf", GGUF / f"{name}.gguf")


def main(source, binaries):
    tools = Tools(source, binaries)
    write_kept(tools)
    write_with_mtp_heads(tools)
    with tempfile.TemporaryDirectory() as scratch:
        if not (GGUF / "expected.json").exists():
            write_judged(tools, Path(scratch))
        write_mxfp4(tools, Path(scratch))
        write_scaled_and_rotated(tools, Path(scratch))
        write_mixed(tools, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
