"""What the engine says to a worker, in process or not."""

from dataclasses import dataclass
from pathlib import Path

from warmstate.models.vision_tower import Tower

EMBEDDING_CACHE_BYTES = 256 << 20  # of images; they serve where the prefix cache cannot
LARGEST_IMAGES_AT_ONCE = 2  # the room for images that are being encoded


@dataclass(frozen=True)
class ExecutorSetup:
    name: str
    path: Path  # of a folder or a GGUF file
    threads: int
    kv_dtype: str = "bfloat16"
    quantize: str | None = None
    backend: str = "cpu"
    device: str | None = None
    progress: bool = False
    stored_fingerprints: frozenset[str] = frozenset()  # of the cache folder's entries
    mtp_head: bool = False
    tower: Tower | None = None


@dataclass(frozen=True)
class ModelInfo:
    kv_bytes_per_token: int
    state_bytes: int
    vocab_size: int
    context_length: int
    fingerprint: str  # equal only where the cached bits would be
    free_device_bytes: int | None = None  # None if the cache lives in main memory
    older_numerics: int | None = None  # the version that runs for the cache folder's sake
    tower_fingerprint: str | None = None
    ngram_digest: str | None = None  # covers the n-gram tables, which the fingerprint only samples


@dataclass(frozen=True)
class PoolSetup:
    page_size: int
    extent_tokens: int
    extents: int
    slots: int
    known_tokens: int  # the tokenizer's; later rows of the embedding are padding, and never drawn
    cache_files: Path | None = None
