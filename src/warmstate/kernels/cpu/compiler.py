"""Compiles kernels to C functions, once for each machine."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types

from warmstate.folders import derived_folder

# kernel(job's arguments, task number, address of this thread's scratch memory)
KERNEL = types.void(types.CPointer(types.int64), types.int64, types.int64)


def source_digest() -> str:
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class Compiler:
    def __init__(self, on_compile: Callable[[str], None] = lambda name: None) -> None:
        # Numba watches only a function's own file, so the folder is named after all of them.
        self._folder = derived_folder("kernels") / source_digest()
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._on_compile = on_compile

    def address(self, source: Callable[..., Any], *variant: str) -> int:
        """Of a kernel. With a variant, `source(*variant)` makes the kernel."""
        if (source, *variant) not in self._compiled:
            function = source(*variant) if variant else source
            if variant:  # cached variants would otherwise share a symbol
                function.__name__ = function.__qualname__ = "_".join([source.__name__, *variant])
            self._compiled[source, *variant] = self.compile(function, KERNEL)
        return int(self._compiled[source, *variant].address)

    def compile(self, function: Callable[..., Any], signature: Any) -> Any:
        self._on_compile(function.__name__)
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(self._folder)
        try:
            return numba.cfunc(signature, cache=self._can_cache(), error_model="numpy", _nrt=False)(function)
        except OSError:  # a full disk costs only the next start's time
            return numba.cfunc(signature, error_model="numpy", _nrt=False)(function)
        finally:
            numba.config.CACHE_DIR = usual

    def _can_cache(self) -> bool:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / "writable").touch()
        except OSError:
            return False
        return True
