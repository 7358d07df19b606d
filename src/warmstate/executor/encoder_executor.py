"""Runs step plans on a BERT-type encoder. Each chunk is a whole text, and nothing is kept between steps."""

import logging
import time
from dataclasses import replace

import numpy as np

from warmstate.backends.cpu.encoder import CpuEncoder
from warmstate.backends.matrix import Floats
from warmstate.backends.memory import EntrySizes
from warmstate.cache.allocator import MIN_EXTENT_TOKENS, Units
from warmstate.core.plan import Chunk, ChunkResult, ExecutorLimits, StepPlan, StepResult
from warmstate.errors import ModelError, WarmstateError, first_line
from warmstate.executor.fingerprints import digest
from warmstate.executor.setup import DAMAGED_WEIGHTS, ExecutorSetup, ModelInfo, PoolSetup
from warmstate.models.formats.tensors import Tensors
from warmstate.models.hub.locate import Location
from warmstate.models.layers.bert import Bert
from warmstate.models.model import Encoder, read_model
from warmstate.models.vision_tower import tower_quantisation

log = logging.getLogger("warmstate")


class EncoderExecutor:
    has_mtp_head = False

    def __init__(self, setup: ExecutorSetup) -> None:
        model = read_model(Location(setup.name, setup.path))
        assert isinstance(model, Encoder)
        self._setup = setup
        self._config = model.config
        self._tensors = Tensors(model.places)
        self._backend = CpuEncoder(setup.threads, tower_quantisation(setup.quantize), setup.progress)

    def load(self) -> ModelInfo:
        origin, config = self._tensors.origin(self._setup.name), self._config
        self._network = Bert(config, self._tensors, self._backend)
        stamp = f"{origin.stamp} {config.model_dump_json()}"
        numerics = self._backend.finish_loading(replace(origin, stamp=stamp))
        # The scheduler counts pages even where there is no KV. A token is charged one byte, and all may run.
        all_tokens = self._setup.options.running_limit * (config.context_length + MIN_EXTENT_TOKENS)
        return ModelInfo(
            sizes=EntrySizes(1, 0, 0, 0),
            vocab_size=config.vocab_size,
            context_length=config.context_length,
            fingerprint=digest(numerics),
            device="the CPU",
            default_cache_bytes=all_tokens,
            limits=ExecutorLimits(drafts=0, whole_prompts=True),
        )

    def allocate(self, setup: PoolSetup) -> None:
        config, network = self._config, self._network
        max_rows = self._setup.options.step_tokens + config.context_length
        self._backend.allocate(network.forward, config.num_attention_heads, config.head_dim, max_rows)
        self._angles = network.angles(np.arange(config.context_length))
        zero = np.zeros(1, np.int32)
        # One token compiles every kernel.
        if not np.isfinite(self._pooled([Chunk(zero, zero, [], zero, pooling="mean")])).all():
            raise ModelError(DAMAGED_WEIGHTS.format(name=self._setup.name))

    def run(self, plan: StepPlan) -> StepResult:
        started = time.perf_counter()
        try:
            results = [ChunkResult(pooled=each) for each in self._pooled(plan.chunks)] if plan.chunks else []
        except WarmstateError:
            raise  # The model's files are at fault, and no request is.
        except Exception as error:
            log.exception("a step failed")
            return StepResult([ChunkResult() for _ in plan.chunks], fault=first_line(error))
        return StepResult(results, seconds=time.perf_counter() - started)

    def release(self, units: Units) -> None:
        """An encoder's pages take no memory."""

    def progress(self) -> int:
        return self._backend.progress()

    def close(self) -> None:
        self._backend.close()
        self._tensors.close()

    def _pooled(self, chunks: list[Chunk]) -> list[Floats]:
        lengths = [len(chunk.tokens) for chunk in chunks]
        tokens = np.concatenate([chunk.tokens for chunk in chunks], dtype=np.int64)
        positions = np.concatenate([chunk.positions for chunk in chunks], dtype=np.int64)
        pair_starts = np.repeat([chunk.pair_start or len(chunk.tokens) for chunk in chunks], lengths)
        embedded = self._network.embed(tokens, positions, positions >= pair_starts)
        states = self._backend.run(embedded, self._angles[positions], lengths)
        texts = np.split(states, np.cumsum(lengths[:-1], dtype=np.intp))
        return [_pool(rows, chunk.pooling) for rows, chunk in zip(texts, chunks, strict=True)]


def _pool(states: Floats, kind: str | None) -> Floats:
    return np.array(states.mean(axis=0) if kind == "mean" else states[0 if kind == "cls" else -1])
