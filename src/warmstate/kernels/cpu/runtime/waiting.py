"""How kernels' threads tell each other things, and wait for them, without the GIL."""

import ctypes
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from warmstate.kernels.cpu.runtime.host import HOST
from warmstate.kernels.cpu.runtime.simd import I32, I64, INT, Builder, Value, call, helper, inlined, primitive

SPINS_BEFORE_YIELD = 200
LOCK_BYTES = 128  # enough for a mutex, or a condition, on any system


class Signal(NamedTuple):
    """A count of calls, with what is needed to sleep until it rises. All are addresses."""

    calls: int
    mutex: int
    condition: int
    # In the C library:
    lock: int
    unlock: int
    wait: int
    wake_all: int
    sched_yield: int


def new_signal(calls: int, memory: int) -> Signal:
    """`memory` is 2 * LOCK_BYTES long."""
    libc = ctypes.CDLL(None)

    def address_of(name: str) -> int:
        return ctypes.cast(getattr(libc, name), ctypes.c_void_p).value or 0

    signal = Signal(
        calls=calls,
        mutex=memory,
        condition=memory + LOCK_BYTES,
        lock=address_of("pthread_mutex_lock"),
        unlock=address_of("pthread_mutex_unlock"),
        wait=address_of("pthread_cond_wait"),
        wake_all=address_of("pthread_cond_broadcast"),
        sched_yield=address_of("sched_yield"),
    )
    libc.pthread_mutex_init(ctypes.c_void_p(signal.mutex), None)
    libc.pthread_cond_init(ctypes.c_void_p(signal.condition), None)
    return signal


@primitive(INT, INT, INT)
def add_to(b: Builder, counter: Value, amount: Value) -> Value:
    """Returns the value before."""
    return b.atomic_rmw("add", b.inttoptr(counter, I64.as_pointer()), amount, "seq_cst")


@primitive(INT, INT)
def observe(b: Builder, counter: Value) -> Value:
    return b.load_atomic(b.inttoptr(counter, I64.as_pointer()), "seq_cst", 8)


def _libc_call(count: int) -> Any:
    def emit(b: Builder, function: Value, *arguments: Value) -> None:
        b.call(b.inttoptr(function, ir.FunctionType(I32, [I64] * count).as_pointer()), arguments)

    return primitive(types.void, *[INT] * (1 + count))(emit)


_call0, _call1, _call2 = map(_libc_call, range(3))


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
        _call0(signal.sched_yield)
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
        _call2(signal.wait, signal.condition, signal.mutex)
    _call1(signal.unlock, signal.mutex)
    return observe(signal.calls)  # type: ignore[no-any-return]
