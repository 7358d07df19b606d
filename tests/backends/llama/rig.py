"""A rig drives the real scheduler and cache on llama.cpp, one step at a time, in the test's own process."""

import random

import numpy as np

from tests.backends.llama.models import VOCABULARY
from warmstate.api.options import EngineOptions
from warmstate.backends.llama.context import Context, ContextSettings, ContextShape
from warmstate.cache import PrefixCache
from warmstate.cache.policy.placement import SparsePlacement
from warmstate.cache.tokens import as_ids
from warmstate.core.request import Request
from warmstate.core.sampling import Sampling
from warmstate.core.scheduler.scheduler import Scheduler
from warmstate.executor.llama_executor import LlamaExecutor
from warmstate.executor.setup import ExecutorSetup, PoolSetup

SAMPLING = Sampling(temperature=0, logprobs=10)
FLOAT32 = {"cache_type_k": "f32", "cache_type_v": "f32"}
EXECUTORS = []  # llama.cpp calls the newest executor's log, so none may be collected.


def text(length):
    return random.choices(range(2, VOCABULARY), k=length)


class Rig:
    def __init__(self, file, budget=1 << 24, **given):
        options = EngineOptions(**{"backend": "llama", "max_model_len": 4096, "max_running": 4} | given)
        self.executor = LlamaExecutor(ExecutorSetup(file.name, file, 1, backend="llama", options=options))
        EXECUTORS.append(self.executor)
        self.info = self.executor.load()
        spec = self.info.sizes.spec(budget, options.page_size)
        self.executor.allocate(
            PoolSetup(spec.page_size, spec.extent_tokens, spec.max_extents, spec.max_slots, VOCABULARY)
        )
        self.cache = PrefixCache(spec, placement=SparsePlacement())
        self.scheduler = Scheduler(
            self.cache, options.step_tokens, options.running_limit, limits=self.info.limits
        )
        self.samples = {}
        self._judge = None

    def add(self, tokens, reply=4, **fields):
        request = Request(as_ids(tokens), reply, sampling=SAMPLING, **fields)
        self.samples[request] = []
        self.scheduler.add(request)
        return request

    def step(self):
        result = self.executor.run(self.scheduler.schedule())
        for request, samples in self.scheduler.commit(result):
            self.samples[request] += samples

    def ask(self, tokens, reply=4, **fields):
        request = self.add(tokens, reply, **fields)
        while self.scheduler.has_requests:
            self.step()
        self.step()  # This saves what the request has left in the context.
        return request

    def copied(self):
        """Returns how many rows went into the context since the last call, and how many came out."""
        return tuple(self.cache.counts.pop(f"context_{way}_tokens", 0) for way in ("loaded", "saved"))

    def plain_run(self, tokens):
        """Returns the log-probabilities after each token, from a context that is never saved or restored."""
        if self._judge is None:
            settings = ContextSettings(1, 256, key_type=0, value_type=0)
            self._judge = Context(self.executor._model.weights, ContextShape(1, 4096), settings)
        self._judge.remove(0)
        parts = []
        for start in range(0, len(tokens), 64):
            positions = np.arange(start, min(start + 64, len(tokens)), dtype=np.int32)
            logits = self._judge.decode(as_ids(tokens)[positions], positions, 0 * positions, positions >= 0)
            parts.append(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))
        return np.concatenate(parts)

    def gap(self, request):
        """Returns how far a request's log-probabilities lie from those of a plain run."""
        rows = self.plain_run(request.tokens.ids)[request.prompt_length - 1 :]
        pairs = zip(rows, self.samples[request], strict=False)
        return max(
            (abs(row[token] - value) for row, each in pairs for token, value in each.top_logprobs), default=0
        )
