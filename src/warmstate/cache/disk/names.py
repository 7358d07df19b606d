"""A file's name carries all that the index needs, so the folder is its own index."""

import re
from dataclasses import dataclass

from warmstate.cache.tokens import ANCHOR_TOKENS, PrefixKey

HEADER_BYTES = 512
BLOCK_BYTES = 4096
DIRECTORY_ENTRY_BYTES = 256
_NAME = re.compile(r"([0-9a-f]{32})/(kv|end)-(\d+)-([0-9a-f]{32})-([0-9a-f]{32})\.safetensors")


@dataclass(frozen=True, slots=True)
class FileName:
    """A segment file holds the KV between two anchors. An end file holds the remaining KV and the state."""

    fingerprint: str
    is_end: bool
    length: int
    parent: bytes  # This is the digest of the prefix before the file's first token.
    digest: bytes

    @property
    def path(self) -> str:
        kind = "end" if self.is_end else "kv"
        return f"{self.fingerprint}/{kind}-{self.length}-{self.parent.hex()}-{self.digest.hex()}.safetensors"

    @property
    def start(self) -> int:
        return self.length - (self.length % ANCHOR_TOKENS if self.is_end else ANCHOR_TOKENS)

    @property
    def key(self) -> PrefixKey:
        return PrefixKey(self.length, self.digest, self.parent)


def parse_name(path: str) -> FileName | None:
    if found := _NAME.fullmatch(path):
        fingerprint, kind, length, parent, digest = found.groups()
        return FileName(fingerprint, kind == "end", int(length), bytes.fromhex(parent), bytes.fromhex(digest))
    return None


def charged_bytes(file_bytes: int) -> int:
    """Returns the space that a file takes on a typical file system."""
    return -(-file_bytes // BLOCK_BYTES) * BLOCK_BYTES + DIRECTORY_ENTRY_BYTES
