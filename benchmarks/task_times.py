"""Times every task of a step, one after another on the calling thread."""

import time
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.simd import I64, INT, call, longs, primitive
from warmstate.backends.cpu.runtime.stages import Stage, StageList, Stages, run_task
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.backends.cpu.runtime.threads import SCRATCH_BYTES, Threads
from warmstate.system.region import Region


@primitive(INT)
def _ticks(b):
    return call(b, "llvm.readcyclecounter", I64)


class TimedArgs(NamedTuple):
    stages: StageList
    scratch: int
    ticks: int  # out: before each task, and after the last


def run_timed(args: TimedArgs, task: int, scratch: int) -> None:
    longs(args.ticks)[0] = _ticks()
    for number in range(args.stages.length):
        stage = read(Stage, args.stages.table, number)
        for each in range(stage.first_task, stage.end_task):
            run_task(args.stages, number, each, args.scratch)
            longs(args.ticks)[each + 1] = _ticks()


def task_seconds(steps, rounds):
    """For each step, its tasks' median times. The steps take turns, and each must run one program."""
    kernel = Compiler().kernel(run_timed)
    scratch = Region(1, SCRATCH_BYTES, huge_pages=True)
    measured = []

    def run(threads, stages):
        ticks = np.zeros(stages.tasks + 1, np.int64)
        timed = Stages()
        timed.add(kernel, 1, TimedArgs(stages.listed, scratch.address, ticks.ctypes.data))
        started = time.perf_counter()
        threads.run_alone(timed)
        measured.append(np.diff(ticks) * (time.perf_counter() - started) / (ticks[-1] - ticks[0]))

    with patch.object(Threads, "run", run):
        for step in steps * rounds:
            step()
    return [np.median(measured[number :: len(steps)], axis=0) for number in range(len(steps))]
