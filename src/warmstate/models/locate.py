"""Turns what the user typed into a local folder or GGUF file, downloading it if need be."""

import re
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from warmstate.errors import ModelError

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
SPLIT_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]


def locate(model: str, weights: bool = True) -> Path:
    """`model` is a folder, a GGUF file, a hub id, or a hub id and a quantisation such as
    `owner/name:Q4_K_M`.
    """
    path = Path(model).expanduser()
    if path.exists():
        return path.absolute()
    named = HUB_ID.fullmatch(model)
    if named is None or model.endswith(".gguf"):
        raise ModelError(f"no such model folder or file: {model}")
    repository, quantisation = named.groups()
    try:
        if quantisation:
            return _download_gguf(repository, quantisation)
        return Path(snapshot_download(repository, allow_patterns=SMALL_FILES + ["*.safetensors"] * weights))
    except ModelError:
        raise
    except Exception as error:  # the hub's client has an error class for each way that a network can fail
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise ModelError(f"{model} is not a local folder, and cannot be downloaded: {cause}") from error


def choose_gguf_files(names: list[str], repository: str, quantisation: str) -> list[str]:
    """The file, or all parts of the split file, with that quantisation."""
    files = sorted(name for name in names if name.endswith(".gguf") and "mmproj" not in name.lower())
    wanted = re.compile(rf"(^|[-_./]){re.escape(quantisation)}$", re.IGNORECASE)
    stems: dict[str, list[str]] = {}
    for name in files:
        stem = SPLIT_PART.sub("", name).removesuffix(".gguf")
        if wanted.search(stem):
            stems.setdefault(stem, []).append(name)
    if not stems:
        raise ModelError(
            f"{repository} has no {quantisation} GGUF file; it has: {', '.join(files) or 'none'}"
        )
    return stems[min(stems, key=len)]


def _download_gguf(repository: str, quantisation: str) -> Path:
    try:
        names = HfApi().list_repo_files(repository)
    except Exception as error:  # offline, an earlier download will do
        try:
            folder = Path(snapshot_download(repository, local_files_only=True))
        except (HfHubHTTPError, LocalEntryNotFoundError):
            raise error from None
        names = [str(path.relative_to(folder)) for path in folder.rglob("*.gguf")]
        return folder / choose_gguf_files(names, repository, quantisation)[0]
    paths = [hf_hub_download(repository, name) for name in choose_gguf_files(names, repository, quantisation)]
    return Path(paths[0])
