"""Byte sizes as people write them, and what this machine has to give."""

import re
import shutil
from pathlib import Path

import psutil

from warmstate.system import machine

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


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


def available_memory(cgroup: Path = machine.CGROUP) -> int:
    """Container limits respected."""
    return min([psutil.virtual_memory().available, *machine.memory_limits(cgroup)])


def free_disk(path: Path) -> int:
    """Where `path` is, or will be."""
    return shutil.disk_usage(next(each for each in (path, *path.absolute().parents) if each.exists())).free


def available_cores(cgroup: Path = machine.CGROUP, devices: Path = machine.DEVICES) -> int:
    """The fast physical ones that this process may use.

    Two threads on one core share its vector units. And every phase of a step would wait for a slow core.
    """
    return min([machine.fast_cores(devices), *machine.core_limits(cgroup)])
