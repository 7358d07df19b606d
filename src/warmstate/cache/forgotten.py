"""A Bloom filter remembers which prefixes the tree has forgotten, so that a miss can still be explained.

It takes every eighth prefix. A prefix's hash is the sum of its tokens' hashes, each mixed with its position.
The filter never forgets, but as it fills, it can less often rule a prefix out.
"""

import hashlib
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.tokens import Ids

STRIDE = 8
HASHES = 3  # Each prefix sets so many bits.
MAX_FALSE_CHANCE = 1e-6  # The filter is trusted only if a run of hits is at most this likely by accident.

Hashes = NDArray[np.uint64]


class ForgottenPrefixes:
    def __init__(self, size_bytes: int) -> None:
        self._bits = np.zeros(size_bytes, np.uint8)
        self._added = 0
        self._is_empty = True  # Nothing has been forgotten, not even between two of the prefixes.
        self._clearings: Counter[str] = Counter()  # Each clearing gives the salts with its prefix new hashes.

    def sum_of(self, salt: str, tokens: Ids) -> int:
        return int(self._token_hashes(salt, tokens, 0).sum())

    def add(self, salt: str, tokens: Ids, start: int, sum_before: int) -> int:
        """Adds the prefixes that end among these tokens, which begin at `start`. Returns the last sum."""
        sums = self._token_hashes(salt, tokens, start).cumsum() + np.uint64(sum_before)
        places, masks = self._locate(sums[(-start - 1) % STRIDE :: STRIDE])
        self._added += int(((self._bits[places] & masks) == 0).any(axis=1).sum())
        self._is_empty = False
        np.bitwise_or.at(self._bits, places, masks)
        return int(sums[-1])

    def search(self, salt: str, tokens: Ids, known: int) -> tuple[int, bool]:
        """Returns a forgotten prefix's length beyond `known`, or 0, and whether there may be a longer one."""
        if self._is_empty or known == len(tokens):
            return 0, False
        first = known - known % STRIDE + STRIDE
        places, masks = self._locate(self._token_hashes(salt, tokens, 0).cumsum()[first - 1 :: STRIDE])
        is_present = (self._bits[places] & masks).all(axis=1)
        hits = int(np.append(is_present, False).argmin())
        filled = 1 - np.exp(-HASHES * (self._added + 1) / (8 * len(self._bits)))
        # The last hits of a run may be accidents, even if the run as a whole is none.
        doubtful = int(np.log(MAX_FALSE_CHANCE) / np.log(min(filled, 0.999) ** HASHES))
        length = first + STRIDE * (hits - doubtful - 1) if hits > doubtful else 0
        return length, hits > 0 or not len(places)

    def clear(self, salt_prefix: str) -> None:
        if salt_prefix:
            self._clearings[salt_prefix] += 1
        else:
            self._bits = np.zeros(len(self._bits), np.uint8)
            self._added, self._is_empty = 0, True

    def _token_hashes(self, salt: str, tokens: Ids, start: int) -> Hashes:
        clearings = sum(count for prefix, count in self._clearings.items() if salt.startswith(prefix))
        seed = np.frombuffer(hashlib.sha256(ascii((salt, clearings)).encode()).digest(), np.uint64)[0]
        positions = np.arange(start, start + len(tokens), dtype=np.uint64)
        return _mix((positions << np.uint64(32) | tokens.view(np.uint32)) ^ seed)

    def _locate(self, sums: Hashes) -> tuple[Hashes, NDArray[np.uint8]]:
        """Returns the bytes and the bits, each as [prefixes, HASHES], that stand for these prefixes."""
        bits = _mix(np.add.outer(sums, np.arange(HASHES, dtype=np.uint64))) % np.uint64(8 * len(self._bits))
        return bits >> np.uint64(3), np.uint8(1) << (bits & np.uint64(7)).astype(np.uint8)


def _mix(values: Hashes) -> Hashes:
    """Scrambles each value with the finaliser of SplitMix64."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
