"""The machine's two limits: how fast its threads can read memory, and how fast they can multiply.

python -m benchmarks.limits [--threads N]
"""

import argparse
import statistics
import time
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from benchmarks.steps import Stepper
from warmstate.backends.cpu.matmul.multiply import MatmulArgs
from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.prefetching import emit_stream_prefetches
from warmstate.backends.cpu.runtime.simd import (
    F32,
    I8,
    INT,
    constant,
    emit_fma,
    floats,
    load,
    prefetch,
    primitive,
    splat,
    store,
)
from warmstate.backends.cpu.runtime.stages import Stages
from warmstate.backends.cpu.runtime.threads import Threads
from warmstate.backends.cpu.weights.formats import BLOCK, PANEL
from warmstate.system.region import Region

MEMORY_BYTES = 1 << 30  # far more than any cache
TASK_BYTES = 4 << 20
TURN_BYTES = 512
CHAINS = 12  # enough to hide an FMA's latency
CHAIN_LENGTH = 1 << 18


class ReadArgs(NamedTuple):
    address: int
    streams: int = 1
    prefetch_bytes: int = 0


def read_memory(args: ReadArgs, task: int, scratch: int) -> None:
    start = args.address + task * TASK_BYTES
    stream_bytes = TASK_BYTES // args.streams
    even = splat(0.0)
    odd = splat(0.0)
    for offset in range(0, stream_bytes, 128):
        for stream in range(args.streams):
            address = start + stream * stream_bytes + offset
            if args.prefetch_bytes:
                prefetch(address + args.prefetch_bytes)
                prefetch(address + args.prefetch_bytes + 64)
            even = even + load(floats(address), 0)
            odd = odd + load(floats(address), 16)
    store(floats(scratch), 0, even + odd)


@primitive(types.void, INT, INT)
def _prefetch_turn(b, address, end):
    emit_stream_prefetches(b, b.inttoptr(address, I8.as_pointer()), TURN_BYTES, end)


def read_like_weights(args: ReadArgs, task: int, scratch: int) -> None:
    start = args.address + task * TASK_BYTES
    total = splat(0.0)
    for address in range(start, start + TASK_BYTES, TURN_BYTES):
        _prefetch_turn(address, start + TASK_BYTES)
        for line in range(address, address + TURN_BYTES, 128):
            total = total + (load(floats(line), 0) + load(floats(line), 16))
    store(floats(scratch), 0, total)


@primitive(types.void, INT, INT)
def _run_chains(b, length, out):
    kind = ir.VectorType(F32, HOST.lanes)
    chains = [cgutils.alloca_once_value(b, constant(kind, 2 + number)) for number in range(CHAINS)]
    with cgutils.for_range(b, length):
        for chain in chains:
            b.store(emit_fma(b, b.load(chain), constant(kind, 0.5), constant(kind, 0.5)), chain)
    for number, chain in enumerate(chains):
        b.store(b.load(chain), b.gep(b.inttoptr(out, kind.as_pointer()), [length.type(number)]))


class MultiplyArgs(NamedTuple):
    length: int


def multiply(args: MultiplyArgs, task: int, scratch: int) -> None:
    _run_chains(args.length, scratch)


class Limits:
    def __init__(self, threads):
        self._compiler = Compiler()
        self._threads = Threads(threads, self._compiler)
        self._memory = Region(1, MEMORY_BYTES, huge_pages=True)
        self._memory.units.view(np.float32)[0] = np.arange(MEMORY_BYTES // 4, dtype=np.float32)

    def read_rate(self):
        """Bytes a second, by the best of several ways to read: that depends on the processor."""
        address, tasks = self._memory.address, MEMORY_BYTES // TASK_BYTES
        ways = ((1, 0), (2, 0), (16, 0), (1, 4096), (4, 2048))
        seconds = [self._seconds(read_memory, tasks, ReadArgs(address, *way)) for way in ways]
        return MEMORY_BYTES / min(*seconds, self._seconds(read_like_weights, tasks, ReadArgs(address)))

    def multiply_rate(self):
        """Multiply-adds of float32 a second."""
        tasks = 64 * self._threads.count
        seconds = self._seconds(multiply, tasks, MultiplyArgs(CHAIN_LENGTH))
        return tasks * CHAIN_LENGTH * CHAINS * HOST.lanes / seconds

    def describe(self):
        read_rate = statistics.median(self.read_rate() for _ in range(5))
        multiply_rate = statistics.median(self.multiply_rate() for _ in range(5))
        return f"memory reads {read_rate / 1e9:.1f} GB/s; {multiply_rate / 1e9:.0f} G float32 multiply-adds/s"

    def _seconds(self, kernel, tasks, arguments):
        stages = Stages()
        stages.add(self._compiler.kernel(kernel), tasks, arguments)
        started = time.perf_counter()
        self._threads.run(stages)
        return time.perf_counter() - started


def decode_bytes(model, quantize):
    """What one token reads: the weights that it meets, as they are packed, and its recurrent state."""
    stepper = Stepper(model, 1, quantize)
    total = stepper.worker.backend.pools.states.unit_bytes
    for added in stepper.record(1).added:
        if isinstance(added.arguments, MatmulArgs):
            weights = added.arguments.weights
            groups = added.tasks // added.arguments.group_tasks  # one for each expert
            total += groups * weights.blocks * BLOCK // PANEL * weights.panel_bytes
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    print(Limits(parser.parse_args().threads).describe())


if __name__ == "__main__":
    main()
