"""Compiles kernels to C functions, once for each machine."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types

from warmstate import derived

# kernel(job's arguments, task number, address of this thread's scratch memory)
KERNEL = types.void(types.CPointer(types.int64), types.int64, types.int64)


def source_digest() -> str:
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class Compiler:
    def __init__(self, on_compile: Callable[[str], None] = lambda name: None) -> None:
        # Numba watches only a function's own file, so the folder is named after all of them.
        self._folder = derived.home() / "kernels" / source_digest()
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._on_compile = on_compile
        self._lock = threading.Lock()  # packing threads ask for kernels at once
        with contextlib.suppress(OSError):
            os.utime(self._folder)  # its last use

    def address(self, source: Callable[..., Any], *variant: str) -> int:
        """Of a kernel. With a variant, `source(*variant)` makes the kernel."""
        with self._lock:
            if (source, *variant) not in self._compiled:
                function = source(*variant) if variant else source
                if variant:  # cached variants would otherwise share a symbol
                    function.__name__ = function.__qualname__ = "_".join([source.__name__, *variant])
                self._compiled[source, *variant] = self.compile(function, KERNEL)
            return int(self._compiled[source, *variant].address)

    def compile(self, function: Callable[..., Any], signature: Any) -> Any:
        self._on_compile(function.__name__)
        folder = self._folder / function.__name__
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            with derived.sealed(folder):  # Numba would run whatever it finds in its files
                return numba.cfunc(signature, cache=True, error_model="numpy", _nrt=False)(function)
        except OSError:  # a full or read-only disk costs only time
            return numba.cfunc(signature, error_model="numpy", _nrt=False)(function)
        finally:
            numba.config.CACHE_DIR = usual
