"""Starts llama.cpp in this process, takes over its log, and lists its devices."""

import ctypes
import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from warmstate.errors import ModelError

log = logging.getLogger("warmstate")

ERROR_LEVEL = 4  # This is GGML_LOG_LEVEL_ERROR.
DISCRETE, INTEGRATED = 1, 2  # These are the values of `ggml_backend_dev_type` for GPUs.
OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate|alloc\w* failed|out ?of ?(device)? ?memory", re.I)
FUNCTION_NAMES = re.compile(r"^(\w+: |error loading model( \w+)?: )+")


class LlamaError(Exception):
    """A call into llama.cpp failed, and the message is the first error in its log."""


class OutOfMemoryError(LlamaError):
    pass


class Gpu(NamedTuple):
    handle: int
    name: str  # This is a name such as CUDA0, which --device takes.
    description: str
    kind: int

    @property
    def uses_main_memory(self) -> bool:
        return self.kind == INTEGRATED or sys.platform == "darwin"


class Library:
    """llama.cpp has one log for a whole process, so a process has one of these, and keeps it."""

    def __init__(self) -> None:
        os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # Otherwise a crash would wait for a debugger.
        self._errors: list[str] = []
        self._on_log = llama_cpp.llama_log_callback(self._write_log)
        llama_cpp.llama_log_set(self._on_log, None)
        llama_cpp.llama_backend_init()
        # llama-cpp-python has no bindings for ggml's devices.
        folder = llama_cpp.llama_cpp._base_path
        self._registry, self._base = (load_shared_library(name, folder) for name in ("ggml", "ggml-base"))

    def failure(self) -> LlamaError:
        """Returns the error of the call that has just failed."""
        errors, self._errors = self._errors, []
        kind = OutOfMemoryError if any(map(OUT_OF_MEMORY.search, errors)) else LlamaError
        return kind(FUNCTION_NAMES.sub("", errors[0]) if errors else "llama.cpp gave no reason")

    def gpus(self, names: Sequence[str] | None = None) -> list[Gpu]:
        """Returns the GPUs with these names, or else those that llama.cpp uses by default."""
        found = {}
        for number in range(_call(self._registry.ggml_backend_dev_count, ctypes.c_size_t)):
            handle = _call(self._registry.ggml_backend_dev_get, ctypes.c_void_p, ctypes.c_size_t(number))
            device = ctypes.c_void_p(handle)
            kind = _call(self._base.ggml_backend_dev_type, ctypes.c_int, device)
            name = _call(self._base.ggml_backend_dev_name, ctypes.c_char_p, device).decode()
            description = _call(self._base.ggml_backend_dev_description, ctypes.c_char_p, device)
            if kind in (DISCRETE, INTEGRATED):
                found[name] = Gpu(handle, name, description.decode(errors="replace"), kind)
        if names is None:
            return [gpu for gpu in found.values() if gpu.kind == DISCRETE] or list(found.values())
        if unknown := [name for name in names if name not in found]:
            raise ModelError(f"llama.cpp has no device {unknown[0]!r}; it has: {', '.join([*found, 'none'])}")
        return [found[name] for name in names]

    def free_bytes(self, gpu: Gpu) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        figures = ctypes.byref(free), ctypes.byref(total)
        _call(self._base.ggml_backend_dev_memory, None, ctypes.c_void_p(gpu.handle), *figures)
        # A device that holds more than it should reports a negative number, which wraps around.
        return free.value if free.value <= total.value else 0

    def cpu_buffer_type(self) -> int:
        return int(_call(self._base.ggml_backend_cpu_buffer_type, ctypes.c_void_p))

    def _write_log(self, level: int, text: bytes, _: object) -> None:
        line = text.decode(errors="replace").strip()
        if level == ERROR_LEVEL:
            self._errors.append(line)
        log.debug("llama.cpp: %s", line)


def _call(function: Any, result_type: Any, *arguments: Any) -> Any:
    function.restype = result_type
    return function(*arguments)
