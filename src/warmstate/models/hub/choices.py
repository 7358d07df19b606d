"""This module decides which of several GGUF files the user means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from warmstate.errors import ModelError
from warmstate.models.formats.gguf import SPLIT_PART, part_names

# This choice takes the first of the usual quantisations that there is, or else the first file.
DEFAULT_CHOICE = "default"
USUAL_QUANTISATIONS = ("Q4_K_M", "Q8_0")
QUANTISATION = re.compile(
    r"(?<![a-z0-9])(UD-)?((?:I|P?T?)Q\d\w*|B?FP?(16|32)|(MX|NV)FP4\w*)(?![a-z0-9])", re.I
)
# Projectors, and the small models of speculative decoding, lie beside a model in the same quantisations.
NO_MODEL = re.compile(
    r"mmproj|(^|/)(mtp|draft(er)?s?)[-_./]|(^|[-_./])(eagle-?\d|dflash\d?|dspark)[-_./]", re.I
)
# Beside files that lack it, such a word marks a drafter. If all files have it, it is in the model's name.
DRAFTER_WORDS = ("draft(er)?", "eagle", "medusa", "speculator", "it-assistant", "nextn", "mtp")


def gguf_choices(names: Iterable[str]) -> dict[str, list[str]]:
    """Returns each model's files under its quantisation, or under its file's name if that is ambiguous."""
    files = sorted(name for name in names if name.lower().endswith(".gguf") and not NO_MODEL.search(name))
    files = [name for name in files if "imatrix" not in PurePosixPath(name).name or quantisation_of(name)]
    for word in DRAFTER_WORDS:
        files = [name for name in files if not re.search(f"(^|[-_./]){word}[-_./]", name, re.I)] or files
    firsts = list(dict.fromkeys(part_names(name)[0] for name in files))
    labels = [quantisation_of(name) for name in firsts]
    return {
        label if label and labels.count(label) == 1 else name: part_names(name)
        for name, label in zip(firsts, labels, strict=True)
    }


def choose_gguf_files(names: Iterable[str], where: str, wanted: str | None) -> list[str]:
    """Returns the file, or all parts of the split file, that has that name or quantisation."""
    names = sorted(names)
    choices = gguf_choices(names)
    if wanted is None:
        raise ModelError(
            f"{where} holds GGUF files: name one, as in {where}:{next(iter(choices))}. "
            f"It has: {', '.join(choices)}"
        )
    if wanted == DEFAULT_CHOICE and choices:
        return choices[next((each for each in USUAL_QUANTISATIONS if each in choices), next(iter(choices)))]
    if wanted.lower().endswith(".gguf"):
        named = [name for name in names if f"/{name}".lower().endswith(f"/{wanted.lower()}")]
        if named:
            return part_names(min(named, key=len))
    for ending in ("$", "[-./]"):
        pattern = re.compile(rf"(^|[-_./]){re.escape(wanted)}{ending}", re.IGNORECASE)
        if matching := [parts for parts in choices.values() if pattern.search(_stem(parts[0]))]:
            return min(matching, key=lambda parts: len(_stem(parts[0])))
    firsts = ", ".join(parts[0] for parts in choices.values())
    raise ModelError(f"{where} has no {wanted} GGUF file; it has: {firsts or 'none'}")


def _stem(name: str) -> str:
    return SPLIT_PART.sub(".gguf", name)[: -len(".gguf")]


def quantisation_of(name: str) -> str | None:
    found = [match[0].upper() for match in QUANTISATION.finditer(PurePosixPath(name).name)]
    return found[-1] if found else None
