"""Runs stages on several threads, with no Python between them.

Tasks are handed out in order from one counter, and a second counts those that have ended. The helper threads
never come back to Python: between runs they sleep. If they spun, the server would have no core to itself.
"""

import ctypes
import threading
from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.region import Region
from warmstate.backends.cpu.runtime.simd import helper
from warmstate.backends.cpu.runtime.stages import Stage, StageList, Stages, run_task
from warmstate.backends.cpu.runtime.struct_access import read, write
from warmstate.backends.cpu.runtime.structs import pack
from warmstate.backends.cpu.runtime.waiting import (
    Signal,
    add_to,
    give,
    new_signal,
    observe,
    wait_a_moment,
    wait_for_next,
)
from warmstate.system.sleeping import LOCK_BYTES

SCRATCH_BYTES = 4 << 20
COUNTER_BYTES = 128  # keeps counters on separate cache lines

# Places in the memory that the threads share.
TAKEN, ENDED, IS_OPEN, INSIDE, IS_CLOSED, CALLS, STAGES, LOCKS = range(0, 8 * COUNTER_BYTES, COUNTER_BYTES)

# What a thread is there for.
LEAD, HELP, WORK_ALONE, DISMISS = range(4)


class TeamArgs(NamedTuple):
    shared: int
    signal: Signal
    stages: StageList


@helper
def _work(team: TeamArgs, stages: StageList, scratch: int) -> None:
    number = 0
    passed = 0  # so many tasks are known to have ended
    unreported = 0  # a thread counts its tasks in once for each phase, since all want that cache line
    while True:
        task = add_to(team.shared + TAKEN, 1)
        if task >= stages.tasks:
            add_to(team.shared + ENDED, unreported)
            return
        while task >= read(Stage, stages.table, number).end_task:
            number += 1
        waits_for = read(Stage, stages.table, number).waits_for
        if waits_for > passed:
            if unreported:
                add_to(team.shared + ENDED, unreported)
            unreported = 0
            spins = 0
            while observe(team.shared + ENDED) < waits_for:
                wait_a_moment(team.signal, spins)
                spins += 1
            passed = waits_for
        run_task(stages, number, task, scratch)
        unreported += 1


def _take_part(args: TeamArgs, role: int, scratch: int) -> None:
    """A helper joins a run only while it is open, so one that wakes late is not waited for."""
    shared = args.shared
    if role == HELP:
        calls = 0
        while not observe(shared + IS_CLOSED):
            calls = wait_for_next(args.signal, calls)
            add_to(shared + INSIDE, 1)
            if observe(shared + IS_OPEN):
                _work(args, read(StageList, shared + STAGES, 0), scratch)
            add_to(shared + INSIDE, -1)
    elif role == LEAD:
        write(shared + STAGES, 0, args.stages)
        add_to(shared + IS_OPEN, 1)
        give(args.signal)
        _work(args, args.stages, scratch)
        add_to(shared + IS_OPEN, -1)
        spins = 0
        while observe(shared + INSIDE):
            wait_a_moment(args.signal, spins)
            spins += 1
    elif role == WORK_ALONE:
        _work(args, args.stages, scratch)
    else:
        add_to(shared + IS_CLOSED, 1)
        give(args.signal)


class Threads:
    def __init__(self, count: int, compiler: Compiler) -> None:
        self.count = count
        self._kernel = compiler.kernel(_take_part)
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
        self._take_part = prototype(self._kernel.address)  # ctypes lets go of the GIL for the call
        self._scratch = Region(count, SCRATCH_BYTES, huge_pages=True)
        self._shared = np.zeros((LOCKS + 2 * LOCK_BYTES) // 8, np.int64)
        self._address = self._shared.ctypes.data
        self._signal = new_signal(self._address + CALLS, self._address + LOCKS)
        self._earlier_tasks = 0
        self._helpers = [
            threading.Thread(
                target=self._call, args=(HELP, Stages(), n), name="warmstate-kernel", daemon=True
            )
            for n in range(1, count)
        ]
        for thread in self._helpers:
            thread.start()

    def run(self, stages: Stages) -> None:
        self._earlier_tasks = self.progress()
        self._shared[TAKEN // 8] = self._shared[ENDED // 8] = 0
        self._call(LEAD, stages)

    def run_alone(self, stages: Stages) -> None:
        """On the calling thread. Several may call it at once, if their kernels use no scratch memory."""
        counters = np.zeros(len(self._shared), np.int64)
        args = TeamArgs(shared=counters.ctypes.data, signal=self._signal, stages=stages.listed)
        self._take_part(pack(args), WORK_ALONE, self._scratch.address)

    def progress(self) -> int:
        """It rises as tasks end, and others are taken. Any thread may ask."""
        return self._earlier_tasks + int(self._shared[TAKEN // 8])

    def close(self) -> None:
        self._call(DISMISS, Stages())
        while self._helpers:
            self._helpers.pop().join()
        self._scratch.release_all()

    def _call(self, role: int, stages: Stages, thread: int = 0) -> None:
        args = TeamArgs(shared=self._address, signal=self._signal, stages=stages.listed)
        self._take_part(pack(args), role, self._scratch.address + thread * SCRATCH_BYTES)
