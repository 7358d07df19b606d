"""How kernels' threads tell each other things, and wait for them, without the GIL."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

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
from warmstate.system.sleeping import FOREVER, LOCK_BYTES, prepare_sleep

SPINS_BEFORE_YIELD = 200


class Signal(NamedTuple):
    """A count of calls, with what is needed to sleep until it rises. All are addresses."""

    calls: int
    mutex: int
    condition: int
    # The system's SleepFunctions:
    lock: int
    unlock: int
    wait: int
    wake_all: int
    yield_core: int


def new_signal(calls: int, memory: int) -> Signal:
    """`memory` is 2 * LOCK_BYTES long."""
    mutex = memory
    condition = memory + LOCK_BYTES
    return Signal(calls, mutex, condition, **prepare_sleep(mutex, condition)._asdict())


@primitive(INT, INT, INT)
def add_to(b: Builder, counter: Value, amount: Value) -> Value:
    """Returns the value before."""
    return b.atomic_rmw("add", b.inttoptr(counter, I64.as_pointer()), amount, "seq_cst")


@primitive(INT, INT)
def observe(b: Builder, counter: Value) -> Value:
    return b.load_atomic(b.inttoptr(counter, I64.as_pointer()), "seq_cst", 8)


def _system_call(count: int) -> Any:
    def emit(b: Builder, function: Value, *arguments: Value) -> None:
        b.call(b.inttoptr(function, ir.FunctionType(I32, [I64] * count).as_pointer()), arguments)

    return primitive(types.void, *[INT] * (1 + count))(emit)


_call0, _call1, _call4 = map(_system_call, (0, 1, 4))


@primitive(types.void)
def _pause(b: Builder) -> None:
    if HOST.is_x86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif b.module.triple.startswith(("aarch64", "arm64")):
        # `isb sy` takes about as long as x86's pause. Most ARM cores treat `yield` as no instruction at all.
        call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@inlined
def wait_a_moment(signal: Signal, spins: int) -> None:
    if spins > SPINS_BEFORE_YIELD:
        _call0(signal.yield_core)
    _pause()


@helper
def give(signal: Signal) -> None:
    _call1(signal.lock, signal.mutex)
    add_to(signal.calls, 1)
    _call1(signal.unlock, signal.mutex)
    _call1(signal.wake_all, signal.condition)


@helper
def wait_for_next(signal: Signal, seen: int) -> int:
    """Returns the count, once it is past `seen`."""
    _call1(signal.lock, signal.mutex)
    while observe(signal.calls) == seen:
        _call4(signal.wait, signal.condition, signal.mutex, FOREVER, 0)
    _call1(signal.unlock, signal.mutex)
    return observe(signal.calls)  # type: ignore[no-any-return]
