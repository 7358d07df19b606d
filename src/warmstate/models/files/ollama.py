"""Finds a model that Ollama has on disk.

Its store has a manifest at manifests/HOST/NAMESPACE/NAME/TAG, whose layers name files in blobs/.
"""

import os
from pathlib import Path
from typing import Any

from warmstate.errors import ModelError
from warmstate.models.files.json_file import read_json

DEFAULT_PARTS = ("registry.ollama.ai", "library")
SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
LAYER = "application/vnd.ollama.image."


def find_in_ollama(name: str) -> tuple[Path, dict[str, Any], Path | None]:
    """The GGUF file, and the sampling parameters and the projector that go with it."""
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = (
        [Path(chosen).expanduser()]
        if chosen
        else [Path.home() / ".ollama/models", *map(Path, SERVICE_STORES)]
    )
    path, _, tag = name.partition(":")
    given = path.split("/")
    wanted = "/".join([*DEFAULT_PARTS[: max(0, 3 - len(given))], *given, tag or "latest"]).lower()
    known, closed = [], []
    for store in stores:
        try:
            os.listdir(store / "manifests")
        except PermissionError:
            closed.append(f"{store} cannot be read by this user")
        except OSError:
            continue
        else:
            for manifest in sorted(store.glob("manifests/*/*/*/*")):
                if "/".join(manifest.parts[-4:]).lower() == wanted:
                    return _read_manifest(manifest, store, name)
                known.append(_short_name(manifest))
    if known:
        raise ModelError(f"Ollama has no model {name}: run `ollama pull {name}`. It has: {', '.join(known)}")
    cause = closed[0] if closed else f"there are none in {' or '.join(map(str, stores))}"
    raise ModelError(f"cannot find Ollama's models: {cause}. OLLAMA_MODELS names their folder")


def _short_name(manifest: Path) -> str:
    path = "/".join(manifest.parts[-4:-1])
    for default in DEFAULT_PARTS:
        path = path.removeprefix(f"{default}/")
    return f"{path}:{manifest.name}"


def _read_manifest(manifest: Path, store: Path, name: str) -> tuple[Path, dict[str, Any], Path | None]:
    try:
        layers = {
            layer["mediaType"].removeprefix(LAYER): store / "blobs" / layer["digest"].replace(":", "-")
            for layer in read_json(manifest).get("layers") or []
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{manifest} is not an Ollama manifest") from error
    if "model" not in layers:
        raise ModelError(f"Ollama's {name} has no GGUF file: it is a cloud or MLX model")
    if "adapter" in layers:
        raise ModelError(f"Ollama's {name} has a LoRA adapter, which is not supported")
    if not layers["model"].exists():
        raise ModelError(f"Ollama's {name} lacks its file {layers['model']}: run `ollama pull {name}`")
    parameters = read_json(layers["params"]) if "params" in layers else {}
    if "repeat_penalty" in parameters:
        parameters["repetition_penalty"] = parameters["repeat_penalty"]
    return layers["model"], parameters, layers.get("projector")
