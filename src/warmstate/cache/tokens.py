"""A prefix of a token sequence is named by a digest of its salt and its tokens."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
TOKEN_BYTES = 4
ANCHOR_TOKENS = 256  # Prefixes whose length is a multiple of this are called anchors.


def as_ids(tokens: Sequence[int] | Ids) -> Ids:
    return np.ascontiguousarray(tokens, dtype=np.int32)


def common_length(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    if length == 0:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


class TokenList:
    """This sequence only grows, and an append takes amortised constant time."""

    def __init__(self, tokens: Sequence[int] | Ids) -> None:
        self._buffer = np.array(tokens, dtype=np.int32)
        self._length = len(self._buffer)

    def __len__(self) -> int:
        return self._length

    @property
    def ids(self) -> Ids:
        return self._buffer[: self._length]

    def extend(self, tokens: Sequence[int] | Ids) -> None:
        end = self._length + len(tokens)
        if end > len(self._buffer):
            self._buffer = np.concatenate([self.ids, np.empty(len(tokens) + end // 8 + 64, np.int32)])
        self._buffer[self._length : end] = tokens
        self._length = end


class PrefixKey(NamedTuple):
    """A key names a prefix. `anchor` is the digest of the last anchor at or before the prefix's end."""

    length: int
    digest: bytes
    anchor: bytes


class PrefixHasher:
    """Makes the keys of ever longer prefixes of one sequence, and hashes each token only once."""

    def __init__(self, salt: str) -> None:
        self._hash = hashlib.sha256(hashlib.sha256(salt.encode("utf-8", "surrogatepass")).digest())
        self._length = 0
        self._anchor = self._hash.digest()[:16]

    def key(self, tokens: Ids, length: int) -> PrefixKey:
        assert length >= self._length, "a hasher cannot go back"
        anchor_length = length - length % ANCHOR_TOKENS
        if anchor_length > self._length:
            self._anchor = self._advance(tokens, anchor_length)
        digest = self._anchor if length == anchor_length else self._advance(tokens, length)
        return PrefixKey(length, digest, self._anchor)

    def fork(self) -> "PrefixHasher":
        other = object.__new__(PrefixHasher)
        other._hash, other._length, other._anchor = self._hash.copy(), self._length, self._anchor
        return other

    def _advance(self, tokens: Ids, length: int) -> bytes:
        self._hash.update(tokens[self._length : length].data)
        self._length = length
        return self._hash.digest()[:16]


def anchors(salt: str, tokens: Ids) -> Iterator[tuple[PrefixKey, PrefixHasher]]:
    """Yields the key of every anchor from length 0 on, with a hasher that stands there until the next."""
    hasher = PrefixHasher(salt)
    for length in range(0, len(tokens) + 1, ANCHOR_TOKENS):
        yield hasher.key(tokens, length), hasher


class KeyIndex:
    """This set of prefix keys finds those that a prompt starts with, in time linear in the prompt."""

    def __init__(self) -> None:
        self._by_anchor: dict[bytes, set[PrefixKey]] = {}

    def add(self, key: PrefixKey) -> None:
        self._by_anchor.setdefault(key.anchor, set()).add(key)

    def discard(self, key: PrefixKey) -> None:
        keys = self._by_anchor.get(key.anchor, set())
        keys.discard(key)
        if not keys:
            self._by_anchor.pop(key.anchor, None)

    def prefixes_of(self, salt: str, tokens: Ids) -> list[PrefixKey]:
        """Returns the keys in the set that are prefixes of `tokens`, shortest first."""
        found = []
        for anchor, hasher in anchors(salt, tokens):
            if keys := self._by_anchor.get(anchor.digest):
                tail = hasher.fork()
                lengths = sorted({key.length for key in keys if key.length <= len(tokens)})
                found += [key for length in lengths if (key := tail.key(tokens, length)) in keys]
        return found
