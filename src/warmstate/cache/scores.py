"""Keeps prompts' scores in the tree, for as long as their KV is there.

A node has the scores of all its tokens, or none. It has them only if every node above it does.
"""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from warmstate.cache.tokens import Ids
from warmstate.cache.tree import Node, RadixTree
from warmstate.core.sampling import MAX_LOGPROBS

NO_TOKEN = -1  # pads `top_tokens`, where fewer are possible

# A log-probability is a logit less the normaliser, in float64. A prompt's first token has a blank entry.
SCORE = np.dtype(
    [
        ("normaliser", np.float64),
        ("logit", np.float32),
        ("rank", np.int32),  # 1 for the likeliest
        ("top_tokens", np.int32, MAX_LOGPROBS),
        ("top_logits", np.float32, MAX_LOGPROBS),
    ]
)

Scores = NDArray[np.void]  # one SCORE a token


def cached_scores(tree: RadixTree, tokens: Ids, salt: str) -> Iterator[Scores]:
    """Of a prefix of the tokens, in consecutive parts."""
    for node, end in tree.walk(tree.roots[salt], tokens) if salt in tree.roots else ():
        if node.scores is None:
            return
        yield node.scores[: node.length - (node.end - end)]


def keep_scores(last_node: Node, scores: Scores) -> None:
    """`scores` are of a prefix of the path to the node, or of more."""
    for node in takewhile(lambda node: node.scores is None, last_node.ancestry()):
        if node.end <= len(scores):
            node.scores = scores[node.end - node.length : node.end].copy()
