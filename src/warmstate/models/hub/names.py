"""Names of models on the Hugging Face hub, as people paste them."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

from huggingface_hub import constants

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
    choice: str | None = None  # a quantisation, or a GGUF file's name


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
    elif path and found["before"]:  # a branch with a slash in its name
        revision = f"{revision}/{path}"
    elif path and not is_link:
        return None
    elif path and "." not in path and found["in_link"]:  # large quantisations have a folder each
        choice = choice or path
    if choice == "latest":  # Ollama's word for none
        choice = None
    return HubName(found["repository"], revision and unquote(revision), choice)
