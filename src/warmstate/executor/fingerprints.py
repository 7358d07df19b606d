"""Fingerprints, and which of a model's a cache folder is used under.

The CPU backend names its vector width in a fingerprint, yet every width gives the same bits. So a folder from
another processor keeps the width that it was written with.
"""

import hashlib
import json
import re
from collections.abc import Collection
from typing import NamedTuple

CPU_LANES = (16, 8, 4)


def digest(described: object) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]


def with_lanes(arithmetic: str, lanes: int | None) -> str:
    """`arithmetic` is from a backend's `finish_loading`. Only the CPU backend's changes."""
    if lanes is None:
        return arithmetic
    return re.sub(r"^cpu lanes=\d+", f"cpu lanes={lanes}", arithmetic)


class Fingerprint(NamedTuple):
    name: str
    lanes: int | None  # None for this processor's own


def choose_fingerprint(arithmetic: str, rest: list[object], stored: Collection[str]) -> Fingerprint:
    """This processor's own, unless only that of another is stored."""
    choices = [
        Fingerprint(digest([with_lanes(arithmetic, lanes), *rest]), lanes) for lanes in (None, *CPU_LANES)
    ]
    return next((choice for choice in choices if choice.name in stored), choices[0])
