"""Downloads from the Hugging Face hub, and finds earlier downloads when it cannot be reached."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled

from warmstate.errors import ModelError, first_line
from warmstate.models.formats.model_card import CARD
from warmstate.models.formats.safetensors import weight_files
from warmstate.models.hub.choices import choose_gguf_files, gguf_choices
from warmstate.models.hub.names import HubName
from warmstate.models.hub.projectors import UnwantedError, rank_projectors, takes_projector
from warmstate.system.progress import ProgressBar
from warmstate.system.sizes import format_size, free_disk

log = logging.getLogger("warmstate")

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "tokenizer.model", CARD)
TIMEOUT_SECONDS = 10
SILENT_SECONDS = 0.7  # of waiting for the hub, before the log says so
LOG_IN = "run `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Download:
    """Weights that are about to be fetched."""

    repository: str
    size_bytes: int
    folder: Path | None = None  # of safetensors, with the config already in it
    choice: str = ""  # of GGUF, and the size of every choice
    choice_bytes: dict[str, int] = field(default_factory=dict)
    is_projector: bool = False


Approve = Callable[[Download], None]


def fetch(name: HubName, approve: Approve, weights: bool) -> Path:
    """A folder, or the first GGUF file. `approve` may refuse the weights before they are fetched."""
    try:
        return _Repository(name).fetch(approve, weights)
    except ModelError:
        raise
    except Exception as error:  # the hub's client has an error class for each way that a network can fail
        problem = _explain(name, error)
        earlier = _earlier_download(name, weights, problem)
        log.info("using an earlier download of %s, since the hub did not give it", name.repository)
        return earlier


class _Repository:
    def __init__(self, name: HubName) -> None:
        self._name = name
        notice = threading.Timer(SILENT_SECONDS, log.info, ["asking the hub for %s", name.repository])
        notice.start()
        try:
            info = HfApi().model_info(
                name.repository, revision=name.revision, timeout=TIMEOUT_SECONDS, files_metadata=True
            )
        finally:
            notice.cancel()
        self._commit = str(info.sha)
        self._files = {entry.rfilename: entry for entry in info.siblings or []}
        self._snapshot = _cache_folder(name) / "snapshots" / self._commit

    def fetch(self, approve: Approve, weights: bool) -> Path:
        name, files = self._name, self._files
        has_safetensors = any(file.endswith(".safetensors") for file in files)
        config_will_do = "config.json" in files and (has_safetensors or not weights)
        if name.choice or (gguf_choices(files) and not config_will_do):
            parts = choose_gguf_files(files, name.repository, name.choice)
            choices = gguf_choices(file for file in files if files[file].size is not None)
            sizes = {label: self._size(each) for label, each in choices.items()}
            download = Download(name.repository, self._size(parts), choice=parts[0], choice_bytes=sizes)
            path = self._fetch_weights(parts, download, approve) / parts[0]
            if weights:
                self._fetch_projector(path, approve)
            return path
        if "config.json" not in files:
            raise ModelError(f"{name.repository} has neither a config.json nor a model's GGUF file")
        folder = self._fetch([file for file in files if _is_small(file)])
        if not weights:
            return folder
        if not (shards := weight_files(folder, files)):
            raise ModelError(f"{name.repository} has no safetensors weights")
        return self._fetch_weights(shards, Download(name.repository, self._size(shards), folder), approve)

    def _fetch_projector(self, model: Path, approve: Approve) -> None:
        """The model runs without it, so nothing here is an error."""
        names = rank_projectors([name for name in self._files if "/" not in name], model.name)[:1]
        try:
            if names and takes_projector(model):
                download = Download(self._name.repository, self._size(names), is_projector=True)
                self._fetch_weights(names, download, approve)
        except UnwantedError:
            pass
        except Exception as error:
            log.warning("cannot download %s, which images need: %s", names[0], first_line(error))

    def _size(self, names: list[str]) -> int:
        entries = [self._files[name] for name in names if name in self._files]
        for entry in entries:
            if entry.size is None:  # a mirror may list only names
                url = hf_hub_url(self._name.repository, entry.rfilename, revision=self._commit)
                entry.size = get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS).size
        return sum(entry.size or 0 for entry in entries)

    def _fetch_weights(self, names: list[str], download: Download, approve: Approve) -> Path:
        if absent := [name for name in names if name not in self._files]:
            raise ModelError(f"{download.repository} lacks a part of its weights: {absent[0]}")
        if needed := self._size([name for name in names if not self._is_stored(name)]):
            approve(download)
            if needed > (free := free_disk(self._snapshot)):
                smaller = [label for label, size in download.choice_bytes.items() if size <= free]
                raise ModelError(
                    f"{download.repository} does not fit the disk: the download takes {format_size(needed)}, "
                    f"and {constants.HF_HUB_CACHE} has {format_size(free)} free. Make room, or set HF_HOME"
                    + (f". These would fit: {', '.join(smaller)}" if smaller else "")
                )
            log.info("downloading %s of %s", format_size(needed), download.repository)
        return self._fetch(names)

    def _is_stored(self, name: str) -> bool:
        """Perhaps for an earlier commit, which shares its content."""
        entry = self._files[name]
        blob = entry.lfs.sha256 if entry.lfs else entry.blob_id
        is_shared = blob is not None and (_cache_folder(self._name) / "blobs" / blob).exists()
        return is_shared or (self._snapshot / name).exists()

    def _fetch(self, names: list[str]) -> Path:
        """One by one: `snapshot_download` needs a listing that mirrors may lack, and can leave files out."""
        bar: Any = _DownloadBar  # the hub's annotation asks for more than a tqdm
        for name in names:
            hf_hub_download(self._name.repository, name, revision=self._commit, tqdm_class=bar)
        if _commit(self._name) != self._commit:
            reference = _reference(self._name)
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(self._commit)
        return self._snapshot


class _DownloadBar(ProgressBar):
    """Of the hub client's bars for a file, only the one that counts bytes received."""

    def __init__(self, *arguments: Any, desc: str = "", **options: Any) -> None:
        for option in ("name", "bar_format", "position"):
            options.pop(option, None)
        file, _, step = desc.partition(": ")
        options |= {"desc": f"downloading {file}", "delay": 1, "disable": step.startswith("reconstructing")}
        super().__init__(*arguments, shown=not are_progress_bars_disabled(), **options)


def _is_small(name: str) -> bool:
    in_place = "/" not in name or name.startswith("additional_chat_templates/")
    return in_place and any(fnmatch(name, pattern) for pattern in SMALL_FILES)


def _cache_folder(name: HubName) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.repository.replace('/', '--')}"


def _reference(name: HubName) -> Path:
    return _cache_folder(name) / "refs" / (name.revision or constants.DEFAULT_REVISION)


def _commit(name: HubName) -> str:
    """What the revision stood for at the last download."""
    reference = _reference(name)
    if reference.is_file():
        return reference.read_text().strip()
    return name.revision or constants.DEFAULT_REVISION


def _snapshots(name: HubName) -> list[Path]:
    """The revision's own. For the default one, also those that it stood for earlier, newest first."""
    folder, own = _cache_folder(name), _commit(name)
    found = [path for path in folder.glob("snapshots/*") if path.name.startswith(own)]
    if name.revision in (None, constants.DEFAULT_REVISION):
        named = {path.read_text().strip() for path in folder.glob("refs/**/*") if path.is_file()}
        earlier = (path for path in folder.glob("snapshots/*") if path.name not in named)
        found += sorted(earlier, key=lambda path: -path.stat().st_mtime)
    return found


def _earlier_download(name: HubName, weights: bool, problem: str) -> Path:
    """A later command may have left a newer snapshot with no weights, so each is tried."""
    downloaded: list[str] = []
    for snapshot in _snapshots(name):
        files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        downloaded += gguf_choices(files)
        try:
            if name.choice:
                needed = choose_gguf_files(files, name.repository, name.choice)
            else:
                shards = weight_files(snapshot, files) or ["model.safetensors"]
                needed = ["config.json", *(shards if weights else [])]
        except ModelError:
            continue
        if set(needed) <= set(files):
            return snapshot / needed[0] if name.choice else snapshot
    if downloaded:
        problem += f". Downloaded earlier: {', '.join(f'{name.repository}:{each}' for each in downloaded)}"
    raise ModelError(problem)


def _explain(name: HubName, error: Exception) -> str:
    repository = name.repository
    if isinstance(error, GatedRepoError):
        return f"{repository} is gated: accept its terms at {constants.ENDPOINT}/{repository}, then {LOG_IN}"
    if isinstance(error, RevisionNotFoundError):
        return f"{repository} has no revision {name.revision}"
    if isinstance(error, RepositoryNotFoundError):
        return f"{repository} is not a local folder, nor a repository on the hub. If it is private, {LOG_IN}"
    return f"{repository} is not a local folder, and cannot be downloaded: {first_line(error).rstrip('.')}"
