"""Checks exactness and parity with transformers, on a few layers of published shapes."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu.shapes import add_tokenizer, random_model
from warmstate import Engine
from warmstate.cli.verify import TORCH_TOLERANCE
from warmstate.core.speculative.oracle import Oracle, future_among

REQUEST = {"temperature": 0.8, "top_k": 20, "top_p": 0.95, "seed": 1, "logprobs": 20, "ignore_eos": True}
REQUEST |= {"keep_seconds": 60}  # Without a hint, a short prompt is not written to disk.


def check(shape, quantize, device, length, reply):
    """Yields what was checked, whether it held, and the evidence."""
    model = random_model(shape, device)
    base = np.random.default_rng(0).integers(2, 300, 2 * length).tolist()
    prompts = [base[:length], base[: length + length // 3], base[length : length + length // 5]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "model")
        model.save_pretrained(folder)
        add_tokenizer(folder)

        def answers(at_once=1, drafter=None, prompts=prompts, **changes):
            options = {"backend": "triton", "device": device, "quantize": quantize, "cache_memory": "2GiB"}
            with Engine(folder, **options | changes) as engine, ThreadPoolExecutor(at_once) as pool:
                if drafter:
                    engine._client.use_drafter(drafter)
                return list(
                    pool.map(lambda prompt: engine.generate(prompt, max_tokens=reply, **REQUEST), prompts)
                )

        def same(replies):
            return [each.logprobs for each in replies] == [each.logprobs for each in cold[: len(replies)]]

        cold = answers(prefix_cache=False, drafts=False)
        texts = [[*prompt, *each.tokens] for prompt, each in zip(prompts, cold, strict=True)]
        disk = Path(name, "cache")
        mixed = answers(3, Oracle(future_among(texts), 0.25), cache_dir=disk, step_tokens=length // 3 + 1)
        drafts = sum(each.accepted_drafts for each in mixed), sum(each.rejected_drafts for each in mixed)
        yield (
            "batched and drafted",
            same(mixed) and sum(drafts) > 0,
            "{} accepted, {} rejected".format(*drafts),
        )
        stored = answers(cache_dir=disk, prompts=prompts[:2])
        reused = f"{sum(each.cached_tokens for each in stored)} tokens reused"
        yield "from disk", same(stored) and stored[0].cache.tier == "disk", reused
        if quantize:
            return
        model.float()
        for dtype, ours in (
            ("bfloat16", cold),
            ("float32", answers(prompts=prompts[:1], kv_dtype="float32")),
        ):
            gap = gap_to(model, prompts[0], ours[0])
            yield (
                f"transformers, {dtype}",
                gap <= TORCH_TOLERANCE[dtype],
                f"log-probabilities within {gap:.2g}",
            )


@torch.no_grad()
def gap_to(model, prompt, reply):
    torch.backends.cudnn.allow_tf32 = False  # The judge's convolutions would otherwise keep only 11 bits.
    tokens = torch.tensor([[*prompt, *reply.tokens[:-1]]], device=model.device)
    rows = model(tokens, logits_to_keep=len(reply.tokens)).logits[0].log_softmax(dim=-1).cpu()
    pairs = zip(rows, reply.logprobs, strict=True)
    return max(abs(float(row[token]) - value) for row, entry in pairs for token, value in entry.top)
