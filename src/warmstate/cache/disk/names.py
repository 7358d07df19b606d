"""A file's name carries all that the index needs, so the folder is its own index."""

import hashlib
import re
from dataclasses import dataclass, replace
from enum import StrEnum

from warmstate.cache.tokens import ANCHOR_TOKENS, PrefixHasher, PrefixKey, as_ids

HEADER_BYTES = 512
BLOCK_BYTES = 4096
DIRECTORY_ENTRY_BYTES = 256
_NAME = re.compile(r"([0-9a-f]{32})/(kv|end|turn|owner)-(\d+)-([0-9a-f]{32})-([0-9a-f]{32})(\.safetensors)?")


class FileKind(StrEnum):
    SEGMENT = "kv"  # The file holds the KV between two anchors.
    END = "end"  # The file holds the remaining KV and the state.
    # The other two are labels, which are empty files.
    TURN = "turn"  # The end file of the same name may be superseded by its conversation's next turn.
    OWNER = "owner"  # `digest` names a salt, and `parent` names the API key to which that salt belongs.

    @property
    def is_label(self) -> bool:
        return self in (FileKind.TURN, FileKind.OWNER)


@dataclass(frozen=True, slots=True)
class FileName:
    fingerprint: str
    kind: FileKind
    length: int
    parent: bytes  # This is the digest of the prefix before the file's first token.
    digest: bytes

    @property
    def path(self) -> str:
        stem = f"{self.fingerprint}/{self.kind}-{self.length}-{self.parent.hex()}-{self.digest.hex()}"
        return stem if self.kind.is_label else f"{stem}.safetensors"

    @property
    def is_end(self) -> bool:
        return self.kind is FileKind.END

    @property
    def start(self) -> int:
        return self.length - (self.length % ANCHOR_TOKENS if self.is_end else ANCHOR_TOKENS)

    @property
    def key(self) -> PrefixKey:
        return PrefixKey(self.length, self.digest, self.parent)

    @property
    def turn_label(self) -> "FileName":
        return replace(self, kind=FileKind.TURN)


def owner_label(fingerprint: str, salt: str) -> FileName:
    """Returns a salt's label. The part of a salt before its first slash is its API key's namespace."""
    owner = hashlib.sha256(ascii(salt.partition("/")[0]).encode()).digest()[:16]
    return FileName(fingerprint, FileKind.OWNER, 0, owner, PrefixHasher(salt).key(as_ids([]), 0).digest)


def parse_name(path: str) -> FileName | None:
    if not (found := _NAME.fullmatch(path)):
        return None
    fingerprint, kind, length, parent, digest, _ = found.groups()
    name = FileName(fingerprint, FileKind(kind), int(length), bytes.fromhex(parent), bytes.fromhex(digest))
    return name if name.path == path else None


def charged_bytes(file_bytes: int) -> int:
    """Returns the space that a file takes on a typical file system."""
    return -(-file_bytes // BLOCK_BYTES) * BLOCK_BYTES + DIRECTORY_ENTRY_BYTES
