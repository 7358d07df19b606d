"""A fingerprint names all that decides a model's cached bits, and so the entries that it may use.

The CPU backend names its vector width in a fingerprint, yet every width gives the same bits. So a folder from
another processor keeps the width that it was written with.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from warmstate.backends.ops import Origin
from warmstate.system import build_cache

CPU_LANES = (16, 8, 4)
READ_BYTES = 16 << 20


def digest(described: object) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]


def remembered_digest(kind: str, origin: Origin, compute: Callable[[], str]) -> str:
    """Returns a digest that takes long to compute. The build cache keeps it until the files change."""
    path = build_cache.home() / kind / f"{digest(origin.paths)}.digest"
    found = ""
    with contextlib.suppress(OSError):
        found = path.read_text(errors="replace")
    # The note repeats the digest, so damage to either file only has it computed again.
    if build_cache.read_note(path).get("stamp") != f"{origin.stamp} {found}":
        found = compute()
        origin.check_unchanged()
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(found)
    build_cache.write_note(path, model=origin.name, stamp=f"{origin.stamp} {found}")
    return found


def with_lanes(numerics: str, lanes: int | None) -> str:
    """Changes the vector width in what a backend's `finish_loading` returned. Only the CPU's has one."""
    if lanes is None:
        return numerics
    return re.sub(r"^cpu lanes=\d+", f"cpu lanes={lanes}", numerics)


class Fingerprint(NamedTuple):
    name: str
    lanes: int | None  # This processor's own width is given as None.


def choose_fingerprint(numerics: str, rest: list[object], stored: Collection[str]) -> Fingerprint:
    """Returns this processor's own fingerprint, unless only that of another is stored."""
    choices = [
        Fingerprint(digest([with_lanes(numerics, lanes), *rest]), lanes) for lanes in (None, *CPU_LANES)
    ]
    return next((choice for choice in choices if choice.name in stored), choices[0])
