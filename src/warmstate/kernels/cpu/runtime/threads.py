"""Runs stages on several threads, with no Python between them.

Tasks are handed out in order from one counter, and a second counts those that have ended. Between runs the
helper threads sleep.
"""

import ctypes
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from warmstate.daemons import DaemonPool
from warmstate.kernels.cpu.runtime.compiler import Compiler
from warmstate.kernels.cpu.runtime.host import HOST
from warmstate.kernels.cpu.runtime.region import Region
from warmstate.kernels.cpu.runtime.simd import I32, I64, INT, Builder, Value, call, primitive
from warmstate.kernels.cpu.runtime.stages import Stage, Stages
from warmstate.kernels.cpu.runtime.struct_access import read
from warmstate.kernels.cpu.runtime.structs import pack

SCRATCH_BYTES = 4 << 20
SPINS_BEFORE_YIELD = 2000
COUNTER_WORDS = 16  # keeps the two counters on separate cache lines
CALLER = 0  # the number of the thread that asks for a run, and takes part in it


@primitive(INT, INT)
def _increment(b: Builder, address: Value) -> Value:
    """Returns the value before."""
    return b.atomic_rmw("add", b.inttoptr(address, I64.as_pointer()), I64(1), "acq_rel")


@primitive(INT, INT)
def _observe(b: Builder, address: Value) -> Value:
    return b.load_atomic(b.inttoptr(address, I64.as_pointer()), "acquire", 8)


@primitive(types.void, INT, INT, INT, INT)
def _call_kernel(b: Builder, kernel: Value, *arguments: Value) -> None:
    b.call(b.inttoptr(kernel, ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), arguments)


@primitive(types.void, INT, INT)
def _wait_a_moment(b: Builder, spins: Value, sched_yield: Value) -> None:
    with b.if_then(b.icmp_signed(">", spins, I64(SPINS_BEFORE_YIELD)), likely=False):
        b.call(b.inttoptr(sched_yield, ir.FunctionType(I32, []).as_pointer()), [])
    if HOST.is_x86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


class WorkArgs(NamedTuple):
    stages: int  # [Stage]
    arguments: int
    tasks: int
    taken: int  # the addresses of the two counters
    ended: int
    sched_yield: int


def _work(args: WorkArgs, thread: int, scratch: int) -> None:
    number = 0
    while True:
        task = _increment(args.taken)
        if task >= args.tasks:
            break
        while task >= read(Stage, args.stages, number).end_task:
            number += 1
        stage = read(Stage, args.stages, number)
        spins = 0
        while _observe(args.ended) < stage.waits_for:
            _wait_a_moment(spins, args.sched_yield)
            spins += 1
        _call_kernel(stage.kernel, args.arguments + stage.arguments_offset, task - stage.first_task, scratch)
        _increment(args.ended)
    spins = 0
    while thread == CALLER and _observe(args.ended) < args.tasks:
        _wait_a_moment(spins, args.sched_yield)
        spins += 1


class _Run:
    """One pass over some stages. It keeps alive all that `_work` is pointed to.

    Each has counters of its own, so a helper that wakes late finds its run over, and leaves.
    """

    def __init__(self, stages: Stages, sched_yield: int, earlier_tasks: int) -> None:
        self._stages = stages
        self._earlier_tasks = earlier_tasks
        self._counters = np.zeros(2 * COUNTER_WORDS, np.int64)
        counters = self._counters.ctypes.data
        table, arguments = stages.addresses
        args = WorkArgs(
            stages=table,
            arguments=arguments,
            tasks=stages.tasks,
            taken=counters,
            ended=counters + 8 * COUNTER_WORDS,
            sched_yield=sched_yield,
        )
        self.args = pack(args)

    def tasks_ended(self) -> int:
        """In this run and all before it."""
        return self._earlier_tasks + int(self._counters[COUNTER_WORDS])


class Threads:
    def __init__(self, count: int, compiler: Compiler) -> None:
        self.count = count
        self._kernel = compiler.kernel(_work)
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
        self._work = prototype(self._kernel.address)  # ctypes lets go of the GIL for the call
        self._scratch = Region(count, SCRATCH_BYTES, huge_pages=True)
        self._sched_yield = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
        self._helpers = DaemonPool(count - 1, "warmstate-kernel")
        self._latest = _Run(Stages(), self._sched_yield, earlier_tasks=0)

    def run(self, stages: Stages) -> None:
        run = _Run(stages, self._sched_yield, self._latest.tasks_ended())
        self._latest = run
        # A helper holds a task only inside `_work`, which cannot raise. So one that fails leaves
        # its share to the others, and the caller needs none of them to finish.
        for thread in range(1, self.count):
            self._helpers.start(self._take_part, run, thread)
        self._take_part(run, CALLER)

    def run_alone(self, stages: Stages) -> None:
        """On the calling thread. Several may call it at once, if their kernels use no scratch memory."""
        self._take_part(_Run(stages, self._sched_yield, earlier_tasks=0), CALLER)

    def tasks_ended(self) -> int:
        """Since the start. Any thread may ask."""
        return self._latest.tasks_ended()

    def close(self) -> None:
        self._helpers.shutdown()
        self._scratch.release_all()

    def _take_part(self, run: _Run, thread: int) -> None:
        self._work(run.args, thread, self._scratch.address + thread * SCRATCH_BYTES)
