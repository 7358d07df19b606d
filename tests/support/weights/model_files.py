"""These helpers run the committed GGUF files, and make edited copies of the committed model folders."""

import json
import shutil

import gguf
import numpy as np

from tests.support import FIXTURES
from warmstate import Engine
from warmstate.api.options import EngineOptions

FOLDER = FIXTURES / "gguf"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
# Without these options llama.cpp, if it is installed, gets the files that our kernels refuse.
OWN_KERNELS = EngineOptions(backend="cpu")
TYPE_FILES = [f"types-{name}.gguf" for name in ("plain", "small", "codebook", "ternary")]


def top(file, **options):
    """Returns the likeliest first tokens of a reply, after checking that a cache hit gives the same."""
    with Engine(FOLDER / file, kv_dtype="float32", cache_memory="8MiB", **options) as engine:
        cold, warm = (engine.generate(EXPECTED["tokens"], max_tokens=1, logprobs=20) for _ in range(2))
    assert warm.cached_tokens and ("backend" in options or warm.logprobs[0].top == cold.logprobs[0].top)
    return cold.logprobs[0].top


def decoded(matrix):
    """Dequantises with the gguf package. The two types that it lacks are spelled out as ggml has them."""
    data = matrix.read(np.arange(matrix.rows))
    if matrix.dtype not in ("Q1_0", "Q2_0"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[matrix.dtype])
    bits, levels = (1, (-1, 1)) if matrix.dtype == "Q1_0" else (2, (-1, 0, 1, 2))
    values = []
    for block in data.reshape(-1, 18):
        scale, codes = float(block[:2].view(np.float16)[0]), int.from_bytes(block[2:].tobytes(), "little")
        values += [scale * levels[codes >> shift & len(levels) - 1] for shift in range(0, 128, bits)]
    return np.reshape(values, (matrix.rows, -1))


def copy_with(tmp_path, name, **changes):
    folder = shutil.copytree(FIXTURES / "models" / name, tmp_path / name, dirs_exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )
    return folder
