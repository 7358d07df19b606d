"""Compiles kernels to C functions, once for each machine.

A kernel is `def name(args: SomeStruct, task: int, scratch: int) -> None`. The annotation of `args` is the one
declaration through which its arguments are written and read. `scratch` is the address of memory that only the
calling thread uses.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import numba
from numba import types

from warmstate import backends
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.struct_access import STRUCT_ADDRESS, numba_type
from warmstate.backends.cpu.runtime.structs import Struct
from warmstate.system import build_cache

SIGNATURE = types.void(STRUCT_ADDRESS, types.int64, types.int64)


class Kernel(NamedTuple):
    name: str
    declaration: type[Struct]  # of its arguments
    address: int
    code: object  # owns what the address points to


def source_digest(package: Path) -> str:
    digest = hashlib.sha256(numba.__version__.encode())
    digest.update(HOST.arm_features.encode())  # Numba's own key for the processor lacks some of them
    for path in sorted(package.rglob("*.py")):
        digest.update(path.relative_to(package).as_posix().encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class Compiler:
    def __init__(self, on_compile: Callable[[str], None] = lambda name: None) -> None:
        # Numba watches only a function's own file, but its helpers and structs may be anywhere in `kernels`.
        self._folder = build_cache.home() / "kernels" / source_digest(Path(backends.__file__).parent)
        self._kernels: dict[tuple[Callable[..., Any], str], Kernel] = {}
        self._on_compile = on_compile
        self._lock = threading.Lock()  # packing threads ask for kernels at once
        with contextlib.suppress(OSError):
            os.utime(self._folder)  # marks its last use

    def kernel(self, source: Callable[..., Any], variant: str = "") -> Kernel:
        """With a variant, `source(variant)` makes the function to compile."""
        with self._lock:
            if (source, variant) not in self._kernels:
                function = source
                if variant:
                    function = source(variant)
                    # Cached variants would otherwise share a symbol.
                    function.__name__ = function.__qualname__ = f"{source.__name__}_{variant}"
                self._kernels[source, variant] = self._compile(function)
            return self._kernels[source, variant]

    def _compile(self, function: Callable[..., None]) -> Kernel:
        self._on_compile(function.__name__)
        declaration = get_type_hints(function)["args"]
        options = {"locals": {"args": numba_type(declaration)}, "error_model": "numpy", "_nrt": False}
        folder = self._folder / function.__name__
        usual_folder = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder)
        try:
            with build_cache.sealed(folder):  # Numba would run whatever it finds in its files
                code = numba.cfunc(SIGNATURE, cache=True, **options)(function)
        except OSError:  # a full or read-only disk costs only time
            code = numba.cfunc(SIGNATURE, **options)(function)
        finally:
            numba.config.CACHE_DIR = usual_folder
        return Kernel(function.__name__, declaration, int(code.address), code)
