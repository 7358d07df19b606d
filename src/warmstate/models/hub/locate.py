"""This module turns what the user typed into a local folder or GGUF file, downloading it if need be."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmstate.errors import ModelError
from warmstate.models.hub.choices import choose_gguf_files, gguf_choices, quantisation_of
from warmstate.models.hub.ollama import find_in_ollama

if TYPE_CHECKING:
    from warmstate.models.hub.download import Approve


@dataclass(frozen=True)
class Location:
    name: str  # Messages call the model by this name.
    path: Path  # This is a folder of safetensors, or a GGUF file.
    sampling: dict[str, Any] = field(default_factory=dict)  # Ollama keeps these apart from the model.
    projector: Path | None = None  # Ollama also names the model's mmproj file.


def locate(model: str, approve: "Approve" = lambda download: None, weights: bool = True) -> Location:
    """Takes the names in docs/reference/model-files.md. Unless `weights` is set, a config is enough."""
    if local := _locate_locally(model):
        return Location(str(local), local)
    model = model.strip()
    if model.startswith("ollama:"):
        return Location(model, *find_in_ollama(model.removeprefix("ollama:").removeprefix("//")))
    # The hub's client is slow to import, so a local model does without it.
    from warmstate.models.hub.download import fetch, parse_hub_name

    name = parse_hub_name(model)
    has_colon = ":" in os.path.splitdrive(model)[1]
    is_mistyped_path = model.endswith(".gguf") and not has_colon and os.path.isdir(model.partition("/")[0])
    if name is None or is_mistyped_path:
        may_be_ollamas = has_colon and os.path.basename(model) == model
        advice = f" (for a model of Ollama's, write ollama:{model})" if may_be_ollamas else ""
        raise ModelError(f"no such model folder or file: {model}{advice}")
    return Location(model, fetch(name, approve, weights))


def _locate_locally(model: str) -> Path | None:
    path, choice = os.path.expanduser(model), None
    if not os.path.exists(path):
        drive, rest = os.path.splitdrive(path)  # The colon in C: does not start a choice.
        rest, colon, choice = rest.rpartition(":")
        path = drive + rest
        if not colon or not os.path.isdir(path) or path == "ollama":
            return None
    found = Path(path).absolute()
    if found.suffix == ".safetensors" and found.is_file():
        return found.parent
    if not found.is_dir() or (choice is None and any(found.glob("*.safetensors"))):
        return found
    # The search goes one level down too, where repositories keep the parts of large files.
    names = [file.relative_to(found).as_posix() for each in ("*", "*/*") for file in found.glob(each)]
    choices = gguf_choices(names)
    if choice is None and len(choices) < 2:
        return found / next(iter(choices.values()))[0] if choices else found
    first = choose_gguf_files(names, path, choice)[0]
    # Unlike a repository, a folder may hold several models in one quantisation.
    alike = [parts[0] for parts in choices.values() if quantisation_of(parts[0]) == str(choice).upper()]
    if len(alike) > 1:
        raise ModelError(f"{path} has several {choice} files, so name one: {', '.join(alike)}")
    return found / first
