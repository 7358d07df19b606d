"""KL divergence of int8 KV from float32 KV, beside that of llama.cpp's q8_0 KV from its own float32 KV.

    python -m benchmarks.kv_quality F32.gguf TEXT --llama-perplexity PATH

Both engines read the same file and score the same tokens, as in quality.py.
"""

import argparse
import tempfile

from benchmarks.quality import Perplexity, divergence, log_probabilities

# Its flash attention turns float32 KV into float16, and its quantised values need flash attention.
FLOAT32 = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
Q8_0 = ["-ctk", "q8_0", "-ctv", "q8_0", "-fa", "on"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("text")
    parser.add_argument("--llama-perplexity", required=True)
    parser.add_argument("--windows", type=int, default=12)
    arguments = parser.parse_args()

    with tempfile.NamedTemporaryFile() as saved:
        peer = Perplexity(arguments.llama_perplexity, saved.name)
        windows = peer.save_base(arguments.file, arguments.text, arguments.windows, *FLOAT32)
        theirs = peer.divergence(arguments.file, *Q8_0)
    base = list(log_probabilities(arguments.file, windows, kv_dtype="float32"))
    print(f"{len(windows) * len(base)} tokens\n{'llama.cpp, q8_0':<24}{theirs:.6f}")
    for kv_dtype in ("int8", "bfloat16"):
        ours = divergence(base, log_probabilities(arguments.file, windows, kv_dtype=kv_dtype))
        print(f"{'warmstate, ' + kv_dtype:<24}{ours:.6f}", flush=True)


if __name__ == "__main__":
    main()
