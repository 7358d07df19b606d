"""This script pins the numerics with digests of logits, fingerprints, and a real cache folder.

    python -m tests.support.scripts.golden

This adds what fixtures/golden.json and fixtures/cache-released lack, and changes nothing that is there.
Fingerprints name the vector width, which moves no bit, so one processor records them for every width.
"""

import hashlib
import json
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import pytest
from PIL import Image

from tests.support import FIXTURES
from warmstate import Engine
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.executor import runner
from warmstate.executor.fingerprints import CPU_LANES

RECORD = FIXTURES / "golden.json"
CACHE = FIXTURES / "cache-released"
PROMPT = [(7 * n * n + 3) % 300 for n in range(70)]
REQUEST = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 5}

FOLDERS = [
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "granite_moe", "granite_dense", "granite_attention"),
    *("qwen2", "qwen3", "qwen3_moe", "llama3"),
    *("qwen4_exp", "gemma3", "gemma4_moe", "gemma4_shared", "gpt_oss"),
    *("nemotron_h", "nemotron_h_moe", "lfm2", "lfm2_moe"),
    *("lfm3", "muse_glimmer", "granite3", "inkling2", "inkling2_loop"),
]
SEEING = "vision/model"  # This model is shown an image that needs no scaling.
# Each case is a model, and the options that it runs with.
CASES = [
    *(f"models/{name}{options}" for name in FOLDERS for options in ("", " quantize=int8", " quantize=int4")),
    "models/qwen3_5 kv_dtype=float32",
    *(f"models/{name} kv_dtype=int8" for name in ("qwen4_exp", "gemma4_shared", "gpt_oss")),
    "models/tiny_weights (arithmetic 2)",
    *(f"gguf/{name}-BF16.gguf" for name in FOLDERS),
    *(f"gguf/{name}.gguf" for name in ("dense-F16", "moe-BF16-00001-of-00002", "llama-F16", "llama-Q4_K_M")),
    "gguf/gpt_oss-MXFP4.gguf",
    *(f"gguf/{name}.gguf" for name in ("qwen3_5-rotated", "qwen3_5_wide-fp8-tensor", "qwen3_5_wide-nvfp4")),
    SEEING,
    *(f"gguf/types-{name}.gguf" for name in ("plain", "small", "codebook", "ternary")),
]
# This model gets its recorded bits only beside the cache folder that they were written to.
OLDER_NUMERICS = "models/tiny_weights"
STORED = ["models/qwen3_5", "models/granite_moe quantize=int4", "gguf/dense-F16.gguf", OLDER_NUMERICS]
STORED += ["models/qwen4_exp", "models/gemma4_shared", "models/lfm2"]  # Their states have other layouts.


def start(case, cache_dir):
    model, *options = case.split()
    chosen = dict(option.split("=") for option in options if "=" in option)
    if case == SEEING:
        chosen["image_max_tokens"] = 16
    return Engine(FIXTURES / model, cache_dir=cache_dir, cache_memory="4MiB", threads=2, **chosen)


def run(case, cache_dir, **request):
    """Returns a digest of all the logits of one request, and its completion."""
    digest, sample = hashlib.sha256(), runner.sample

    def recording(logits, *rest):
        digest.update(logits.tobytes())
        return sample(logits, *rest)

    with pytest.MonkeyPatch.context() as patch, start(case, cache_dir) as engine:
        patch.setattr(runner, "sample", recording)
        if case == SEEING:
            image = Image.frombytes("RGB", (32, 32), bytes(range(256)) * 12)
            ask = partial(engine.chat, [{"role": "user", "content": [image]}], **request)
        else:
            ask = partial(engine.generate, PROMPT, **request)
        completion = ask(**REQUEST)
        ask(max_tokens=0)  # So short a prompt is written to disk only on request.
    return digest.hexdigest()[:32], completion


def fingerprints(cache_dir):
    return sorted(path.name for path in Path(cache_dir).glob("format-1/*"))


def main():
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for case, lanes in product(CASES, CPU_LANES):
        entry, width = record.setdefault(case, {}), f"fingerprint with {lanes} lanes"
        if width not in entry:
            with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
                for module in ("backend", "vision"):
                    patch.setattr(f"warmstate.backends.cpu.{module}.HOST", replace(HOST, lanes=lanes))
                logits, _ = run(case, folder)
                (entry[width],) = fingerprints(folder)
                assert entry.setdefault("logits", logits) == logits, case
                if case in (*STORED, SEEING):
                    run(case, CACHE)
    RECORD.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
