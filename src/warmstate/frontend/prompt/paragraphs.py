"""These functions choose the paragraph breaks that get checkpoints, for prompts that share whole passages.

A prompt that diverges at a break finds a checkpoint at most MIN_GAP tokens before it, or an eighth of the way
back to the message's start. So the gaps grow, and a message of any length has fewer than 40 checkpoints.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from warmstate.cache.policy.placement import STRIDE
from warmstate.cache.tokens import Ids, as_ids
from warmstate.frontend.tokenizer import Tokenizer

BLANK_LINE = re.compile(r"\n[ \t\r]*+\n")
MIN_GAP = 32
GAP_DIVISOR = 8
REACH = GAP_DIVISOR * STRIDE  # Further into a message, the checkpoints at each stride lie as close together.
# Passages stand near the start of a prompt, or in its question. A history between them is shared whole.
FIRST_MESSAGES, LAST_MESSAGES = 3, 2


def in_chat(text: str, ends: Ids, roles: Sequence[str], starts: Sequence[int]) -> tuple[int, ...]:
    """`ends` holds the offset at which each token ends, and `starts` the first token of each turn."""
    numbers = range(len(roles))
    return tuple(
        position
        for number in sorted({*numbers[:FIRST_MESSAGES], *numbers[-LAST_MESSAGES:]})
        if roles[number] in ("system", "user")
        for position in _breaks(text, ends, starts[number], starts[number + 1])
    )


def in_raw_prompt(tokenizer: Tokenizer, tokens: Ids) -> tuple[int, ...]:
    """A raw prompt may have come as token ids, so its tokens are spelled out."""
    listed = tokens[:REACH].tolist()
    spellings = {token: tokenizer.decode([token]) for token in set(listed)}
    return in_spelled_prompt([spellings[token] for token in listed])


def in_spelled_prompt(spellings: Sequence[str]) -> tuple[int, ...]:
    return tuple(_breaks("".join(spellings), ends_of(spellings), 0, len(spellings)))


def ends_of(spellings: Sequence[str]) -> Ids:
    return as_ids(list(accumulate(map(len, spellings))))


def _breaks(text: str, ends: Ids, start: int, stop: int) -> Iterator[int]:
    """Yields positions just before blank lines, since a break's tokens may depend on the text after it."""
    stop = min(stop, start + REACH)
    earliest = start + MIN_GAP
    while earliest < stop and (found := BLANK_LINE.search(text, ends[earliest - 1], ends[stop - 1])):
        position = earliest + int(ends[earliest:stop].searchsorted(found.start(), "right"))
        yield position
        earliest = position + max(MIN_GAP, (position - start) // (GAP_DIVISOR - 1))
