"""This module parses and prints byte sizes, and says how much memory, disk and processor is available."""

import re
import shutil
from pathlib import Path

import psutil

from warmstate.system import machine

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Reads `24MiB` in powers of 1024, and `4GB` in powers of 1000.

    pydantic's ByteSize ignores whatever follows a match, so it would read `1,5GB` as one byte.
    """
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


def available_memory(cgroup: Path = machine.CGROUP) -> int:
    """Returns the bytes that this process could still take, within its container's limits."""
    return min([psutil.virtual_memory().available, *machine.memory_limits(cgroup)])


def free_disk(path: Path) -> int:
    """Returns the free bytes on the disk where `path` is, or will be."""
    return shutil.disk_usage(next(each for each in (path, *path.absolute().parents) if each.exists())).free


def available_cores(cgroup: Path = machine.CGROUP, devices: Path = machine.DEVICES) -> int:
    """Counts the fast physical cores that this process may use.

    Two threads on one core share its vector units. And every phase of a step would wait for a slow core.
    """
    return min([machine.fast_cores(devices), *machine.core_limits(cgroup)])
