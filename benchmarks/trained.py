"""Checks a trained model on real text: its perplexity beside llama.cpp's, and its exactness.

    python -m benchmarks.trained MODEL.gguf TEXT --llama-bin FOLDER

As llama-perplexity does, it cuts the text into windows, begins each with BOS, and scores its second half.
"""

import argparse
import json
import math
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from warmstate import Engine
from warmstate.core.backend_choice import find_model
from warmstate.core.speculative.oracle import Oracle, future_among
from warmstate.frontend.tokenizer_bundle import TokenizerBundle

OPTIONS = {"threads": 2, "cache_memory": "1GiB"}
REPLY = {"max_tokens": 24, "temperature": 0.8, "seed": 1, "logprobs": 20, "ignore_eos": True}


def run_llama(arguments, program, *flags):
    command = [Path(arguments.llama_bin, program), "-m", arguments.model, "-f", arguments.text, "--no-escape"]
    return subprocess.run([*command, *map(str, flags)], check=True, capture_output=True, text=True)


def perplexity(model, windows):
    with Engine(model, **OPTIONS) as engine:
        scored = [engine.generate(window, max_tokens=0, prompt_logprobs=0) for window in windows]
    first = len(windows[0]) // 2 + 1
    logprobs = [entry.logprob for each in scored for entry in each.prompt_logprobs[first:]]
    return math.exp(-math.fsum(logprobs) / len(logprobs)), len(logprobs)


def compare_runs(model, tokens):
    """Yields each way to run, whether its tokens and log-probabilities are a cold run's, and the evidence."""
    # The first reply crosses position 512, where Gemma 3 270M's window begins to slide.
    prompts = [tokens[:500], tokens[:700], tokens[:600] + tokens[900:1300], tokens[:1500]]
    with Engine(model, **OPTIONS | {"threads": 1}, prefix_cache=False, drafts=False) as engine:
        cold = [engine.generate(prompt, **REPLY) for prompt in prompts]

    def verdict(name, completions):
        is_same = [each.logprobs for each in completions] == [each.logprobs for each in cold]
        counts = ("cached_tokens", "accepted_drafts", "rejected_drafts")
        evidence = {count: [getattr(each, count) for each in completions] for count in counts}
        return name, is_same, evidence | {"tier": [each.cache.tier for each in completions]}

    with tempfile.TemporaryDirectory() as folder:
        with Engine(model, **OPTIONS, drafts=False, cache_dir=folder, step_tokens=190) as engine:
            for name in ("from shared prefixes", "cached"):
                yield verdict(name, [engine.generate(prompt, **REPLY) for prompt in prompts])
        with Engine(model, **OPTIONS, drafts=False, cache_dir=folder) as engine:
            yield verdict("from disk", [engine.generate(prompt, **REPLY) for prompt in prompts])
    with (
        Engine(model, **OPTIONS, drafts=False, prefix_cache=False) as engine,
        ThreadPoolExecutor(len(prompts)) as pool,
    ):
        yield verdict("batched", list(pool.map(lambda prompt: engine.generate(prompt, **REPLY), prompts)))
    with Engine(model, **OPTIONS) as engine:
        texts = [[*prompt, *reply.tokens] for prompt, reply in zip(prompts, cold, strict=True)]
        engine._client.use_drafter(Oracle(future_among(texts), 0.2))
        yield verdict("drafted", [engine.generate(prompt, **REPLY) for prompt in prompts])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("--llama-bin", required=True, help="has llama-perplexity and llama-tokenize")
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--windows", type=int, default=4)
    arguments = parser.parse_args()

    text, size = Path(arguments.text).read_bytes().decode(), arguments.window
    tokenizer = TokenizerBundle(find_model(arguments.model)).tokenizer
    tokens, bos = (tokenizer.encode(each, special_tokens=True).ids for each in (text, ""))
    same_tokens = tokens == json.loads(run_llama(arguments, "llama-tokenize", "--ids").stdout)
    print(f"{len(tokens)} tokens, {'the same as' if same_tokens else 'OTHER THAN'} llama.cpp's", flush=True)

    if len(tokens) < 2 * size:
        parser.error("llama-perplexity needs a text of at least two windows")
    count = min(arguments.windows, len(tokens) // size)
    windows = [bos + tokens[start + len(bos) : start + size] for start in range(0, count * size, size)]
    output = run_llama(arguments, "llama-perplexity", "-c", size, "-b", 512, "--chunks", count, "-t", 2)
    theirs = float(re.search(r"PPL = (\S+)", output.stdout + output.stderr)[1])
    ours, scored = perplexity(arguments.model, windows)
    print(f"perplexity of {scored} tokens: {ours:.4f}; llama.cpp {theirs:.4f}; {ours / theirs - 1:+.2%}")
    for name, is_same, evidence in compare_runs(arguments.model, tokens):
        print(f"{name}: {'the same bits' if is_same else 'DIFFERENT'} {evidence}", flush=True)


if __name__ == "__main__":
    main()
