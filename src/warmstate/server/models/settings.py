"""The command line and the config file give these settings to each of a server's models."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass

from warmstate.api.options import EngineOptions
from warmstate.frontend.generation import Defaults

ANY_NAME = "*"


@dataclass(frozen=True)
class ModelSettings:
    source: str  # This is a folder, a file or a hub's name, as the user gave it.
    names: Sequence[str]  # Responses carry the first.
    options: EngineOptions
    defaults: Defaults
    takes_any_name: bool = False
    idle_seconds: float = math.inf  # The model is unloaded after so long without a request.
    own_options: Set[str] = frozenset()  # Its own table sets these, so they are not shared with other models.


def bare_name(name: str) -> str:
    """Drops what Ollama's clients add to a name, and what names one of Ollama's models here."""
    return name.removeprefix("ollama:").removesuffix(":latest")
