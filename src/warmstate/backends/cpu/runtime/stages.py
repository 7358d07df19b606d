"""The threads work through a list of *stages*, each one kernel with its arguments, cut into *tasks*.

Stages that may run side by side are a *phase*, and all threads wait for a phase to end.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from warmstate.backends.cpu.runtime.compiler import Kernel
from warmstate.backends.cpu.runtime.simd import I64, INT, inlined, primitive
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.backends.cpu.runtime.structs import Struct, encoding_of, pack


class Stage(NamedTuple):
    """Tasks are numbered across all stages. A stage without any runs as part of the task before it."""

    kernel: int
    arguments_offset: int
    first_task: int
    end_task: int
    waits_for: int  # This many tasks must have ended before one of this stage begins.


class StageList(NamedTuple):
    table: int  # This points to an array of Stage.
    length: int
    arguments: int
    tasks: int


class Stages:
    def __init__(self) -> None:
        self.tasks = 0
        self.table: list[Stage] = []
        self._kernels: list[Kernel] = []
        self._waits_for = 0
        self._arguments = bytearray()

    def add(self, kernel: Kernel, tasks: int, arguments: Struct, independent: bool = False) -> None:
        """An `independent` stage may run beside the one before it. Any other waits for all earlier ones."""
        if type(arguments) is not kernel.declaration:
            wanted = kernel.declaration.__name__
            raise TypeError(f"the kernel {kernel.name} takes {wanted}, not {type(arguments).__name__}")
        if not tasks:
            return
        if self.table and self.table[-1].first_task == self.tasks:
            independent = False  # The previous stage was joined to one that this must wait for.
        if not independent:
            if tasks == 1 and self.tasks == self._waits_for + 1:
                tasks = 0  # One task follows one task, so the same thread goes on and tells no other.
            else:
                self._waits_for = self.tasks
        stage = Stage(
            kernel=0,  # `listed` fills it in.
            arguments_offset=len(self._arguments),
            first_task=self.tasks,
            end_task=self.tasks + tasks,
            waits_for=self._waits_for,
        )
        self._arguments += pack(arguments)
        self.table.append(stage)
        self._kernels.append(kernel)
        self.tasks += tasks

    @cached_property
    def listed(self) -> StageList:
        """Loads the kernels, and returns the stages as threads read them. No stage may be added later."""
        table = np.array(self.table, encoding_of(Stage).dtype)
        table["kernel"] = [kernel.address for kernel in self._kernels]
        # A bytearray cannot grow, and so cannot move, while an array looks into it.
        arguments = np.frombuffer(self._arguments, np.uint8)
        self._pinned = table, arguments
        return StageList(table.ctypes.data, len(table), arguments.ctypes.data, self.tasks)


def c_caller(count: int) -> Any:
    """Returns a primitive that calls the C function at an address with `count` integers."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * count).as_pointer()
    declare = primitive(types.void, *[INT] * (1 + count))
    return declare(lambda b, address, *arguments: b.call(b.inttoptr(address, kind), arguments))


_call_kernel = c_caller(3)


@inlined
def run_task(stages: StageList, number: int, task: int, scratch: int) -> None:
    """Runs a task of the stage with that number, and then the stages that were joined to it."""
    stage = read(Stage, stages.table, number)
    _call_kernel(stage.kernel, stages.arguments + stage.arguments_offset, task - stage.first_task, scratch)
    for later in range(number + 1, stages.length):
        stage = read(Stage, stages.table, later)
        if stage.first_task < stage.end_task:
            break
        _call_kernel(stage.kernel, stages.arguments + stage.arguments_offset, 0, scratch)
