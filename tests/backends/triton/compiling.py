"""Compiles the kernels that models of published shapes launch, for a GPU that need not be there.

    python -m tests.backends.triton.compiling CAPABILITY [CASE ...]

prints a line of JSON for each. The backend runs on torch's `meta` device, and a launch only compiles.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.gpu.shapes import allow_overlap, write_overlapping
from warmstate.backends.batch import Batch
from warmstate.backends.matrix import Matrix, row_bytes
from warmstate.backends.triton import matmul
from warmstate.backends.triton.backend import TritonBackend
from warmstate.cache.spans import LinearStateCacheOp, Span
from warmstate.core.plan import Chunk
from warmstate.executor.executor import Executor
from warmstate.executor.setup import ExecutorSetup, PoolSetup
from warmstate.models.formats.tensors import Tensors

MODELS = {
    "27b": ("27b-cut", {}),
    "27b-float32": ("27b-cut", {"kv_dtype": "float32"}),
    "moe-int4": ("35b-a3b-cut", {"quantize": "int4"}),
    "granite": ("granite-cut", {}),
    "llama-int8": ("llama-cut", {"quantize": "int8"}),
}
GGUF_TYPES = ["Q8_0", "Q4_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4", "IQ2_S"]


def batch_of(lengths, start, drafts=()):
    chunks, pages = [], np.arange(8192, dtype=np.int32)
    for slot, length in enumerate(lengths):
        span = Span(start, start + length, LinearStateCacheOp(slot), linear_state_initialized=start > 0)
        positions = np.arange(span.start, span.stop, dtype=np.int32)
        chunks.append(
            Chunk(np.zeros(length, np.int32), positions, [span], pages, (length - 1,), drafts=drafts)
        )
    return Batch(chunks, 1)


@allow_overlap
def run_model(shape, options, later):
    with tempfile.TemporaryDirectory() as folder:
        write_overlapping(shape, Path(folder), noise=False)
        worker = Executor(ExecutorSetup(shape, Path(folder), 1, backend="triton", device="meta", **options))
        worker.allocate(PoolSetup(1, 16, 512, 20, worker.load().vocab_size))
        with later:
            for lengths, start in (([1], 0), ([16], 1), ([1] * 16, 16), ([1, 200, 3], 5000), ([512], 0)):
                worker.forward(batch_of(lengths, start))
            worker.forward(batch_of([1, 1], 9, drafts=(1, 2, 3)))
            worker.replay(batch_of([1, 2], 10), [0, 3])
        worker.close()


def run_types():
    backend = TritonBackend(1, "bfloat16", "meta", None)
    for dtype in GGUF_TYPES:
        size = row_bytes(dtype, 5120)
        source = Matrix(
            dtype, dtype, 256, 5120, lambda rows, size=size: np.zeros((len(rows), size), np.uint8)
        )
        matmul.product(torch.empty(3, 5120, device="meta"), backend.matrix(source))
        if dtype in ("Q4_K", "Q6_K"):
            matmul.embed(torch.empty(3, dtype=torch.int32, device="meta"), backend.table(source), 1.0)


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "kernel": kernel.name,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"].replace("summary", ""),
    }


class Later:
    """Marks what is compiled after the executor's first step."""

    has_begun = False

    def __enter__(self):
        self.has_begun = True

    def __exit__(self, *exception):
        self.has_begun = False


def main():
    capability, *cases = sys.argv[1:]
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
    )
    triton.runtime.driver.set_active(driver)
    run, matrix, tolist, seen, later = JITFunction.run, Tensors.matrix, torch.Tensor.tolist, set(), Later()

    def compile_only(self, *arguments, warmup, **keywords):
        kernel = run(self, *arguments, warmup=True, **keywords)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps({"case": case, "is_late": later.has_begun, **resources(kernel)}), flush=True)

    def unread(self, name, rows, columns):
        """Gigabytes of zeros would take a while to read and to hash."""
        found = matrix(self, name, rows, columns)
        return replace(found, read=lambda numbers: np.zeros((len(numbers), 2 * columns), np.uint8))

    with (
        patch.object(JITFunction, "run", compile_only),
        patch.object(Tensors, "matrix", unread),
        patch.object(TritonBackend, "_check_device"),
        patch.object(torch.Tensor, "tolist", lambda self: [0] * len(self) if self.is_meta else tolist(self)),
    ):
        for case in cases or [*MODELS, "gguf"]:
            if case == "gguf":
                run_types()
            else:
                run_model(*MODELS[case], later)


if __name__ == "__main__":
    main()
