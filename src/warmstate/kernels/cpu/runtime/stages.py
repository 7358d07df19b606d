"""A list of work for the threads. A *stage* is one kernel with its arguments, cut into numbered *tasks*."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from warmstate.kernels.cpu.runtime.compiler import Kernel
from warmstate.kernels.cpu.runtime.structs import Struct, pack


class Stage(NamedTuple):
    """Tasks are numbered through all stages."""

    kernel: int
    arguments_offset: int
    first_task: int
    end_task: int
    waits_for: int  # so many tasks must have ended before one of this stage begins


class Stages:
    def __init__(self) -> None:
        self.tasks = 0
        self._waits_for = 0
        self._table = bytearray()
        self._arguments = bytearray()

    def add(self, kernel: Kernel, tasks: int, arguments: Struct, independent: bool = False) -> None:
        """An `independent` stage may run beside the one before it. Any other waits for all earlier ones."""
        if type(arguments) is not kernel.declaration:
            wanted = kernel.declaration.__name__
            raise TypeError(f"the kernel {kernel.name} takes {wanted}, not {type(arguments).__name__}")
        if not tasks:
            return
        if not independent:
            self._waits_for = self.tasks
        stage = Stage(
            kernel=kernel.address,
            arguments_offset=len(self._arguments),
            first_task=self.tasks,
            end_task=self.tasks + tasks,
            waits_for=self._waits_for,
        )
        self._arguments += pack(arguments)
        self._table += pack(stage)
        self.tasks += tasks

    @cached_property
    def addresses(self) -> tuple[int, int]:
        """Of the table of stages, and of their arguments. From now on, adding a stage is an error."""
        # A bytearray cannot grow, and so cannot move, while an array looks into it.
        self._pinned = [np.frombuffer(data, np.uint8) for data in (self._table, self._arguments)]
        table, arguments = self._pinned
        return table.ctypes.data, arguments.ctypes.data
