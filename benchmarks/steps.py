"""Runs single steps of a model in this process, with no scheduler, and shows what stages they are made of."""

from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from warmstate.backends.batch import Batch
from warmstate.backends.cpu.matmul.multiply import MatmulArgs
from warmstate.backends.cpu.runtime.compiler import Kernel
from warmstate.backends.cpu.runtime.stages import Stages
from warmstate.cache.spans import LinearStateCacheOp, Span
from warmstate.cache.windows import Window, blocks_for
from warmstate.core.backend_choice import find_model
from warmstate.core.plan import Chunk
from warmstate.executor.executor import Executor
from warmstate.executor.setup import ExecutorSetup, PoolSetup

EXTENT_TOKENS = 16
STEP_TOKENS = 512


class Added(NamedTuple):
    kernel: Kernel
    tasks: int
    arguments: tuple


class Recorded(NamedTuple):
    stages: Stages
    added: list  # for each stage of its table


def label_of(added):
    """A kernel's name, and for a matrix product its shape."""
    if isinstance(added.arguments, MatmulArgs):
        return f"{added.kernel.name} {added.arguments.out.width}x{added.arguments.weights.depth}"
    return added.kernel.name


def window_of(pages):
    return Window(0, np.arange(blocks_for(len(pages)), dtype=np.int32))


def batch_of(start, stop, pages, drafts=0):
    tokens = np.random.default_rng(start).integers(1000, 40000, stop - start + drafts, dtype=np.int32)
    span = Span(start, stop, LinearStateCacheOp(0), linear_state_initialized=start > 0)
    chunk = Chunk(
        tokens[: stop - start], np.arange(start, stop, dtype=np.int32), [span], pages, (stop - start - 1,)
    )
    chunk.drafts = tuple(tokens[stop - start :].tolist())
    chunk.window = window_of(pages)
    return Batch([chunk], 1)


class Stepper:
    """One sequence with `context` tokens behind it."""

    def __init__(self, model, threads, quantize=None, context=16, **options):
        self.context = context
        setup = ExecutorSetup(model, find_model(model).path, threads, quantize=quantize, **options)
        self.worker = Executor(setup)
        extents = (context + STEP_TOKENS) // EXTENT_TOKENS + 1
        self.pages = np.arange(extents * EXTENT_TOKENS, dtype=np.int32)
        info, window = self.worker.load(), window_of(self.pages)
        self.worker.allocate(
            PoolSetup(1, EXTENT_TOKENS, extents, 1, info.vocab_size, blocks=len(window.blocks))
        )
        self.worker.forward(batch_of(0, EXTENT_TOKENS, self.pages))
        # No time depends on the keys' values, so one extent's stand for all.
        backend = self.worker.backend
        if info.sizes.window_tokens:  # Writing the windows makes their memory resident.
            backend.write_windows(window, context, backend.read_windows(window, context))
        backend.pools.kv.units[1:] = backend.pools.kv.units[0]

    def forward(self, tokens):
        return self.worker.forward(batch_of(self.context, self.context + tokens, self.pages))

    def record(self, tokens):
        """Runs a step of a size that has not run before. Returns its stages."""
        recorded = Recorded(Stages(), [])
        add = Stages.add

        def add_to_both(stages, kernel, tasks, arguments, independent=False):
            for target in (stages, recorded.stages):
                add(target, kernel, tasks, arguments, independent)
            if tasks:
                recorded.added.append(Added(kernel, tasks, arguments))

        with patch.object(Stages, "add", add_to_both):
            self.forward(tokens)
        assert recorded.added, "this step's program was built before"
        return recorded
