"""Runs single ops on a bare backend: a matrix product, and one layer of attention with int8 KV."""

import hashlib
from pathlib import Path

import numpy as np

from warmstate.backends.batch import Batch
from warmstate.backends.cpu.backend import CpuBackend
from warmstate.backends.matrix import Matrix
from warmstate.backends.memory import AttentionShape, MemoryShape
from warmstate.backends.ops import Origin
from warmstate.cache.spans import LinearStateCacheOp, Span
from warmstate.core.plan import Chunk
from warmstate.executor.executor import make_backend
from warmstate.executor.setup import ExecutorSetup

TOKENS = 210
# The queries get ever fewer, so that every tile shape runs, and at last the keys are shared out.
CHUNKS = (165, 9, 8, 7, 6, 5, 4, 3, 2, 1)


def heads_of(head_dim):
    """Returns q, k and v of one head. As in trained models, a few channels of the keys are large."""
    q, k, v = np.random.default_rng(head_dim).standard_normal((3, TOKENS, head_dim), np.float32)
    k[:, 3::29] += 20
    return q, k, v


def attended(backend, q, k, v, chunks=CHUNKS):
    """Returns the outputs, and the bytes that each token's key and value were stored as."""
    width = q.shape[1]
    ops = make_backend(ExecutorSetup("", Path(), threads=2, backend=backend, device="cpu", kv_dtype="int8"))
    ops.finish_loading(Origin("no weights", [], "", lambda: None))
    ops.allocate(MemoryShape.gather({"only": AttentionShape(1, 1, width, width**-0.5)}), 1, 16, 16, 0)
    pages = np.random.default_rng(0).permutation(256).astype(np.int32)
    ops.write_kv(pages.astype(np.int64), np.full_like(ops.read_kv(pages.astype(np.int64)), 0xFF))

    def forward():
        x = ops.inputs(3 * width)
        return ops.attention(*(ops.columns(x, n * width, (n + 1) * width) for n in range(3)), layer="only")

    outputs = []
    for rows in np.split(np.arange(TOKENS, dtype=np.int32), np.cumsum(chunks)[:-1]):
        span = Span(int(rows[0]), int(rows[-1]) + 1, LinearStateCacheOp(), False)
        batch = Batch([Chunk(rows, rows, [span], pages)], 1)
        batch.inputs = np.hstack([q[rows], k[rows], v[rows]])
        outputs.append(ops.run(forward, batch).copy())
    stored = ops.read_kv(pages[:TOKENS].astype(np.int64))
    ops.close()
    return np.concatenate(outputs), stored


def in_memory(data, dtype, columns):
    return Matrix(dtype, dtype, len(data), columns, lambda rows: data[rows])


def products(matrix, x, counts, quantize=None):
    """Yields matrix(x[:count]) for each count."""
    ops = CpuBackend(2, "float32", quantize, False)
    table, weight = ops.table(in_memory(x.view(np.uint8), "F32", x.shape[1])), ops.matrix(matrix)
    name = hashlib.sha256(matrix.floats().tobytes() + x.tobytes()).hexdigest()
    ops.finish_loading(Origin(name, [name], name, lambda: None))
    ops.allocate(MemoryShape.gather({"unused": AttentionShape(1, 1, 16, 1.0)}), 1, 16, 24, 0)
    for count in counts:
        tokens = np.arange(count, dtype=np.int32)
        chunk = Chunk(tokens, tokens, [Span(0, count, LinearStateCacheOp(), False)], tokens)
        yield ops.run(lambda: ops.project(ops.embed(table, 1.0), weight)[0], Batch([chunk], 1)).copy()
    ops.close()


def exact_in_int8(rows, columns):
    x = np.random.default_rng(1).integers(-127, 128, (rows, columns)).astype(np.float32)
    x[:, ::32] = 127
    return x / 64
