"""Loads a model onto a backend, and runs step plans on it."""

import time
from dataclasses import replace

import numpy as np

from warmstate.backends.batch import Batch
from warmstate.backends.draws import Drawing, PlainDrawing, rows_of
from warmstate.backends.matrix import Floats
from warmstate.backends.ops import Backend, Origin, Tensor
from warmstate.backends.vision_ops import VisionBackend
from warmstate.cache.allocator import Units
from warmstate.cache.spans import NO_SLOT, LinearStateCacheOp, Span
from warmstate.cache.windows import Window
from warmstate.core.plan import Chunk, StepPlan, StepResult
from warmstate.errors import ModelError
from warmstate.executor.daemon_pool import DaemonPool
from warmstate.executor.device_sampler import DeviceSampler
from warmstate.executor.fingerprints import Fingerprint, choose_fingerprint, digest, with_lanes
from warmstate.executor.image_encoder import ImageEncoder
from warmstate.executor.mtp import MtpDrafter
from warmstate.executor.ngram_digest import ngram_digest
from warmstate.executor.runner import Runner, make_samplers
from warmstate.executor.setup import DAMAGED_WEIGHTS, ExecutorSetup, ModelInfo, PoolSetup
from warmstate.executor.transfers import Transfers
from warmstate.models.decoder import Decoder
from warmstate.models.formats.tensors import Tensors
from warmstate.models.hub.locate import Location
from warmstate.models.model import Model, read_model
from warmstate.models.vision_tower import tower_quantisation
from warmstate.system.progress import announce

# The cache takes this share of the device memory that the weights leave. The torch backend reserves KV and
# states separately, and so takes up to twice its share.
DEVICE_MEMORY_SHARES = {"torch": 0.35, "triton": 0.6}


def make_backend(setup: ExecutorSetup) -> Backend:
    if setup.backend == "cpu":
        from warmstate.backends.cpu.backend import CpuBackend

        return CpuBackend(setup.threads, setup.kv_dtype, setup.quantize, setup.progress)
    try:
        from warmstate.backends.torch.backend import TorchBackend

        if setup.backend == "triton":
            from warmstate.backends.triton.backend import TritonBackend

            return TritonBackend(setup.threads, setup.kv_dtype, setup.device, setup.quantize)
    except ImportError as error:
        extra = "gpu" if setup.backend == "triton" else "torch"
        raise ModelError(f"the {setup.backend} backend needs the extra `{extra}` ({error})") from error
    return TorchBackend(setup.threads, setup.kv_dtype, setup.device)


def _make_vision_backend(setup: ExecutorSetup) -> VisionBackend:
    if setup.backend == "cpu":
        from warmstate.backends.cpu.vision import CpuVision

        return CpuVision(setup.threads, tower_quantisation(setup.quantize), setup.progress)
    from warmstate.backends.torch.vision import TorchVision

    return TorchVision(make_backend(replace(setup, backend="torch")))


class Executor:
    def __init__(self, setup: ExecutorSetup) -> None:
        self._setup = setup
        self.has_mtp_head = setup.mtp_head
        model = read_model(Location(setup.name, setup.path))
        assert isinstance(model, Model)
        self._model = model
        self._shape = self._model.memory
        self.backend = make_backend(setup)
        self._rows = rows_of(self.backend)
        self._tensors = Tensors(self._model.places)
        self._transfers: Transfers | None = None
        self._runner: Runner
        self._samplers: DaemonPool | None = None
        self._decoder: Decoder | None = None
        self._head: MtpDrafter | None = None
        self._images: ImageEncoder | None = None
        # These are the backbone's final states in the last step, if anything but sampling needs them.
        self._states: Tensor
        self._draft_states: Tensor

    def load(self) -> ModelInfo:
        announce("reading weights")
        origin = self._tensors.origin(self._setup.name)
        # The settings decide which rows of a tensor go where.
        origin = replace(origin, stamp=f"{origin.stamp} {digest(self._model.settings)}")
        self._decoder = Decoder(self._model, self._tensors, self.backend)
        fingerprint, older = self._choose_numerics(origin)
        ngrams = ngram_digest(self._model, self._tensors, origin, self._setup.progress)
        kv_bytes_per_token = self._shape.kv_bytes_per_token(self._setup.kv_dtype)
        state_bytes = self.backend.slot_bytes(self._shape)
        if self._setup.mtp_head:
            # The head is too small for a progress bar.
            backend = make_backend(replace(self._setup, progress=False))
            self._head = MtpDrafter(self._model, self._tensors, backend, self._setup.kv_dtype, self._logits)
            self._head.finish_loading(origin)
            kv_bytes_per_token += self._head.kv_bytes_per_token
            state_bytes += self._head.state_bytes
        tower_fingerprint = None
        if self._setup.tower:
            self._images = ImageEncoder(self._setup.tower, _make_vision_backend(self._setup))
            tower_fingerprint = digest(with_lanes(self._images.load(self._setup.name), fingerprint.lanes))
        device, cache_bytes = "the CPU", None
        if (free := self.backend.free_device_bytes()) is not None:
            device = self._setup.device or "cuda"
            cache_bytes = int(DEVICE_MEMORY_SHARES[self._setup.backend] * free)
        return ModelInfo(
            sizes=self._shape.sizes(self._setup.kv_dtype)._replace(
                kv_bytes_per_token=kv_bytes_per_token, state_bytes=state_bytes
            ),
            vocab_size=self._model.config.vocab_size,
            context_length=self._model.rope.context_length,
            fingerprint=fingerprint.name,
            device=device,
            default_cache_bytes=cache_bytes,
            older_numerics=older,
            tower_fingerprint=tower_fingerprint,
            ngram_digest=ngrams,
        )

    def _choose_numerics(self, origin: Origin) -> tuple[Fingerprint, int | None]:
        """Picks the newest numerics version, unless the cache folder has this model only in an older one."""
        stored, newest = self._setup.stored_fingerprints, self._finish_loading(origin, None)
        if not stored or newest.name in stored or not (versions := self.backend.older_numerics()):
            return newest, None
        for version in versions:
            fingerprint = self._finish_loading(origin, version)
            # Another processor's entries do not hold this one back.
            if fingerprint.name in stored and fingerprint.lanes is None:
                return fingerprint, version
        return self._finish_loading(origin, None), None

    def _finish_loading(self, origin: Origin, version: int | None) -> Fingerprint:
        numerics = self.backend.finish_loading(origin, version)
        settings = {
            name: value
            for name, value in self._model.settings.items()
            if name not in ("transformers_version", "_name_or_path")
        }
        rest: list[object] = [settings, self._setup.quantize, self._setup.kv_dtype]
        return choose_fingerprint(numerics, rest, self._setup.stored_fingerprints)

    def allocate(self, setup: PoolSetup) -> None:
        self.backend.allocate(
            self._shape, setup.page_size, setup.extent_tokens, setup.extents, setup.slots, setup.blocks
        )
        device_sampler = (
            DeviceSampler(self.backend, setup.known_tokens) if isinstance(self.backend, Drawing) else None
        )
        self._samplers = make_samplers(self._setup.threads, self._model.config.vocab_size)
        plain_drawing = self.backend if isinstance(self.backend, PlainDrawing) else None
        self._runner = Runner(
            self, setup.page_size, setup.known_tokens, self._samplers, device_sampler, plain_drawing
        )
        if self._head:
            self._head.allocate(setup)
        if setup.cache_files:
            window_bytes = self._shape.window_tokens * self._shape.window_bytes_per_token(
                self._setup.kv_dtype
            )
            self._transfers = Transfers(
                self.backend, setup.cache_files, setup.page_size, self._head, window_bytes
            )
        announce("loading kernels")
        # One token and one draft through every kernel compile them all.
        zero = np.zeros(1, np.int32)
        blocks = np.arange(min(1, setup.blocks), dtype=np.int32)
        span = Span(0, 1, LinearStateCacheOp(0 if setup.slots else NO_SLOT), linear_state_initialized=False)
        chunk = Chunk(
            zero, zero, [span], np.zeros(2, np.int32), output_rows=(0,), drafts=(0,), window=Window(0, blocks)
        )
        logits = self.forward(Batch([chunk], setup.page_size))
        if not np.isfinite(abs(logits[:, : setup.known_tokens]).sum(1).tolist()).all():
            raise ModelError(DAMAGED_WEIGHTS.format(name=self._setup.name))
        if device_sampler:
            device_sampler.compile(logits[0])
        self.release(Units([0], [0] if setup.slots else [], blocks.tolist()))

    def forward(self, batch: Batch) -> Tensor:
        assert self._decoder is not None
        if self._images:
            batch.image_rows = [(each.row, self._images.embeddings(each)) for each in batch.images]
        pooled = [number for number, chunk in enumerate(batch.chunks) if chunk.pooling]
        if not (self._head or batch.is_scored or pooled):
            return self._rows.run_rows(self._decoder.forward, batch)
        self._states = self._rows.join([self._rows.run_rows(self._decoder.hidden_states, batch)])
        for number in pooled:
            end = batch.sequences[number].spans[-1].end_row
            batch.pooled[number] = self._rows.to_host(self._states[end - 1 : end])[0].copy()
        if self._head:
            self._head.follow(batch, self._states)
            self._draft_states = self._states[batch.draft_rows]
        return self._logits(self._states[batch.output_rows], self._decoder.outputs)

    def logits_of(self, rows: range) -> Floats:
        logits = self._logits(self._states[rows.start : rows.stop], self._model.config.vocab_size)
        return self._rows.to_host(logits)

    def draft(self, chunks: list[Chunk]) -> list[tuple[int, ...]]:
        assert self._head is not None
        return self._head.draft(chunks)

    def replay(self, batch: Batch, journal_rows: list[int]) -> None:
        self.backend.replay(batch, journal_rows)
        if self._head:
            firsts = zip(batch.sequences, journal_rows, strict=True)
            parts = [self._draft_states[first : first + sequence.rows] for sequence, first in firsts]
            self._head.follow(batch, self._rows.join(parts))

    def _logits(self, states: Tensor, tokens: int) -> Tensor:
        assert self._decoder is not None
        return self._rows.multiply_rows(states, self._decoder.head, tokens, self._decoder.logit_cap)

    def release(self, units: Units) -> None:
        """Hands free memory back to the system."""
        self.backend.release(units)
        if self._head:
            self._head.release(units.extents)

    def run(self, plan: StepPlan) -> StepResult:
        started = time.perf_counter()
        self.release(plan.release)
        self.backend.make_resident(plan.spare_slots)
        if self._transfers:
            self._transfers.start(plan)
        result = self._runner.run(plan)
        if self._transfers:
            result.transfers = self._transfers.collect()
        result.seconds = time.perf_counter() - started
        if self._images:
            result.ready_images, result.encoded_images = self._images.work(plan.images, result.seconds)
        return result

    def progress(self) -> int:
        return self.backend.progress() + (self._images.backend.progress() if self._images else 0)

    def close(self) -> None:
        if self._transfers:
            self._transfers.close()
        if self._samplers:
            self._samplers.shutdown()
        self._decoder = None  # The decoder holds the weights, if the backend does not.
        if self._head:
            self._head.backend.close()
        self._head = None
        if self._images:
            self._images.close()
        self._images = None
        self.backend.close()
        self._tensors.close()
