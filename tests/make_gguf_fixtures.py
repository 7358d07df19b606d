"""Rewrites tests/fixtures/gguf with llama.cpp's own converter, quantiser and splitter.

    python -m tests.make_gguf_fixtures LLAMA_CPP_SOURCE LLAMA_CPP_BINARIES

The models are random and very small. What transformers says of them, in float32, is stored beside them.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from tests.models import TAGS, TEMPLATES, attention, delta, initialise, mixture

FOLDER = Path(__file__).parent / "fixtures/gguf"
TEXT = (
    "<|im_start|>def größe(x):\n    return x**2  # 平方, квадрат  123\n<think>I'll say: it's 4.5 🙂</think>"
    * 2
)
SIZES = attention(2, 32, 32, 4, 2, 32, layer_types=["linear_attention", "full_attention"])
MODELS = {
    "dense": ("qwen3_5_text", delta(SIZES, 2, 6, 16)),
    "moe": ("qwen3_5_moe_text", delta(SIZES, 2, 4, 16, **mixture(4, 2, 32))),
    "llama": ("llama", attention(1, 256, 256, 4, 2, 64)),
}
# The converter recognises a word split by a hash of the vocabulary, so it has to be told this one.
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


def main(source, binaries):
    tokenizer = make_tokenizer()
    expected = {"text": TEXT, "tokens": tokenizer.encode(TEXT)}
    for name, (model_type, settings) in MODELS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            model_type, **settings, vocab_size=320, tie_word_embeddings=name != "moe", eos_token_id=1
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        initialise(model, list(range(len(tokenizer))))
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            logits = model(torch.tensor([expected["tokens"]])).logits[0, -1]
            expected[name] = [round(value, 5) for value in logits.log_softmax(-1).tolist()]
            whole = f"{folder}/whole.gguf" if name == "moe" else FOLDER / f"{name}-F16.gguf"
            flags = [
                "--outfile",
                whole,
                "--outtype",
                "bf16" if name == "moe" else "f16",
                *["--no-mtp"] * (name != "llama"),
            ]
            subprocess.run([sys.executable, "-c", CONVERT, source, folder, *flags], check=True)
            if name == "moe":
                subprocess.run(
                    [f"{binaries}/llama-gguf-split", "--split-max-tensors", "20", whole, FOLDER / "moe-BF16"],
                    check=True,
                )
    for name, kind in (("llama", "Q4_K_M"), ("dense", "IQ4_NL")):
        subprocess.run(
            [f"{binaries}/llama-quantize", FOLDER / f"{name}-F16.gguf", FOLDER / f"{name}-{kind}.gguf", kind],
            check=True,
        )
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
