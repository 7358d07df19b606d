"""Asks the system whether an ARM processor has the extensions that the tiles can use, by LLVM's names.

LLVM's own list of the host's features has neither on Linux, and may be empty elsewhere.
"""

import ctypes
import sys
from typing import Any

AT_HWCAP = 16
AT_HWCAP2 = 26
LINUX_BITS = {"dotprod": (AT_HWCAP, 20), "i8mm": (AT_HWCAP2, 13)}
MACOS_NAMES = {"dotprod": b"hw.optional.arm.FEAT_DotProd", "i8mm": b"hw.optional.arm.FEAT_I8MM"}
WINDOWS_NUMBERS = {"dotprod": 43, "i8mm": 66}  # PF_ARM_V82_DP_ and PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE


def on_linux(libc: Any) -> set[str]:
    libc.getauxval.argtypes = [ctypes.c_ulong]
    libc.getauxval.restype = ctypes.c_ulong
    return {name for name, (word, bit) in LINUX_BITS.items() if libc.getauxval(word) >> bit & 1}


def on_macos(libc: Any) -> set[str]:
    found = {"dotprod"}  # every ARM Mac has it, though macOS 11 has no name for it
    for name, key in MACOS_NAMES.items():
        value = ctypes.c_int(0)  # it stays 0 if the key is unknown
        size = ctypes.c_size_t(ctypes.sizeof(value))
        libc.sysctlbyname(key, ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t(0))
        if value.value:
            found.add(name)
    return found


def on_windows(kernel32: Any) -> set[str]:
    return {name for name, number in WINDOWS_NUMBERS.items() if kernel32.IsProcessorFeaturePresent(number)}


def offered_extensions() -> set[str]:
    found: set[str] = set()
    if sys.platform == "linux":
        found = on_linux(ctypes.CDLL(None))
    elif sys.platform == "darwin":
        found = on_macos(ctypes.CDLL(None))
    elif sys.platform == "win32":
        found = on_windows(ctypes.WinDLL("kernel32"))
    return found
