"""Lets the interpreter run what a GPU would: bfloat16 operands, and graphs that replay recorded launches."""

from functools import partial

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime import interpreter

from warmstate.backends.triton.backend import TritonBackend
from warmstate.backends.triton.step import Graphs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIONS = {"backend": "triton", "device": DEVICE, "cache_memory": "8MiB", "threads": 1}


def mend_interpreter(patch):
    """The interpreter truncates to bfloat16 where a GPU rounds."""
    builder, cast = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.cast_impl

    def cast_impl(self, source, target):
        if source.dtype.scalar == tl.bfloat16:
            widened = (source.data.astype(np.uint32) << 16).view(np.float32)
            source = interpreter.TensorHandle(widened, tl.float32)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        bits = source.data.astype(np.float32).view(np.uint32)
        return interpreter.TensorHandle(
            ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16
        )

    call, seen = interpreter.InterpretedFunction.__call__, set()

    def call_quickly(self, *arguments, **keywords):
        # The interpreter would patch the whole language for each call from a kernel, which is most of its
        # time.
        if self.fn.__module__ in seen:
            return self.rewrite()(*arguments, **keywords)
        seen.add(self.fn.__module__)
        return call(self, *arguments, **keywords)

    patch.setattr(builder, "cast_impl", cast_impl)
    patch.setattr(interpreter.InterpretedFunction, "__call__", call_quickly)


def use_gpu_paths(patch):
    start = TritonBackend.__init__

    def as_on_cuda(self, *arguments):
        start(self, *arguments)
        self._dtype = self._kv_dtype
        self._graphs.are_used = True

    patch.setattr(TritonBackend, "__init__", as_on_cuda)
    patch.setattr(Graphs, "_capture", lambda self, launch: Recording().capture(launch))


class Recording(TorchDispatchMode):
    """A recording, like a CUDA graph, knows only launches and their tensors, and no Python runs again."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def capture(self, launch):
        run = interpreter.InterpretedFunction.run
        interpreter.InterpretedFunction.run = lambda *a, **k: self._calls.append(partial(run, *a, **k))
        try:
            with self:
                return self._replay, launch()
        finally:
            interpreter.InterpretedFunction.run = run

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "the host waits in a capture"
        assert operation is not torch.ops.aten.lift_fresh.default, "host data in a capture"
        call = partial(operation, *arguments, **(keywords or {}))
        out = call()
        if "empty" in operation.__name__:
            self._calls.append(lambda: out.fill_(torch.nan if out.is_floating_point() else -1))
        elif operation._schema.is_mutable:
            self._calls.append(call)
        elif not operation.is_view:
            self._calls.append(lambda: out.copy_(call()))
        return out

    def _replay(self):
        with _disable_current_modes():
            for call in self._calls:
                call()
