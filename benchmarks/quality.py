"""KL divergence of quantised weights from the unquantised model, beside llama.cpp's, on the same tokens.

    python -m benchmarks.quality MODEL TEXT --llama-perplexity PATH --base F16.gguf OTHER.gguf...

As llama-perplexity does, it scores the second half of each 512 tokens. Each engine is compared with its own
unquantised run. Ours has float32 KV there, and the default bfloat16 KV in the quantised runs.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from warmstate.backends.batch import Batch
from warmstate.cache.spans import NO_SLOT, LinearStateCacheOp, Span
from warmstate.cache.windows import Window, blocks_for
from warmstate.core.backend_choice import find_model
from warmstate.core.plan import Chunk
from warmstate.executor.executor import Executor
from warmstate.executor.setup import ExecutorSetup, PoolSetup

WINDOW = 512


def log_probabilities(model, windows, **options):
    worker = Executor(ExecutorSetup(model, find_model(model).path, threads=2, **options))
    info = worker.load()
    blocks = np.arange(len(windows) * blocks_for(WINDOW), dtype=np.int32).reshape(len(windows), -1)
    worker.allocate(
        PoolSetup(
            1,
            WINDOW,
            len(windows),
            len(windows) * bool(info.sizes.state_bytes),
            info.vocab_size,
            blocks=blocks.size,
        )
    )

    def run(start, stop):
        chunks = []
        positions = np.arange(start, stop, dtype=np.int32)
        for number, tokens in enumerate(windows):
            span = Span(
                start, stop, LinearStateCacheOp(number if info.sizes.state_bytes else NO_SLOT), start > 0
            )
            pages = np.arange(number * WINDOW, (number + 1) * WINDOW, dtype=np.int32)
            chunks.append(Chunk(tokens[start:stop], positions, [span], pages, (stop - start - 1,)))
            chunks[-1].window = Window(0, blocks[number])
        return worker.forward(Batch(chunks, 1))

    run(0, WINDOW // 2)
    for position in range(WINDOW // 2, WINDOW - 1):
        logits = run(position, position + 1)
        logits = logits - logits.max(axis=1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)
    worker.close()


def divergence(base, other):
    pairs = zip(base, other, strict=True)
    return np.mean([(np.exp(p) * (p - q)).sum(axis=1, dtype=np.float64) for p, q in pairs])


class Perplexity:
    """llama-perplexity, which keeps its base run in the file `saved`."""

    def __init__(self, program, saved):
        self._command = [program, "-c", str(WINDOW), "--kl-divergence-base", saved]
        self._saved = saved

    def save_base(self, file, text, windows, *flags):
        """Returns the tokens that it ran, a row for each window."""
        self._run("-m", file, "-f", text, "--chunks", str(windows), *flags)
        count = int(np.fromfile(self._saved, np.int32, 3, offset=8)[2])
        return np.fromfile(self._saved, np.int32, count * WINDOW, offset=20).reshape(count, WINDOW)

    def divergence(self, file, *flags):
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", self._run("-m", file, "--kl-divergence", *flags))[1])

    def _run(self, *flags):
        output = subprocess.run([*self._command, *flags], check=True, capture_output=True, text=True)
        return output.stdout + output.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--llama-perplexity", required=True)
    parser.add_argument("--base", required=True)
    parser.add_argument("--windows", type=int, default=12)
    arguments = parser.parse_intermixed_args()

    with tempfile.NamedTemporaryFile() as saved:
        peer = Perplexity(arguments.llama_perplexity, saved.name)
        windows = peer.save_base(arguments.base, arguments.text, arguments.windows)
        base = list(log_probabilities(arguments.model, windows, kv_dtype="float32"))

        def ours(model, **options):
            return divergence(base, log_probabilities(model, windows, **options))

        print(f"{len(windows) * len(base)} tokens{'warmstate':>28}{'llama.cpp':>12}")
        for quantize in (None, "int8", "int4"):
            print(
                f"{'--quantize ' + quantize if quantize else 'unquantised':<28}"
                f"{ours(arguments.model, quantize=quantize):>12.5f}",
                flush=True,
            )
        for file in arguments.files:
            print(f"{Path(file).name:<28}{ours(file):>12.5f}{peer.divergence(file):>12.5f}", flush=True)


if __name__ == "__main__":
    main()
