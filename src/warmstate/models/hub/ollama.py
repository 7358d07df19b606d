"""This module finds a model that Ollama has on disk.

Its store has a manifest at manifests-v2/HOST/NAMESPACE/NAME/TAG, or before Ollama 0.40 under manifests/. The
manifest's layers name files in blobs/. A tag may instead list manifests, one for each runner.
"""

import os
import re
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from warmstate.errors import ModelError
from warmstate.models.formats.json_file import read_json

MANIFEST_FOLDERS = ("manifests-v2", "manifests")  # The first one wins if both have a name.
DEFAULT_PREFIX = re.compile(r"^((registry\.ollama\.ai|ollama\.com)/)?(library/)?", re.IGNORECASE)
SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
LAYER = "application/vnd.ollama.image."


def find_in_ollama(name: str) -> tuple[Path, dict[str, Any], Path | None]:
    """Returns the GGUF file, and the sampling parameters and the projector that go with it."""
    path, _, tag = name.partition(":")
    wanted = DEFAULT_PREFIX.sub("", f"{path}:{tag or 'latest'}").lower()
    known = ollama_manifests()
    for short_name, (manifest, store) in known.items():
        if short_name.lower() == wanted:
            return _read_manifest(manifest, store, name)
    if known:
        raise ModelError(f"Ollama has no model {name}: run `ollama pull {name}`. It has: {', '.join(known)}")
    cause = f"there are none in {' or '.join(map(str, _stores()))}"
    for store, folder in product(reversed(_stores()), MANIFEST_FOLDERS):
        try:
            os.listdir(store / folder)
        except PermissionError:
            cause = f"{store} cannot be read by this user"
        except OSError:
            continue
    raise ModelError(f"cannot find Ollama's models: {cause}. OLLAMA_MODELS names their folder")


def ollama_manifests() -> dict[str, tuple[Path, Path]]:
    """Returns each model's manifest and store, under the name that Ollama shows for it."""
    found: dict[str, tuple[Path, Path]] = {}
    for store, folder in product(_stores(), MANIFEST_FOLDERS):
        with suppress(OSError):
            for manifest in sorted(store.glob(f"{folder}/*/*/*/*")):
                name = DEFAULT_PREFIX.sub("", f"{'/'.join(manifest.parts[-4:-1])}:{manifest.name}")
                found.setdefault(name, (manifest, store))
    return found


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama/models", *map(Path, SERVICE_STORES)]


def _blob(store: Path, entry: dict[str, Any]) -> Path:
    return store / "blobs" / str(entry["digest"].replace(":", "-"))


def _layers(manifest: dict[str, Any], store: Path) -> dict[str, Path]:
    """Returns the first file of each kind. If the tag lists manifests, one with a GGUF file is taken."""
    candidates = [manifest]
    # Only the manifests for this machine's runners were pulled. The one for llama.cpp has the newer layout.
    for entry in sorted(manifest.get("manifests") or [], key=lambda entry: entry.get("runner") != "llamacpp"):
        if "layers" in entry:
            candidates.append(entry)
        elif _blob(store, entry).exists():
            candidates.append(read_json(_blob(store, entry)))
    found = []
    for candidate in candidates:
        layers = reversed(candidate.get("layers") or [])
        found.append({layer["mediaType"].removeprefix(LAYER): _blob(store, layer) for layer in layers})
    with_model = [files for files in found if "model" in files]
    return max(with_model, key=lambda files: files["model"].exists(), default={})


def _read_manifest(manifest: Path, store: Path, name: str) -> tuple[Path, dict[str, Any], Path | None]:
    try:
        layers = _layers(read_json(manifest), store)
    except (KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{manifest} is not an Ollama manifest") from error
    if "model" not in layers:
        raise ModelError(
            f"Ollama's {name} has no GGUF file: it is a cloud or MLX model, or was not pulled whole"
        )
    if "adapter" in layers:
        raise ModelError(f"Ollama's {name} has a LoRA adapter, which is not supported")
    if not layers["model"].exists():
        raise ModelError(f"Ollama's {name} lacks its file {layers['model']}: run `ollama pull {name}`")
    parameters = read_json(layers["params"]) if "params" in layers else {}
    return layers["model"], parameters, layers.get("projector")
