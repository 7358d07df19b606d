"""This module finds the cores, memory and ARM extensions that a process may use.

psutil knows nothing of cgroup limits or efficiency cores, so they are read from the system.
"""

import ctypes
import os
import re
import struct
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

if sys.platform == "win32":
    from warmstate.system import win32

CGROUP = Path("/sys/fs/cgroup")
DEVICES = Path("/sys/devices")
MIN_CAPACITY_SHARE = 0.6  # ARM's little cores have less of the top capacity, and its middle ones more.
# This reads a core's record on Windows: its length, its efficiency class and its threads as a mask.
CORE_RECORD = struct.Struct("<4xIxB22xQ")

AT_HWCAP = 16
AT_HWCAP2 = 26
LINUX_ARM_BITS = {"dotprod": (AT_HWCAP, 20), "i8mm": (AT_HWCAP2, 13)}
WINDOWS_ARM_FEATURES = {"dotprod": 43, "i8mm": 66}  # These are Windows' PF_ARM_V82_* constants.


def memory_limits(cgroup: Path) -> Iterator[int]:
    """Yields the bytes that each of Linux's cgroups around this process has left."""
    for folder in _own_cgroups(cgroup):
        for limit_file, used_name in (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")):
            if (limit := _words(folder / limit_file)) and limit[0].isdigit():
                statistics = _words((folder / limit_file).with_name("memory.stat"))
                used = dict(zip(statistics[::2], statistics[1::2], strict=False)).get(used_name, 0)
                yield int(limit[0]) - int(used)


def core_limits(cgroup: Path) -> Iterator[int]:
    """Yields the cores that each of Linux's cgroups around this process allows."""
    for folder in _own_cgroups(cgroup):
        version_1 = _words(folder / "cpu/cpu.cfs_quota_us") + _words(folder / "cpu/cpu.cfs_period_us")
        quota = _words(folder / "cpu.max") or version_1
        if len(quota) == 2 and quota[0].isdigit():
            yield max(1, int(quota[0]) // int(quota[1]))


def fast_cores(devices: Path) -> int:
    """Counts the physical performance cores that this process may run on."""
    count = 0
    if sys.platform == "linux":
        count = _fast_cores_of_linux(os.sched_getaffinity(0), devices)
    elif sys.platform == "win32":
        count = _fast_cores_of_windows(psutil.Process().cpu_affinity(), win32.core_records())
    elif sys.platform == "darwin":
        count = _sysctl(ctypes.CDLL(None), "hw.perflevel0.physicalcpu")
    return count or psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _fast_cores_of_linux(allowed: set[int], devices: Path) -> int:
    folders = {number: devices / f"system/cpu/cpu{number}" for number in allowed}
    # Intel lists its efficiency cores. ARM and AMD rate each core.
    efficient = _cpu_list(devices / "cpu_atom/cpus") | _cpu_list(devices / "cpu_lowpower/cpus")
    numbers = allowed - efficient or allowed
    capacities = {number: int(*_words(folders[number] / "cpu_capacity")) for number in numbers}
    enough = MIN_CAPACITY_SHARE * max(capacities.values())
    cores = {
        frozenset(_cpu_list(folders[number] / "topology/thread_siblings_list") or {number})
        for number in numbers
        if capacities[number] >= enough
    }
    return len(cores)


def _fast_cores_of_windows(allowed: Collection[int], records: bytes) -> int:
    """A higher class is faster. Beyond 64 threads there are several groups, and `allowed` fits any one."""
    allowed_mask = sum(1 << number for number in allowed)
    classes = []
    start = 0
    while start < len(records):
        length, efficiency_class, threads = CORE_RECORD.unpack_from(records, start)
        if threads & allowed_mask:
            classes.append(efficiency_class)
        start += length
    return classes.count(max(classes, default=0))


def _sysctl(libc: ctypes.CDLL, name: str) -> int:
    """Returns one of macOS's numeric settings, or 0 if it has none of that name."""
    value = ctypes.c_int32(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    libc.sysctlbyname(name.encode(), ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t(0))
    return value.value


def _cpu_list(path: Path) -> set[int]:
    """Reads a list of processors such as `0-3,8`."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", "".join(_words(path)))
    return {number for first, last in ranges for number in range(int(first), int(last or first) + 1)}


def _own_cgroups(root: Path) -> list[Path]:
    own = [Path(line[3:].lstrip("/")) for line in _words(Path("/proc/self/cgroup")) if line.startswith("0::")]
    return [root, *(root / folder for path in own for folder in (path, *path.parents))]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _arm_extensions_of_linux(libc: ctypes.CDLL) -> set[str]:
    libc.getauxval.argtypes = [ctypes.c_ulong]
    libc.getauxval.restype = ctypes.c_ulong
    return {name for name, (word, bit) in LINUX_ARM_BITS.items() if libc.getauxval(word) >> bit & 1}


def _arm_extensions_of_macos(libc: ctypes.CDLL) -> set[str]:
    """Every ARM Mac has dotprod, though macOS 11 has no setting that says so."""
    return {"dotprod", "i8mm"} if _sysctl(libc, "hw.optional.arm.FEAT_I8MM") else {"dotprod"}


def _arm_extensions_of_windows(kernel32: ctypes.CDLL) -> set[str]:
    is_present = kernel32.IsProcessorFeaturePresent
    return {name for name, number in WINDOWS_ARM_FEATURES.items() if is_present(number)}


def arm_extensions() -> set[str]:
    """Returns those of the ARM extensions dotprod and i8mm that the processor has.

    LLVM's own list of the host's features has neither on Linux, and may be empty elsewhere.
    """
    if sys.platform == "win32":
        return _arm_extensions_of_windows(ctypes.WinDLL("kernel32"))
    if sys.platform == "darwin":
        return _arm_extensions_of_macos(ctypes.CDLL(None))
    return _arm_extensions_of_linux(ctypes.CDLL(None)) if sys.platform == "linux" else set()
