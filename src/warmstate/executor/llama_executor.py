"""Runs step plans on llama.cpp."""

import time
from collections import Counter

from warmstate.backends.llama.context import SCORED_ROWS
from warmstate.backends.llama.network import LlamaNetwork
from warmstate.backends.llama.pools import HostPools
from warmstate.backends.llama.sequences import Sequences
from warmstate.backends.memory import EntrySizes
from warmstate.cache.allocator import Units
from warmstate.core.plan import MAX_DRAFTS, ExecutorLimits, StepPlan, StepResult
from warmstate.executor.llama_model import LlamaModel
from warmstate.executor.runner import Runner, make_samplers
from warmstate.executor.setup import ExecutorSetup, ModelInfo, PoolSetup
from warmstate.executor.transfers import Transfers

LONGEST_STEP_SECONDS = 600  # llama.cpp shows no progress within a step, so one counts as alive for so long.
MIN_ROW_BYTES = 16  # The cache measures length in pages, so a model with no KV gets empty rows of this size.


class LlamaExecutor:
    """This executor always has a process to itself, whose end frees all that it holds."""

    has_mtp_head = False

    def __init__(self, setup: ExecutorSetup) -> None:
        self._setup = setup
        self._transfers: Transfers | None = None
        self._step_started: float | None = None

    def load(self) -> ModelInfo:
        model = self._model = LlamaModel(self._setup)
        shape, sizes = model.context.shape, model.memory.sizes
        self._sizes = EntrySizes(max(MIN_ROW_BYTES, sizes.row_bytes), sizes.state_bytes, 0, 0)
        is_recurrent = model.weights.is_recurrent
        limits = ExecutorLimits(
            sequences=shape.sequences,
            tokens=shape.tokens,
            scored_tokens=SCORED_ROWS,
            drafts=shape.rollback if is_recurrent else MAX_DRAFTS,
            # llama.cpp runs unequal drafts in several passes, and can take back only the last pass.
            drafts_only_alone=is_recurrent,
            copies_checkpoints=True,
        )
        return ModelInfo(
            sizes=self._sizes,
            vocab_size=model.weights.vocab_size,
            context_length=model.weights.context_length,
            fingerprint=model.fingerprint,
            device=model.describe(),
            default_cache_bytes=model.default_cache_bytes,
            limits=limits,
        )

    def allocate(self, setup: PoolSetup) -> None:
        model = self._model
        self._pools = HostPools(self._sizes, setup.extent_tokens, setup.extents, setup.slots)
        self._sequences = Sequences(model.context, model.memory, self._pools, setup.page_size)
        samplers = make_samplers(self._setup.threads, model.weights.vocab_size)
        network = LlamaNetwork(model.context, self._sequences)
        self._runner = Runner(network, setup.page_size, setup.known_tokens, samplers)
        if setup.cache_files:
            self._transfers = Transfers(self._pools, setup.cache_files, setup.page_size)

    def run(self, plan: StepPlan) -> StepResult:
        """A failure outside the runner ends the core, since the cache may by then count on what was lost."""
        self._step_started = started = time.perf_counter()
        self._sequences.end_all_but(plan.leases)
        self._pools.release(plan.release)
        self._pools.make_resident(plan.spare_slots)
        if self._transfers:
            self._transfers.start(plan)
        result = self._runner.run(plan)
        if result.fault is not None:
            self._sequences.discard([*plan.chunks, *plan.replays])
        if self._transfers:
            result.transfers = self._transfers.collect()
        result.copied_tokens, self._sequences.copied_tokens = self._sequences.copied_tokens, Counter()
        result.seconds = time.perf_counter() - started
        self._step_started = None
        return result

    def release(self, units: Units) -> None:
        """Hands free memory back to the system. The cache was cleared, so the context forgets too."""
        self._sequences.discard_idle()
        self._pools.release(units)

    def progress(self) -> int:
        started = self._step_started
        return 0 if started is None else int(min(time.perf_counter() - started, LONGEST_STEP_SECONDS))

    def close(self) -> None:
        if self._transfers:
            self._transfers.close()
