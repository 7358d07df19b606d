"""List the models on this machine that can be served."""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from warmstate.api.options import EngineOptions
from warmstate.cli.tables import print_table
from warmstate.errors import ModelError
from warmstate.system.sizes import format_size

if TYPE_CHECKING:
    from warmstate.models.hub.locate import Location
    from warmstate.models.model import ModelMetadata

log = logging.getLogger("warmstate")


def configure(parser: argparse.ArgumentParser) -> None:
    """The command has only the general flags."""


def run(arguments: argparse.Namespace) -> None:
    from warmstate.server.models.description import Description

    rows, others = [], 0
    for location in _locations():
        try:
            described = Description.of(_checked(location), EngineOptions())
        except ModelError as error:
            log.info("%s cannot be served: %s", location.name, error)
            others += 1
        else:
            size = format_size(described.file_bytes)
            rows.append((location.name, size, described.architecture, ", ".join(described.capabilities)))
    print_table([("NAME", "SIZE", "ARCHITECTURE", "CAPABILITIES"), *rows])
    if not rows:
        print(
            "None is in Hugging Face's cache or Ollama's store. `warmstate run OWNER/NAME` downloads one.",
            file=sys.stderr,
        )
    if others and not log.isEnabledFor(logging.INFO):
        print(f"{others} more cannot be served: --log-level info says why.", file=sys.stderr)


def _locations() -> Iterator["Location"]:
    from warmstate.models.hub.download import downloaded_models
    from warmstate.models.hub.locate import Location, locate
    from warmstate.models.hub.ollama import ollama_manifests

    for name, path in downloaded_models():
        yield Location(name, path)
    for name in ollama_manifests():
        with suppress(ModelError):  # A cloud model has no file here.
            yield locate(f"ollama:{name}")


def _checked(location: "Location") -> "ModelMetadata":
    """Returns the model if any installed backend reads it. Asking for the CPU first spares a GPU probe."""
    from warmstate.core.backend_choice import open_model

    try:
        return open_model(location, EngineOptions(backend="cpu"))
    except ModelError:
        return open_model(location, EngineOptions())
