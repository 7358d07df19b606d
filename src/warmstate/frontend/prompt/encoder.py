"""The encoder tokenises a prompt in pieces, and remembers them, so that a turn tokenises only what is new.

A tokenizer first splits its text at the added tokens, and then normalises and encodes each part by itself.
So a cut just before an added token changes no token, provided that the tokenizer would have found it there.
"""

import re
import sys
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from warmstate.cache.tokens import Ids, as_ids
from warmstate.frontend.salted_cache import SaltedCache
from warmstate.frontend.tokenizer import PLAIN_MARK, Tokenizer, check_bytes

MIN_PIECE_CHARS = 4096
REMEMBERED_BYTES = 32 << 20
OPENERS = {"<": r"<[^<>]{1,64}>", "[": r"\[[^\[\]]{1,64}\]"}  # Each has a pattern for what may be a tag.


class Encoded(NamedTuple):
    ids: Ids
    ends: Ids  # Each token ends at this character offset.

    @classmethod
    def of(cls, encoding: Any) -> Self:
        """Takes a `tokenizers.Encoding`, in which a token that the tokenizer itself adds ends at 0."""
        return cls(as_ids(encoding.ids), as_ids([end for _, end in encoding.offsets]))

    def tokens_before(self, offset: int) -> int:
        """Returns the number of tokens that end at or before a character offset."""
        return int(self.ends.searchsorted(np.int32(offset), "right"))


class Encoder:
    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._tags = _safe_tags(tokenizer)
        self._candidates = re.compile("|".join(sorted({OPENERS[tag[0]] for tag in self._tags})))
        self._strips_left = any(token.lstrip for token in tokenizer.added_tokens.values())
        self._appends_tokens = any(tokenizer.encode("a", special_tokens=True).special_tokens_mask[-1:])
        self._pieces: SaltedCache[Encoded] = SaltedCache(REMEMBERED_BYTES)

    def encode(self, text: str, salt: str | None = None, special_tokens: bool = False) -> Encoded:
        """Returns the tokens that the tokenizer gives for the whole text."""
        check_bytes(text, self._max_tokens)
        pieces = [text] if special_tokens and self._appends_tokens else self._cut(text)
        has_marks = PLAIN_MARK in text
        keys = [(piece, special_tokens and not number, has_marks) for number, piece in enumerate(pieces)]
        known = [self._pieces.get(salt, key) for key in keys]
        new_text = "".join(piece for piece, found in zip(pieces, known, strict=True) if not found)
        self._tokenizer.check_tokens(new_text, self._max_tokens)
        parts = [found or self._encode_piece(salt, *key) for key, found in zip(keys, known, strict=True)]
        starts = accumulate(map(len, pieces), initial=0)
        ends = [part.ends + start for part, start in zip(parts, starts, strict=False)]
        return Encoded(np.concatenate([part.ids for part in parts]), np.concatenate(ends))

    def forget(self, salt_prefix: str) -> None:
        self._pieces.forget(salt_prefix)

    def _cut(self, text: str) -> list[str]:
        """Cuts from the start, so that texts with the same beginning have the same first pieces."""
        pieces, start = [], 0
        earliest = MIN_PIECE_CHARS
        while self._tags and (found := self._candidates.search(text, earliest)):
            cut, earliest = found.span()
            # A token that strips on its left takes the white space before it, so that must not be cut off.
            if found[0] in self._tags and not (self._strips_left and text[cut - 1].isspace()):
                pieces.append(text[start:cut])
                start, earliest = cut, cut + MIN_PIECE_CHARS
        return [*pieces, text[start:]]

    def _encode_piece(self, salt: str | None, piece: str, special_tokens: bool, has_marks: bool) -> Encoded:
        encoded = Encoded.of(self._tokenizer.encode(piece, special_tokens, has_marks=has_marks))
        # The tokenizer leaves a copy in UTF-8 on the string, which `getsizeof` counts.
        size = sys.getsizeof(piece) + encoded.ids.nbytes + encoded.ends.nbytes
        self._pieces.put(salt, (piece, special_tokens, has_marks), encoded, size)
        return encoded


def _safe_tags(tokenizer: Tokenizer) -> set[str]:
    """Returns the tags that the tokenizer finds whatever text comes before them."""
    if tokenizer.backend.encode_special_tokens:
        return set()
    added = tokenizer.added_tokens
    # A normalised tag is looked for only after the text around it has been normalised as one part.
    tags = [tag for token, tag in tokenizer.tags.items() if tag[0] in OPENERS and not added[token].normalized]
    # Another token could cover a tag's start, or could be passed over because a word stands before it.
    rivals = {
        token.content[offset:]
        for token in added.values()
        for offset, character in enumerate(token.content)
        if character in OPENERS and (offset or token.single_word)
    }
    return {tag for tag in tags if not any(tag.startswith(each) or each.startswith(tag) for each in rivals)}
