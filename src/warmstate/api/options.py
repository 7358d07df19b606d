"""The Python API and the command line share these settings of an engine."""

from dataclasses import dataclass
from pathlib import Path

from warmstate.models.image_size import LEAST_MAX_TOKENS
from warmstate.system.sizes import parse_size

CHOICES = {
    "kv_dtype": ("bfloat16", "float32", "int8"),
    "quantize": (None, "int8", "int4"),
    "backend": ("cpu", "torch", "triton"),
    "images": ("auto", "placeholder", "reject"),
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    threads: int | None = None
    max_model_len: int | None = None
    page_size: int = 1
    step_tokens: int = 512
    max_running: int = 32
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
    disk_cache: bool = False  # Without `cache_dir`, this asks for the default folder if it is free.
    cache_dir: str | Path | None = None
    cache_disk: int | str = "20GiB"
    cache_disk_rate: int | str | None = None  # This many bytes a second replace the daily budget.
    replicas: int = 1  # So many engines divide the cache folder's size and its write budget.
    backend: str = "cpu"
    device: str | None = None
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
        if self.backend == "torch" and self.quantize:
            raise ValueError("quantize needs the cpu backend, or the triton one")
        if self.backend == "triton" and self.kv_dtype == "int8":
            raise ValueError("int8 keys and values need the cpu backend, or the torch one")
        if self.backend == "cpu" and self.device not in (None, "cpu"):
            raise ValueError(f"the device {self.device!r} needs the torch backend, or the triton one")
        if self.cache_dir and not self.prefix_cache:
            raise ValueError("a cache folder needs the prefix cache")
