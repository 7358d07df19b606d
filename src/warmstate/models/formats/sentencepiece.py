"""Turns a SentencePiece vocabulary, which has a score for each piece, into the merges of a BPE model."""

from collections.abc import Sequence

from gguf import TokenType


def merges_of(tokens: Sequence[str], scores: Sequence[float], kinds: Sequence[int]) -> list[tuple[str, str]]:
    """Returns every way to join two pieces into a third, in the order in which SentencePiece prefers them.

    SentencePiece joins the neighbours whose result scores highest, and of equals the leftmost. A merge with a
    longer left part therefore comes first: in a run of spaces, the leftmost piece then keeps growing.
    """
    # Control tokens and tags are found whole before any merging, so that escaped text never becomes one.
    pieces = {
        token: score
        for token, score, kind in zip(tokens, scores, kinds, strict=False)
        if kind == TokenType.NORMAL or (kind == TokenType.USER_DEFINED and not token.startswith("<"))
    }
    ranked = sorted(
        (-score, -cut, piece[:cut], piece[cut:])
        for piece, score in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    return [(left, right) for _, _, left, right in ranked]
