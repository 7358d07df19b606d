"""Byte sizes as people write them, and what this machine has to give."""

import os
import re
import shutil
from pathlib import Path

import psutil

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
CGROUP = Path("/sys/fs/cgroup")
DEVICES = Path("/sys/devices")
MIN_CAPACITY_SHARE = 0.6  # of the fastest core's: above ARM's little cores, and below its middle ones


def parse_size(size: int | str) -> int:
    """`24MiB` counts in powers of 1024, and `4GB` in powers of 1000."""
    found = _SIZE.fullmatch(str(size).strip())
    if found is None:
        raise ValueError(f"{size!r} is not a size like 24MiB or 4GB")
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def available_memory(cgroup: Path = CGROUP) -> int:
    """Container limits respected."""
    limits = [psutil.virtual_memory().available]
    for folder in _own_cgroups(cgroup):
        for limit_file, used_name in (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")):
            if (limit := _words(folder / limit_file)) and limit[0].isdigit():
                statistics = _words((folder / limit_file).with_name("memory.stat"))
                used = dict(zip(statistics[::2], statistics[1::2], strict=False)).get(used_name, 0)
                limits.append(int(limit[0]) - int(used))
    return min(limits)


def free_disk(path: Path) -> int:
    """Where `path` is, or will be."""
    return shutil.disk_usage(next(each for each in (path, *path.absolute().parents) if each.exists())).free


def available_cores(cgroup: Path = CGROUP, devices: Path = DEVICES) -> int:
    """The fast physical ones that this process may use.

    Two threads on one core share its vector units. And every phase of a step would wait for a slow core.
    """
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts = [_fast_cores(os.sched_getaffinity(0), devices)]
    for folder in _own_cgroups(cgroup):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu/cpu.cfs_quota_us") + _words(
            folder / "cpu/cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0].isdigit():
            counts.append(max(1, int(quota[0]) // int(quota[1])))
    return min(counts)


def _fast_cores(allowed: set[int], devices: Path) -> int:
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


def _cpu_list(path: Path) -> set[int]:
    """Such as `0-3,8`."""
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
