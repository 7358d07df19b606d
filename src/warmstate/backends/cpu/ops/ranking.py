"""This kernel finds the highest logits of a row, in one pass. It only compares, so it rounds nothing."""

from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.runtime.simd import Pointer, floats, inlined, longs

RUN = 64  # So many logits are compared at once with the worst of the best.


class RankArgs(NamedTuple):
    logits: int
    length: int
    wanted: int  # At most so many tokens are found.
    out: int  # This gets the number of tokens found, and then the tokens, best first.


@inlined
def _none_exceeds(logits: Pointer, start: int, floor: np.float32) -> bool:
    below = np.int32(0)
    for i in range(RUN):
        below = np.int32(below + (logits[start + i] <= floor))
    return bool(below == RUN)


def rank(args: RankArgs, task: int, scratch: int) -> None:
    """Finds the tokens with the highest logits in a row, and writes them to `args.out`.

    If two logits are equal, the lower token id ranks first. A token whose logit is -inf is never chosen. If
    the row holds NaN or +inf, the kernel finds no tokens.
    """
    logits, best = floats(args.logits), longs(args.out + 8)
    found = longs(args.out)[0] = 0
    floor = np.float32(-np.inf)
    for start in range(0, args.length, RUN):
        if start + RUN <= args.length and _none_exceeds(logits, start, floor):
            continue
        for token in range(start, min(start + RUN, args.length)):
            logit = logits[token]
            if logit <= floor:
                continue
            if not logit < np.inf:
                return
            found = min(found + 1, args.wanted)
            place = found - 1
            while place and logits[best[place - 1]] < logit:
                best[place] = best[place - 1]
                place -= 1
            best[place] = token
            if found == args.wanted:
                floor = logits[best[found - 1]]
    longs(args.out)[0] = found
