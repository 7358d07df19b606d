"""Finds the words at which a prompt left an earlier sequence."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby
from os.path import commonprefix

import numpy as np

from warmstate.cache import Match
from warmstate.cache.tokens import Ids

Decode = Callable[[list[int]], str]

TOKENS_BEFORE = 32
SHARED_CHARS, CHANGED_CHARS = 60, 160  # An excerpt shows at most so much of each part.
REJOINING_CHARS = 24  # Two texts have come together again once they share a run this long.
PIECE = re.compile(r"\w{1,16}|.", re.DOTALL)  # The limit is for scripts that have no spaces.


@dataclass(frozen=True)
class Difference:
    """A difference is the `earlier` and `new` form of a passage, between text that both prompts share.

    If both forms are empty, the text is the same and only its tokens differ.
    """

    before: str
    earlier: str
    new: str
    after: str


def find_difference(prompt: Ids, match: Match, decode: Decode) -> Difference:
    start, rest = max(0, match.seen - TOKENS_BEFORE), np.frombuffer(match.earlier, np.int32)
    versions = np.concatenate([prompt[start : match.seen], rest]), prompt[start : match.seen + len(rest)]
    earlier, new = (PIECE.findall(_text(tokens, decode)) for tokens in versions)
    shared = len(commonprefix([earlier, new]))
    # The last piece of an excerpt may be cut short, so it proves no difference, unless the prompt ends there.
    is_cut = match.seen + len(rest) < len(prompt) or len(earlier) < len(new)
    if shared >= min(len(earlier), len(new)) - is_cut:
        return Difference(_tail("".join(new[:shared])), "", "", "")
    before, earlier, new = "".join(new[:shared]), earlier[shared:], new[shared:]
    earlier_end, new_end, after = _rejoining(earlier, new)
    changed = (
        _head("".join(earlier[:earlier_end]), CHANGED_CHARS),
        _head("".join(new[:new_end]), CHANGED_CHARS),
    )
    return Difference(_tail(before), *changed, _head(after, SHARED_CHARS))


def _text(tokens: Ids, decode: Decode) -> str:
    """Decodes an excerpt, with a label for each image, and without characters that its ends cut in two."""
    runs = groupby(tokens.tolist(), lambda token: token < 0)
    parts = [f"[image {next(run) & 0xFFFF:04x}]" if is_image else decode(list(run)) for is_image, run in runs]
    return "".join(parts).strip("\N{REPLACEMENT CHARACTER}")


def _rejoining(earlier: list[str], new: list[str]) -> tuple[int, int, str]:
    """Returns where each text ends its difference, and the text that both have next."""
    matcher = SequenceMatcher(None, earlier, new, autojunk=False)
    for earlier_end, new_end, length in matcher.get_matching_blocks():
        if len(after := "".join(new[new_end : new_end + length])) >= REJOINING_CHARS:
            return earlier_end, new_end, after
    return len(earlier), len(new), ""


def _head(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "…"


def _tail(text: str) -> str:
    return text if len(text) <= SHARED_CHARS else "…" + text[-SHARED_CHARS:]
