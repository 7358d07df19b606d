"""This module compiles kernels to C functions, once for each machine.

A kernel is `def name(args: SomeStruct, task: int, scratch: int) -> None`. The annotation of `args` is the one
declaration through which its arguments are written and read. `scratch` is the address of memory that only the
calling thread uses.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, get_type_hints

import numba
from numba import types

from warmstate import backends
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.struct_access import STRUCT_ADDRESS, numba_type
from warmstate.backends.cpu.runtime.structs import Struct
from warmstate.system import build_cache
from warmstate.system.progress import ProgressBar

SIGNATURE = types.void(STRUCT_ADDRESS, types.int64, types.int64)
BAR = "{desc}: {n}/{total} |{bar}|"  # tqdm's usual figures would not fit 80 columns beside the sentence.


@dataclass
class Kernel:
    function: Callable[..., None]
    declaration: type[Struct]  # This is the type of the kernel's arguments.
    compiler: "Compiler"
    code: Any = None  # Numba's object owns the machine code.

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def address(self) -> int:
        return int(self.load().address)

    def load(self) -> Any:
        """Returns the code. The first call also loads every other kernel that has been asked for."""
        if self.code is None:
            self.compiler.load_pending()
        return self.code


class _NotCachedError(Exception):
    """The build cache lacks the kernel."""


def _refuse_to_compile(*arguments: object) -> NoReturn:
    """This takes the place of Numba's compiler, which is called only when Numba's cache misses."""
    raise _NotCachedError


def source_digest(package: Path) -> str:
    digest = hashlib.sha256(numba.__version__.encode())
    digest.update(HOST.arm_features.encode())  # Numba's own key for the processor lacks some of them.
    for path in sorted(package.rglob("*.py")):
        digest.update(path.relative_to(package).as_posix().encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class Compiler:
    """The compiler loads no kernel until one is about to run, so it knows how many it has to compile."""

    def __init__(self, progress: bool = False, label: str = "CPU kernels") -> None:
        self.loaded = 0
        self._shows_progress = progress
        self._label = label
        # Numba watches only a function's own file, but its helpers and structs may be anywhere in `backends`.
        self._folder = build_cache.home() / "kernels" / source_digest(Path(backends.__file__).parent)
        self._can_keep = True
        self._kernels: dict[tuple[Callable[..., Any], str], Kernel] = {}
        self._lock = threading.Lock()  # Several packing threads may ask for a kernel at once.
        with contextlib.suppress(OSError):
            os.utime(self._folder)  # The build cache takes this time as the last use.

    def kernel(self, source: Callable[..., Any], variant: str = "") -> Kernel:
        """Returns the kernel without loading it. If there is a variant, `source(variant)` is its function."""
        with self._lock:
            if (source, variant) not in self._kernels:
                function = source
                if variant:
                    function = source(variant)
                    # Cached variants would otherwise share a symbol.
                    function.__name__ = function.__qualname__ = f"{source.__name__}_{variant}"
                self._kernels[source, variant] = Kernel(function, get_type_hints(function)["args"], self)
            return self._kernels[source, variant]

    def load_pending(self) -> None:
        """Loads the kernels that the build cache has, and then compiles the rest with a progress bar."""
        with self._lock:
            missing = []
            for kernel in [kernel for kernel in self._kernels.values() if kernel.code is None]:
                try:
                    self._load(kernel, pipeline_class=_refuse_to_compile)
                except _NotCachedError:
                    missing.append(kernel)
            if missing:
                self._compile(missing)

    def _compile(self, kernels: list[Kernel]) -> None:
        remark = "this happens once" if self._can_keep else f"they cannot be kept in {build_cache.home()}"
        stage = f"compiling {self._label} for this machine ({remark})"
        shown = self._shows_progress
        with ProgressBar(desc=stage, total=len(kernels), unit=" kernels", shown=shown, bar_format=BAR) as bar:
            bar.update(0)  # This announces the stage before the first kernel is done.
            for kernel in kernels:
                self._load(kernel)
                bar.update()

    def _load(self, kernel: Kernel, **options: Any) -> None:
        options |= {"locals": {"args": numba_type(kernel.declaration)}, "error_model": "numpy", "_nrt": False}
        folder = self._folder / kernel.name
        usual_folder = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder)
        try:
            with build_cache.checksummed(folder):  # Numba would run whatever it finds in its files.
                kernel.code = numba.cfunc(SIGNATURE, cache=True, **options)(kernel.function)
        except OSError:  # A full or read-only disk costs only time.
            self._can_keep = False
            kernel.code = numba.cfunc(SIGNATURE, **options)(kernel.function)
        finally:
            numba.config.CACHE_DIR = usual_folder
        self.loaded += 1
