"""This module downloads from the Hugging Face hub, and finds earlier downloads when it cannot be reached."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote

from huggingface_hub import DryRunFileInfo, HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import are_progress_bars_disabled

from warmstate.errors import ModelError, first_line
from warmstate.models.formats.model_card import CARD
from warmstate.models.formats.safetensors import weight_files
from warmstate.models.hub.choices import choose_gguf_files, gguf_choices
from warmstate.models.hub.projectors import UnwantedError, rank_projectors, takes_projector
from warmstate.system.progress import ProgressBar
from warmstate.system.sizes import format_size, free_disk

log = logging.getLogger("warmstate")

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "tokenizer.model", CARD)
TIMEOUT_SECONDS = 10
SILENT_SECONDS = 0.7  # After this long, the log says that we are waiting for the hub.
LOG_IN = "run `hf auth login`, or set HF_TOKEN"

HOST = re.compile(r"(https?://)?(www\.)?(hf\.co|huggingface\.co)/|hf://", re.IGNORECASE)
REVISION = r"refs/pr/\d+|[^/:@]+"
NAME = re.compile(
    rf"""(?P<repository>\w[\w.-]*/\w[\w.-]*)
    (/(tree|blob|resolve)/(?P<in_link>{REVISION}) | @(?P<before>{REVISION}))?
    (/(?P<path>[^:@]*))?
    (:(?P<choice>[^:@]+))?
    (@(?P<after>[^:@]+))?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None = None
    choice: str | None = None  # This is a quantisation, or a GGUF file's name.


def parse_hub_name(text: str) -> HubName | None:
    bare = text.removeprefix(f"{constants.ENDPOINT}/")
    if host := HOST.match(bare):
        bare = bare[host.end() :]
    is_link = bare != text
    bare, _, query = bare.partition("#")[0].partition("?")
    found = NAME.fullmatch(bare.rstrip("/"))
    if found is None or found["repository"].lower().endswith(".gguf"):
        return None
    revision, path = found["in_link"] or found["before"] or found["after"], unquote(found["path"] or "")
    choice = found["choice"] or parse_qs(query).get("show_file_info", [None])[0]
    if path.lower().endswith(".gguf"):
        choice = path
    elif path and found["before"]:  # The branch has a slash in its name.
        revision = f"{revision}/{path}"
    elif path and not is_link:
        return None
    elif path and "." not in path and found["in_link"]:  # Large quantisations have a folder each.
        choice = choice or path
    if choice == "latest":  # This is Ollama's word for no choice.
        choice = None
    return HubName(found["repository"], revision and unquote(revision), choice)


@dataclass(frozen=True)
class Download:
    """This describes weights that are about to be fetched."""

    repository: str
    size_bytes: int
    folder: Path | None = None  # Safetensors go into this folder, which already has the config.
    choice: str = ""  # This is the chosen GGUF file, and the next field has the size of every choice.
    choice_bytes: dict[str, int] = field(default_factory=dict)
    is_projector: bool = False


Approve = Callable[[Download], None]


def fetch(name: HubName, approve: Approve, weights: bool) -> Path:
    """Returns a folder, or the first GGUF file. `approve` may refuse the weights before they are fetched."""
    try:
        return _Repository(name).fetch(approve, weights)
    except ModelError:
        raise
    except Exception as error:  # The hub's client has an error class for each way that a network can fail.
        earlier = _earlier_download(name, weights, _explain(name, error))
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
        self._sizes = {entry.rfilename: entry.size for entry in info.siblings or []}

    def fetch(self, approve: Approve, weights: bool) -> Path:
        name, files = self._name, self._sizes
        has_safetensors = any(file.endswith(".safetensors") for file in files)
        config_will_do = "config.json" in files and (has_safetensors or not weights)
        if name.choice or (gguf_choices(files) and not config_will_do):
            parts = choose_gguf_files(files, name.repository, name.choice)
            choices = gguf_choices(file for file in files if files[file] is not None)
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
        """The model runs without its projector, so a failure here is only a warning."""
        names = rank_projectors([name for name in self._sizes if "/" not in name], model.name)[:1]
        try:
            if names and takes_projector(model):
                download = Download(self._name.repository, self._size(names), is_projector=True)
                self._fetch_weights(names, download, approve)
        except UnwantedError:
            pass
        except Exception as error:
            log.warning("cannot download %s, which images need: %s", names[0], first_line(error))

    def _size(self, names: list[str]) -> int:
        """Returns the total size of those of the files that exist. A mirror may list them without sizes."""
        listed = (name for name in names if name in self._sizes)
        return sum(self._sizes[name] or self._preview(name).file_size or 0 for name in listed)

    def _preview(self, name: str) -> DryRunFileInfo:
        return hf_hub_download(self._name.repository, name, revision=self._commit, dry_run=True)

    def _fetch_weights(self, names: list[str], download: Download, approve: Approve) -> Path:
        if absent := [name for name in names if name not in self._sizes]:
            raise ModelError(f"{download.repository} lacks a part of its weights: {absent[0]}")
        if needed := self._size([name for name in names if self._preview(name).will_download]):
            approve(download)
            if needed > (free := free_disk(_cache_folder(self._name))):
                smaller = [label for label, size in download.choice_bytes.items() if size <= free]
                raise ModelError(
                    f"{download.repository} does not fit the disk: the download takes {format_size(needed)}, "
                    f"and {constants.HF_HUB_CACHE} has {format_size(free)} free. Make room, or set HF_HOME"
                    + (f". These would fit: {', '.join(smaller)}" if smaller else "")
                )
            log.info("downloading %s of %s", format_size(needed), download.repository)
        return self._fetch(names)

    def _fetch(self, names: list[str]) -> Path:
        """Fetches singly: `snapshot_download` needs a listing that mirrors may lack, and can omit files."""
        repository, revision = self._name.repository, self._name.revision
        bar: Any = _DownloadBar  # The hub's annotation asks for more than a tqdm.
        paths = [hf_hub_download(repository, name, revision=self._commit, tqdm_class=bar) for name in names]
        if try_to_load_from_cache(repository, names[0], revision=revision) != paths[0]:
            # Asking by branch or tag makes the client note its commit, which an offline start needs.
            hf_hub_download(repository, names[0], revision=revision, tqdm_class=bar)
        return Path(paths[0]).parents[names[0].count("/")]


class _DownloadBar(ProgressBar):
    """The hub's client makes several bars for a file. This shows only the one that counts bytes received."""

    def __init__(self, *arguments: Any, desc: str = "", **options: Any) -> None:
        for option in ("name", "bar_format", "position"):
            options.pop(option, None)
        file, _, step = desc.partition(": ")
        options |= {"desc": f"downloading {file}", "delay": 1, "disable": step.startswith("reconstructing")}
        super().__init__(*arguments, shown=not are_progress_bars_disabled(), **options)


def _is_small(name: str) -> bool:
    in_place = "/" not in name or name.startswith("additional_chat_templates/") or "_Pooling/" in name
    return in_place and any(fnmatch(name, pattern) for pattern in SMALL_FILES)


def _cache_folder(name: HubName) -> Path:
    folder = repo_folder_name(repo_id=name.repository, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser() / folder


def _snapshots(name: HubName) -> list[Path]:
    """Returns the revision's snapshot. The default branch's earlier ones follow it, newest first.

    `scan_cache_dir` would read every repository, and drops a whole one if a single file of it was deleted.
    """
    folder, revision = _cache_folder(name), name.revision or constants.DEFAULT_REVISION
    commits = {path: path.read_text().strip() for path in folder.glob("refs/**/*") if path.is_file()}
    own = commits.get(folder / "refs" / revision, revision)
    found = [path for path in folder.glob("snapshots/*") if path.name.startswith(own)]
    if revision == constants.DEFAULT_REVISION:
        earlier = (path for path in folder.glob("snapshots/*") if path.name not in commits.values())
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


def downloaded_models() -> Iterator[tuple[str, Path]]:
    """Yields the name and the path of each model that has been downloaded whole."""
    for folder in sorted(Path(constants.HF_HUB_CACHE).expanduser().glob("models--*--*")):
        repository = folder.name.removeprefix("models--").replace("--", "/", 1)
        snapshots = _snapshots(HubName(repository))
        files = {path.relative_to(each).as_posix() for each in snapshots for path in each.rglob("*.gguf")}
        for choice in (None, *gguf_choices(files)):
            with suppress(ModelError):
                path = _earlier_download(HubName(repository, choice=choice), weights=True, problem="")
                yield f"{repository}:{choice}" if choice else repository, path


def _explain(name: HubName, error: Exception) -> str:
    repository = name.repository
    if isinstance(error, GatedRepoError):
        return f"{repository} is gated: accept its terms at {constants.ENDPOINT}/{repository}, then {LOG_IN}"
    if isinstance(error, RevisionNotFoundError):
        return f"{repository} has no revision {name.revision}"
    if isinstance(error, RepositoryNotFoundError):
        return f"{repository} is not a local folder, nor a repository on the hub. If it is private, {LOG_IN}"
    return f"{repository} is not a local folder, and cannot be downloaded: {first_line(error).rstrip('.')}"
