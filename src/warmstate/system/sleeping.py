"""Threads that hold no GIL sleep, wake each other and yield through these functions of the system."""

import ctypes
import sys
from typing import NamedTuple

if sys.platform == "win32":
    from warmstate.system import win32

LOCK_BYTES = 128  # This is enough for a mutex, or a condition, on any system.
FOREVER = 0xFFFFFFFF


class SleepFunctions(NamedTuple):
    """Each field is the address of a C function."""

    lock: int  # The argument is the mutex, as for `unlock`.
    unlock: int
    wait: int  # The arguments are (condition, mutex, FOREVER, 0). Only Windows reads the last two.
    wake_all: int  # The argument is the condition.
    yield_core: int


def prepare_sleep(mutex: int, condition: int) -> SleepFunctions:
    """Makes a mutex and a condition at these addresses, which have LOCK_BYTES each."""
    if sys.platform == "win32":
        library = win32.kernel32
        library.InitializeSRWLock(ctypes.c_void_p(mutex))
        library.InitializeConditionVariable(ctypes.c_void_p(condition))
        names = ["AcquireSRWLockExclusive", "ReleaseSRWLockExclusive"]
        names += ["SleepConditionVariableSRW", "WakeAllConditionVariable", "SwitchToThread"]
    else:
        library = ctypes.CDLL(None)
        library.pthread_mutex_init(ctypes.c_void_p(mutex), None)  # On macOS, zeroed memory will not do.
        library.pthread_cond_init(ctypes.c_void_p(condition), None)
        names = ["pthread_mutex_lock", "pthread_mutex_unlock"]
        names += ["pthread_cond_wait", "pthread_cond_broadcast", "sched_yield"]
    return SleepFunctions(*(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names))
