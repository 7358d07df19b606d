"""This module finds the `mmproj` GGUF file that holds a model's vision tower."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from warmstate.models.formats.gguf import read_gguf
from warmstate.models.hub.choices import gguf_choices, quantisation_of

VISION_ARCHITECTURES = ("qwen35", "qwen4")
PROJECTOR = re.compile(r"mmproj[^/]*\.gguf$", re.IGNORECASE)
BEST_TYPES = ("BF16", "F16", "F32", "Q8_0")  # The towers are trained in the first type.


class UnwantedError(Exception):
    """The `approve` callback raises this to decline a projector's download."""


def takes_projector(model: Path) -> bool:
    return str(read_gguf(model)[0].get("general.architecture")).startswith(VISION_ARCHITECTURES)


def rank_projectors(names: Collection[str], model: str) -> list[str]:
    """Returns the projectors, best first, without those whose names suit another model in the folder."""
    own = _words(model)
    others = [_words(parts[0]) for parts in gguf_choices(names).values()]

    def may_be_own(name: str) -> bool:
        words = _words(name)
        return all(len(words - own) <= len(words - other) for other in others)

    def rank(name: str) -> tuple[int, int, int, str]:
        words, kind = _words(name), quantisation_of(name)
        place = BEST_TYPES.index(kind) if kind in BEST_TYPES else len(BEST_TYPES)
        return len(words - own), -len(words & own), place, name

    return sorted(filter(may_be_own, filter(PROJECTOR.search, names)), key=rank)


def projectors_beside(model: Path) -> list[Path]:
    folders = [model.parent]
    if quantisation_of(model.parent.name) == model.parent.name.upper():  # Split files have such a folder.
        folders.append(model.parent.parent)
    return [
        folder / name
        for folder in folders
        for name in rank_projectors([path.name for path in folder.glob("*")], model.name)
    ]


def _words(name: str) -> set[str]:
    stem = PurePosixPath(name).stem.upper().replace(quantisation_of(name) or "MMPROJ", "")
    return set(re.findall(r"[A-Z0-9]+", stem)) - {"MMPROJ", "MODEL"}
