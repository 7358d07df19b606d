"""Runs a list of kernel jobs on several threads, with no Python between them.

Tasks are handed out in order from one counter. A job's tasks begin once all earlier tasks have ended,
unless it was added as independent of the job before it. Between runs the helper threads sleep.
"""

import ctypes
import struct

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from warmstate.daemons import DaemonPool
from warmstate.kernels.cpu.runtime.compiler import Compiler
from warmstate.kernels.cpu.runtime.host import HOST
from warmstate.kernels.cpu.runtime.simd import I32, I64, INT, Builder, Value, call, longs, primitive, unpack

JOB_WORDS = 40
HEADER_WORDS = 4  # kernel, first task, end task, tasks that must have ended
SCRATCH_BYTES = 4 << 20
SPINS_BEFORE_YIELD = 2000
DONE_OFFSET = 128  # keeps the two counters on separate cache lines


@primitive(INT, INT)
def _increment(b: Builder, address: Value) -> Value:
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


def _work(job: int, tasks: int, counters: int, scratch: int, sched_yield: int, is_caller: int) -> None:
    while True:
        task = _increment(counters)
        if task >= tasks:
            break
        while task >= longs(job)[2]:
            job += 8 * JOB_WORDS
        kernel, first_task, _, after = unpack(longs(job), 4)
        spins = 0
        while _observe(counters + DONE_OFFSET) < after:
            _wait_a_moment(spins, sched_yield)
            spins += 1
        _call_kernel(kernel, job + 8 * HEADER_WORDS, task - first_task, scratch)
        _increment(counters + DONE_OFFSET)
    spins = 0
    while is_caller and _observe(counters + DONE_OFFSET) < tasks:
        _wait_a_moment(spins, sched_yield)
        spins += 1


class Jobs:
    def __init__(self) -> None:
        self.tasks = 0
        self._rows: list[list[int]] = []
        self._table: NDArray[np.int64] | None = None

    def add(self, kernel: int, tasks: int, *arguments: int | float, independent: bool = False) -> None:
        if tasks:
            after = self._rows[-1][3] if independent else self.tasks
            words = [_float_bits(value) if isinstance(value, float) else value for value in arguments]
            row = [kernel, self.tasks, self.tasks + tasks, after, *words]
            self._rows.append(row + [0] * (JOB_WORDS - len(row)))
            self.tasks += tasks

    @property
    def table(self) -> NDArray[np.int64]:
        if self._table is None:
            self._table, self._rows = np.array(self._rows, np.int64), []
        return self._table


def _float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


class Threads:
    def __init__(self, count: int, compiler: Compiler) -> None:
        self.count = count
        self._work = compiler.compile(_work, types.void(*[INT] * 6))
        self._scratch = np.zeros(count * SCRATCH_BYTES + 64, np.uint8)
        self._sched_yield = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
        self._helpers = DaemonPool(count - 1, "warmstate-kernel")
        self._counters = np.zeros(2 * DONE_OFFSET, np.uint8)  # of the latest run

    def run(self, jobs: Jobs) -> None:
        # Fresh counters each time: a helper that wakes late finds its own run over, and leaves.
        counters, table = np.zeros(2 * DONE_OFFSET, np.uint8), jobs.table
        self._counters = counters
        for thread in range(1, self.count):
            self._helpers.submit(self._join_in, table, jobs.tasks, counters, thread)
        self._join_in(table, jobs.tasks, counters, 0)

    def run_alone(self, jobs: Jobs) -> None:
        """On the calling thread. Several may call it at once, if their kernels use no scratch memory."""
        self._join_in(jobs.table, jobs.tasks, np.zeros(2 * DONE_OFFSET, np.uint8), 0)

    def progress(self) -> int:
        """How many tasks of the latest run have ended."""
        return int(self._counters[DONE_OFFSET:].view(np.int64)[0])

    def close(self) -> None:
        self._helpers.shutdown()

    def _join_in(
        self, table: NDArray[np.int64], tasks: int, counters: NDArray[np.uint8], thread: int
    ) -> None:
        scratch = -(-self._scratch.ctypes.data // 64) * 64 + thread * SCRATCH_BYTES
        self._work.ctypes(
            table.ctypes.data, tasks, counters.ctypes.data, scratch, self._sched_yield, thread == 0
        )
