"""A list of work for the threads. A *stage* is one kernel with its arguments, cut into numbered *tasks*.

Stages that may run side by side are a *phase*, and all threads wait for a phase to end.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from warmstate.backends.cpu.runtime.compiler import Kernel
from warmstate.backends.cpu.runtime.simd import I64, INT, Builder, Value, inlined, primitive
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.backends.cpu.runtime.structs import Struct, pack


class Stage(NamedTuple):
    """Tasks are numbered through all stages. One with none of its own is part of the task before it."""

    kernel: int
    arguments_offset: int
    first_task: int
    end_task: int
    waits_for: int  # so many tasks must have ended before one of this stage begins


class StageList(NamedTuple):
    table: int  # [Stage]
    length: int
    arguments: int
    tasks: int


class Stages:
    def __init__(self) -> None:
        self.tasks = 0
        self.table: list[Stage] = []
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
            independent = False  # the stage before it was joined to one that this must wait for
        if not independent:
            if tasks == 1 and self.tasks == self._waits_for + 1:
                tasks = 0  # one task after one task: the same thread goes on, and no other need be told
            else:
                self._waits_for = self.tasks
        stage = Stage(
            kernel=kernel.address,
            arguments_offset=len(self._arguments),
            first_task=self.tasks,
            end_task=self.tasks + tasks,
            waits_for=self._waits_for,
        )
        self._arguments += pack(arguments)
        self.table.append(stage)
        self.tasks += tasks

    @cached_property
    def listed(self) -> StageList:
        """As kernels read them. From now on, adding a stage is an error."""
        # A bytearray cannot grow, and so cannot move, while an array looks into it.
        self._pinned = [
            np.frombuffer(data, np.uint8) for data in (b"".join(map(pack, self.table)), self._arguments)
        ]
        table, arguments = (data.ctypes.data for data in self._pinned)
        return StageList(table=table, length=len(self.table), arguments=arguments, tasks=self.tasks)


@primitive(types.void, INT, INT, INT, INT)
def _call_kernel(b: Builder, kernel: Value, *arguments: Value) -> None:
    b.call(b.inttoptr(kernel, ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), arguments)


@inlined
def run_task(stages: StageList, number: int, task: int, scratch: int) -> None:
    """A task of the stage of that number, with the stages that were joined to it."""
    stage = read(Stage, stages.table, number)
    _call_kernel(stage.kernel, stages.arguments + stage.arguments_offset, task - stage.first_task, scratch)
    for later in range(number + 1, stages.length):
        stage = read(Stage, stages.table, later)
        if stage.first_task < stage.end_task:
            break
        _call_kernel(stage.kernel, stages.arguments + stage.arguments_offset, 0, scratch)
