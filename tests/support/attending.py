"""One layer of attention with int8 KV, on a bare backend."""

from pathlib import Path

import numpy as np

from warmstate.backends.batch import Batch
from warmstate.backends.memory import AttentionShape, MemoryShape
from warmstate.backends.ops import Origin
from warmstate.cache.spans import LinearStateCacheOp, Span
from warmstate.core.plan import Chunk
from warmstate.executor.executor import make_backend
from warmstate.executor.setup import ExecutorSetup

TOKENS = 210
# Ever fewer queries, so that every tile shape runs, and at last the keys are shared out.
CHUNKS = (165, 9, 8, 7, 6, 5, 4, 3, 2, 1)


def heads_of(head_dim):
    """q, k and v of one head. As in trained models, a few channels of the keys are large."""
    q, k, v = np.random.default_rng(head_dim).standard_normal((3, TOKENS, head_dim), np.float32)
    k[:, 3::29] += 20
    return q, k, v


def attended(backend, q, k, v, chunks=CHUNKS):
    """The outputs, and the bytes that each token's key and value were stored as."""
    width = q.shape[1]
    ops = make_backend(ExecutorSetup("", Path(), threads=2, backend=backend, device="cpu", kv_dtype="int8"))
    ops.finish_loading(Origin("no weights", [], "", lambda: None))
    ops.allocate(MemoryShape(AttentionShape(1, 1, width, width**-0.5), 1), 1, 16, 16, 0)
    pages = np.random.default_rng(0).permutation(256).astype(np.int32)
    ops.write_kv(pages.astype(np.int64), np.full_like(ops.read_kv(pages.astype(np.int64)), 0xFF))  # NaN

    def forward():
        x = ops.inputs(3 * width)
        return ops.attention(*(ops.columns(x, n * width, (n + 1) * width) for n in range(3)), layer=0)

    outputs = []
    for rows in np.split(np.arange(TOKENS, dtype=np.int32), np.cumsum(chunks)[:-1]):
        span = Span(int(rows[0]), int(rows[-1]) + 1, LinearStateCacheOp(), False)
        batch = Batch([Chunk(rows, rows, [span], pages)], 1)
        batch.inputs = np.hstack([q[rows], k[rows], v[rows]])
        outputs.append(ops.run(forward, batch).copy())
    stored = ops.read_kv(pages[:TOKENS].astype(np.int64))
    ops.close()
    return np.concatenate(outputs), stored
