"""The system's functions with which threads that hold no GIL sleep, wake each other and yield."""

import ctypes
import sys
from typing import NamedTuple

if sys.platform == "win32":
    from warmstate.system import win32

LOCK_BYTES = 128  # enough for a mutex, or a condition, on any system
FOREVER = 0xFFFFFFFF


class SleepFunctions(NamedTuple):
    """Their addresses."""

    lock: int  # (mutex)
    unlock: int  # (mutex)
    wait: int  # (condition, mutex, FOREVER, 0). Only Windows reads the last two
    wake_all: int  # (condition)
    yield_core: int  # ()


def prepare_sleep(mutex: int, condition: int) -> SleepFunctions:
    """Makes a mutex and a condition at these addresses, which have LOCK_BYTES each."""
    if sys.platform == "win32":
        library = win32.kernel32
        library.InitializeSRWLock(ctypes.c_void_p(mutex))
        library.InitializeConditionVariable(ctypes.c_void_p(condition))
        return SleepFunctions(
            lock=_address(library, "AcquireSRWLockExclusive"),
            unlock=_address(library, "ReleaseSRWLockExclusive"),
            wait=_address(library, "SleepConditionVariableSRW"),
            wake_all=_address(library, "WakeAllConditionVariable"),
            yield_core=_address(library, "SwitchToThread"),
        )
    library = ctypes.CDLL(None)
    library.pthread_mutex_init(ctypes.c_void_p(mutex), None)  # on macOS, zeros will not do
    library.pthread_cond_init(ctypes.c_void_p(condition), None)
    return SleepFunctions(
        lock=_address(library, "pthread_mutex_lock"),
        unlock=_address(library, "pthread_mutex_unlock"),
        wait=_address(library, "pthread_cond_wait"),
        wake_all=_address(library, "pthread_cond_broadcast"),
        yield_core=_address(library, "sched_yield"),
    )


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
