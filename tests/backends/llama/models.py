"""These are the GGUF files that llama.cpp is tested on."""

from tests.support import FIXTURES

# Each kind of memory has one file here.
MEMORIES = {
    "attention": FIXTURES / "gguf/qwen3-BF16.gguf",
    "delta rule": FIXTURES / "gguf/qwen3_5-BF16.gguf",
    "sliding windows": FIXTURES / "llama/gemma4_shared.gguf",
    "convolution": FIXTURES / "gguf/lfm2-BF16.gguf",
    "attention beside Mamba2": FIXTURES / "llama/falcon_h1.gguf",
    "latent attention": FIXTURES / "llama/deepseek.gguf",
    "latent attention and a state": FIXTURES / "llama/kimi_linear.gguf",
    "a state alone": FIXTURES / "llama/mamba.gguf",
    "windows beside convolutions": FIXTURES / "gguf/inkling2-BF16.gguf",
    "an indexer": FIXTURES / "llama/qwen4_exp.gguf",
}
# This deep model magnifies llama.cpp's rounding, so only runs with the same batches can be compared.
LOOPED = FIXTURES / "gguf/inkling2_loop-BF16.gguf"
HYBRID, FOREIGN = MEMORIES["delta rule"], MEMORIES["attention beside Mamba2"]
VOCABULARY = 300  # Every one of them has at least so many tokens.
