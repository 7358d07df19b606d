"""An executor is set up in two rounds, since its pools are sized from what loading the model shows."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from warmstate.api.options import EngineOptions
from warmstate.backends.memory import EntrySizes
from warmstate.cache.allocator import Units
from warmstate.core.plan import ExecutorLimits, StepPlan, StepResult
from warmstate.models.vision_tower import Tower

CACHE_SHARE = 1 / 3  # The cache gets this share of the main memory that the model leaves.
MIN_DEFAULT_TOKENS = 4096  # However little that is, a request may have so many tokens.
EMBEDDING_CACHE_BYTES = 256 << 20  # Images' embeddings are kept for where the prefix cache cannot serve.
LARGEST_IMAGES_AT_ONCE = 2  # There is room to encode so many of the largest images at once.
DAMAGED_WEIGHTS = (
    "{name} gives NaN or infinite logits: its weights are damaged, or were converted wrongly. "
    "Download or convert it again"
)


@dataclass(frozen=True)
class ExecutorSetup:
    name: str
    path: Path  # This is a folder or a GGUF file.
    threads: int
    kv_dtype: str = "bfloat16"
    quantize: str | None = None
    backend: str = "cpu"
    device: str | None = None
    progress: bool = False
    stored_fingerprints: frozenset[str] = frozenset()  # The cache folder has entries under these.
    mtp_head: bool = False
    tower: Tower | None = None
    is_encoder: bool = False
    # The llama backend and the encoder plan their memory by these options.
    options: EngineOptions = field(default_factory=EngineOptions)


@dataclass(frozen=True)
class ModelInfo:
    sizes: EntrySizes
    vocab_size: int
    context_length: int
    fingerprint: str  # Two fingerprints are equal only where the cached bits would be.
    device: str  # This says where the model runs, for the log.
    default_cache_bytes: int | None = None  # Without it, the estimate from before the loading stands.
    limits: ExecutorLimits = field(default_factory=ExecutorLimits)
    older_numerics: int | None = None  # This numerics version runs for the cache folder's sake.
    tower_fingerprint: str | None = None
    ngram_digest: str | None = None  # This covers the n-gram tables, which the fingerprint only samples.


@dataclass(frozen=True)
class PoolSetup:
    page_size: int
    extent_tokens: int
    extents: int
    slots: int
    known_tokens: int  # The tokenizer has so many. Later rows of the embedding are padding, and never drawn.
    cache_files: Path | None = None
    blocks: int = 0  # Sliding windows get so many blocks.


class AnyExecutor(Protocol):
    """The core sees this of the executors for our own kernels, for llama.cpp's and for encoders."""

    has_mtp_head: bool

    def load(self) -> ModelInfo: ...

    def allocate(self, setup: PoolSetup) -> None: ...

    def run(self, plan: StepPlan) -> StepResult: ...

    def release(self, units: Units) -> None:
        """Hands free memory back to the system."""

    def progress(self) -> int:
        """Returns a number that changes while a step moves on. Any thread may ask."""

    def close(self) -> None: ...
