"""The Python API and the command line share these settings of an engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from warmstate.models.image_size import LEAST_MAX_TOKENS
from warmstate.system.sizes import parse_size

DEFAULT_RUNNING = 32
# These are the types in which llama.cpp can keep KV, with their numbers in ggml.
LLAMA_KV_TYPES = {"f32": 0, "f16": 1, "bf16": 30, "f8_e4m3": 43, "q8_0": 8, "q5_1": 7, "q5_0": 6}
LLAMA_KV_TYPES |= {"q4_1": 3, "q4_0": 2, "iq4_nl": 20}
# Only the llama backend has the first options, and it has none of the second.
LLAMA_OPTIONS = ("n_gpu_layers", "n_cpu_moe", "tensor_split", "cache_type_k", "cache_type_v")
OWN_KERNEL_OPTIONS = ("quantize", "kv_dtype", "mmproj", "pooling")
CHOICES = {
    "kv_dtype": ("bfloat16", "float32", "int8"),
    "quantize": (None, "int8", "int4"),
    "backend": ("auto", "cpu", "llama", "torch", "triton"),
    **dict.fromkeys(("cache_type_k", "cache_type_v"), (None, *LLAMA_KV_TYPES)),
    "images": ("auto", "placeholder", "reject"),
    "pooling": (None, "mean", "cls", "last", "rank"),
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    threads: int | None = None
    max_model_len: int | None = None
    page_size: int = 1
    step_tokens: int = 512
    max_running: int | None = None
    max_queue: int = 256
    cache_memory: int | str | None = None
    kv_dtype: str = "bfloat16"
    quantize: str | None = None
    prefix_cache: bool = True
    prewarm: bool = True
    drafts: bool = True
    preserve_thinking: bool = False
    trust_special_tokens: bool = False
    sort_tools: bool = False
    keep_tools: bool = False
    chat_template: str | Path | None = None
    images: str = "auto"
    mmproj: str | Path | None = None
    image_max_tokens: int = 4096
    pooling: str | None = None
    disk_cache: bool = False  # Without `cache_dir`, this asks for the default folder if it is free.
    cache_dir: str | Path | None = None
    cache_disk: int | str = "20GiB"
    cache_disk_rate: int | str | None = None  # This many bytes a second replace the daily budget.
    replicas: int = 1  # So many engines divide the cache folder's size and its write budget.
    backend: str = "auto"
    device: str | None = None
    n_gpu_layers: int | None = None  # A negative number stands for all, as None does.
    n_cpu_moe: int | None = None
    tensor_split: Sequence[float] | None = None
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    memory_check: bool = True
    progress: bool = False

    def __post_init__(self) -> None:
        for name in ("threads", "max_model_len", "page_size", "step_tokens", "max_running", "max_queue"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"{name} must be a positive whole number, not {value!r}")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"{name} must be one of {', '.join(filter(None, choices))}, not {getattr(self, name)!r}"
                )
        if not isinstance(self.image_max_tokens, int) or self.image_max_tokens < LEAST_MAX_TOKENS:
            raise ValueError(f"image_max_tokens must be a whole number, and at least {LEAST_MAX_TOKENS}")
        if self.mmproj and self.images != "auto":
            raise ValueError(f"mmproj has no use where images is {self.images}")
        parse_size(self.cache_disk)
        if self.cache_disk_rate is not None and parse_size(self.cache_disk_rate) < 1:
            raise ValueError("cache_disk_rate must be above 0")
        parse_size(self.cache_memory or 0)
        if self.cache_dir and not self.prefix_cache:
            raise ValueError("a cache folder needs the prefix cache")
        self._check_backend()

    @property
    def running_limit(self) -> int:
        return self.max_running or DEFAULT_RUNNING

    @property
    def uses_torch(self) -> bool:
        return self.backend in ("torch", "triton")

    @property
    def asked_backend(self) -> tuple[str | None, str]:
        """Returns the backend that these options ask for, and a clause that says how. None leaves it open."""
        if self.backend != "auto":
            return self.backend, f"--backend {self.backend} was given"
        for backend, names in (("llama", LLAMA_OPTIONS), ("cpu", OWN_KERNEL_OPTIONS)):
            if given := self._first_given(names):
                return backend, f"--{given.replace('_', '-')} was given"
        return ("cpu", "--device cpu was given") if self.device == "cpu" else (None, "")

    def _first_given(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if getattr(self, name) != getattr(EngineOptions, name)), None)

    def _check_backend(self) -> None:
        backend = self.asked_backend[0]
        if backend == "llama" and (given := self._first_given(OWN_KERNEL_OPTIONS)):
            advice = ": use cache_type_k and cache_type_v" if given == "kv_dtype" else ""
            raise ValueError(f"{given} has no use with the llama backend{advice}")
        if backend != "llama" and (given := self._first_given(LLAMA_OPTIONS)):
            raise ValueError(f"{given} needs the llama backend")
        if backend == "torch" and self.quantize:
            raise ValueError("quantize needs the cpu backend, or the triton one")
        if backend == "triton" and self.kv_dtype == "int8":
            raise ValueError("int8 keys and values need the cpu backend, or the torch one")
        if backend in (None, "cpu") and self.device not in (None, "cpu"):
            raise ValueError(f"the device {self.device!r} needs the torch backend, or triton or llama")
        if not isinstance(self.n_gpu_layers or 0, int):
            raise ValueError(f"n_gpu_layers must be a whole number, not {self.n_gpu_layers!r}")
        if not isinstance(self.n_cpu_moe or 0, int) or (self.n_cpu_moe or 0) < 0:
            raise ValueError(f"n_cpu_moe must be a whole number from 0 up, not {self.n_cpu_moe!r}")
        shares = self.tensor_split
        if shares is not None and not (
            all(isinstance(each, int | float) and 0 <= each < math.inf for each in shares) and any(shares)
        ):
            raise ValueError(f"tensor_split must be a share for each GPU, such as 3,1, not {shares!r}")
