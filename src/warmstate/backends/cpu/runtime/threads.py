"""This module runs stages on several threads, with no Python between them.

Tasks are handed out in order from one counter, and a second counts those that have ended. The helper threads
never come back to Python: between runs they sleep. If they spun, the server would have no core to itself.
"""

import ctypes
import threading
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.simd import (
    I32,
    I64,
    INT,
    Builder,
    Value,
    call,
    helper,
    inlined,
    primitive,
)
from warmstate.backends.cpu.runtime.stages import Stage, StageList, Stages, c_caller, run_task
from warmstate.backends.cpu.runtime.struct_access import read, write
from warmstate.backends.cpu.runtime.structs import pack
from warmstate.system.region import Region
from warmstate.system.sleeping import FOREVER, LOCK_BYTES, SleepFunctions, prepare_sleep

# ctypes releases the GIL while it calls such a function.
C_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
SCRATCH_BYTES = 4 << 20
COUNTER_BYTES = 128  # This keeps the counters on separate cache lines.

# These are offsets into the memory that the threads share.
TAKEN, ENDED, IS_OPEN, INSIDE, IS_CLOSED, CALLS, STAGES, LOCKS = range(0, 8 * COUNTER_BYTES, COUNTER_BYTES)

# A thread has one of these roles.
LEAD, HELP, WORK_ALONE, DISMISS = range(4)

SPINS_BEFORE_YIELD = 200

_call0, _call1, _call4 = map(c_caller, (0, 1, 4))


class Signal(NamedTuple):
    """Threads sleep on a signal until its count of calls rises. The first three fields are addresses."""

    calls: int
    mutex: int
    condition: int
    system: SleepFunctions


@primitive(INT, INT, INT)
def add_to(b: Builder, counter: Value, amount: Value) -> Value:
    """Adds atomically, and returns the previous value."""
    return b.atomic_rmw("add", b.inttoptr(counter, I64.as_pointer()), amount, "seq_cst")


@primitive(INT, INT)
def observe(b: Builder, counter: Value) -> Value:
    return b.load_atomic(b.inttoptr(counter, I64.as_pointer()), "seq_cst", 8)


@primitive(types.void)
def _pause(b: Builder) -> None:
    if HOST.is_x86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif HOST.is_arm:
        # `isb sy` takes about as long as x86's pause. Most ARM cores treat `yield` as no instruction at all.
        call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@inlined
def _spin(signal: Signal, spins: int) -> None:
    if spins > SPINS_BEFORE_YIELD:
        _call0(signal.system.yield_core)
    _pause()


@helper
def _wake_all(signal: Signal) -> None:
    _call1(signal.system.lock, signal.mutex)
    add_to(signal.calls, 1)
    _call1(signal.system.unlock, signal.mutex)
    _call1(signal.system.wake_all, signal.condition)


@helper
def _wait_for_wake(signal: Signal, seen: int) -> int:
    """Sleeps until the signal's count is past `seen`, and returns the count."""
    _call1(signal.system.lock, signal.mutex)
    while observe(signal.calls) == seen:
        _call4(signal.system.wait, signal.condition, signal.mutex, FOREVER, 0)
    _call1(signal.system.unlock, signal.mutex)
    return observe(signal.calls)  # type: ignore[no-any-return]


class ThreadArgs(NamedTuple):
    shared: int
    signal: Signal
    stages: StageList


@helper
def _work(args: ThreadArgs, stages: StageList, scratch: int) -> None:
    number = 0
    passed = 0  # This many tasks are known to have ended.
    unreported = 0  # A thread reports its tasks only once a phase, since all compete for that cache line.
    while True:
        task = add_to(args.shared + TAKEN, 1)
        if task >= stages.tasks:
            add_to(args.shared + ENDED, unreported)
            return
        while task >= read(Stage, stages.table, number).end_task:
            number += 1
        waits_for = read(Stage, stages.table, number).waits_for
        if waits_for > passed:
            if unreported:
                add_to(args.shared + ENDED, unreported)
            unreported = 0
            spins = 0
            while observe(args.shared + ENDED) < waits_for:
                _spin(args.signal, spins)
                spins += 1
            passed = waits_for
        run_task(stages, number, task, scratch)
        unreported += 1


def _run_thread(args: ThreadArgs, role: int, scratch: int) -> None:
    """A helper joins a run only while it is open, so one that wakes late is not waited for."""
    shared = args.shared
    if role == HELP:
        calls = 0
        while not observe(shared + IS_CLOSED):
            calls = _wait_for_wake(args.signal, calls)
            add_to(shared + INSIDE, 1)
            if observe(shared + IS_OPEN):
                _work(args, read(StageList, shared + STAGES, 0), scratch)
            add_to(shared + INSIDE, -1)
    elif role == LEAD:
        write(shared + STAGES, 0, args.stages)
        add_to(shared + IS_OPEN, 1)
        _wake_all(args.signal)
        _work(args, args.stages, scratch)
        add_to(shared + IS_OPEN, -1)
        spins = 0
        while observe(shared + INSIDE):
            _spin(args.signal, spins)
            spins += 1
    elif role == WORK_ALONE:
        _work(args, args.stages, scratch)
    else:
        add_to(shared + IS_CLOSED, 1)
        _wake_all(args.signal)


class Threads:
    def __init__(self, count: int, compiler: Compiler) -> None:
        self.count = count
        self._compiler = compiler
        self._kernel = compiler.kernel(_run_thread)
        self._scratch = Region(count, SCRATCH_BYTES, huge_pages=True)
        self._shared = np.zeros((LOCKS + 2 * LOCK_BYTES) // 8, np.int64)
        self._address = self._shared.ctypes.data
        mutex, condition = self._address + LOCKS, self._address + LOCKS + LOCK_BYTES
        self._signal = Signal(self._address + CALLS, mutex, condition, prepare_sleep(mutex, condition))
        self._earlier_tasks = 0
        self._helpers: list[threading.Thread] = []

    def run(self, stages: Stages) -> None:
        if len(self._helpers) < self.count - 1:
            self._start_helpers()
        self._earlier_tasks += int(self._shared[TAKEN // 8])
        self._shared[TAKEN // 8] = self._shared[ENDED // 8] = 0
        self._call(LEAD, stages, self._address)

    def run_alone(self, stages: Stages) -> None:
        """Runs on the calling thread. Several may call it at once, if their kernels use no scratch memory."""
        counters = np.zeros(len(self._shared), np.int64)
        self._call(WORK_ALONE, stages, counters.ctypes.data)

    def progress(self) -> int:
        """Returns a number that rises as kernels are loaded and tasks are taken. Any thread may ask."""
        return self._compiler.loaded + self._earlier_tasks + int(self._shared[TAKEN // 8])

    def close(self) -> None:
        if self._helpers:
            self._call(DISMISS, Stages(), self._address)
        while self._helpers:
            self._helpers.pop().join()
        self._scratch.release_all()

    def _start_helpers(self) -> None:
        """Helpers start with the first program, so that all kernels are counted and compiled together."""
        self._kernel.load()
        for number in range(len(self._helpers) + 1, self.count):
            arguments = (HELP, Stages(), self._address, number)
            thread = threading.Thread(target=self._call, args=arguments, name="warmstate-kernel", daemon=True)
            thread.start()
            self._helpers.append(thread)

    def _call(self, role: int, stages: Stages, shared: int, thread: int = 0) -> None:
        args = ThreadArgs(shared, self._signal, stages.listed)
        C_KERNEL(self._kernel.address)(pack(args), role, self._scratch.address + thread * SCRATCH_BYTES)
