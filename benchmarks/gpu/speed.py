"""Times one request's prefill and decode, beside transformers and the card's two limits."""

import math
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.gpu.shapes import allow_overlap, random_model, write_overlapping
from warmstate import Engine
from warmstate.backends.triton.backend import TritonBackend

REPEATS = 3


def timed(work, device):
    """Returns the median time of some runs, after one to warm up."""
    seconds = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


def card_limits(device, side):
    """Returns the bytes a second of a copy, read and written, and the FLOP/s of torch's bfloat16 product."""
    source = torch.ones(16 * side * side, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)
    square = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    copy_seconds = timed(lambda: [target.copy_(source) for _ in range(10)], device) / 10
    product_seconds = timed(lambda: [square @ square for _ in range(10)], device) / 10
    return 2 * source.nbytes / copy_seconds, 2 * side**3 / product_seconds


def prompt_of(length, seed):
    return np.random.default_rng(seed).integers(2, 300, length).tolist()


@allow_overlap
def our_speeds(shape, quantize, device, length, reply):
    """Returns tokens a second in prefill and decode, and the weight bytes and operations of a token."""
    with tempfile.TemporaryDirectory() as folder:
        shapes = write_overlapping(shape, Path(folder))
        options = {"backend": "triton", "device": device, "quantize": quantize, "cache_memory": "2GiB"}
        sizes, matrix = [], TritonBackend.matrix

        def counted(*arguments, **keywords):
            weight = matrix(*arguments, **keywords)
            sizes.append(weight.total_bytes)
            return weight

        with (
            patch.object(TritonBackend, "matrix", counted),
            Engine(folder, **options, drafts=False) as engine,
        ):
            request = {"max_tokens": reply, "temperature": 0, "ignore_eos": True}
            runs = [
                engine.generate(prompt_of(length, seed), **request).timings for seed in range(1 + REPEATS)
            ]
    body = sum(math.prod(each) for name, each in shapes.items() if ".layers." in name and len(each) == 2)
    prefill = median(each.prompt_per_second for each in runs[1:])
    decode = median(each.predicted_per_second for each in runs[1:])
    return prefill, decode, sum(sizes), 2 * body


@torch.no_grad()
def their_speeds(shape, device, length, reply):
    model = random_model(shape, device)
    prompt = torch.tensor([prompt_of(length, 0)], device=device)
    prefill = length / timed(lambda: model(prompt, logits_to_keep=1), device)
    out = model(prompt, logits_to_keep=1)

    def decode():
        nonlocal out
        for _ in range(reply):
            token = out.logits[:, -1:].argmax(dim=-1)
            out = model(token, past_key_values=out.past_key_values)  # Older versions know this name too.
            token.item()

    return prefill, reply / timed(decode, device)
