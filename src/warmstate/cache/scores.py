"""The tree keeps prompts' log-probabilities ("scores") for as long as it keeps their KV.

A node has the scores of all its tokens, or none, and has them only if every node above it does.
"""

from collections.abc import Iterator
from itertools import takewhile

from warmstate.cache.tokens import Ids
from warmstate.cache.tree import Node, RadixTree
from warmstate.core.scores import Scores


def cached_scores(tree: RadixTree, tokens: Ids, salt: str) -> Iterator[Scores]:
    """Yields the scores of the longest scored prefix of the tokens, in consecutive parts."""
    for node, end in tree.walk(tree.roots[salt], tokens) if salt in tree.roots else ():
        if node.scores is None:
            return
        yield node.scores[: node.length - (node.end - end)]


def keep_scores(last_node: Node, scores: Scores) -> None:
    """Stores scores, which begin at the first token, in each node of the path that they cover whole."""
    for node in takewhile(lambda node: node.scores is None, last_node.ancestry()):
        if node.end <= len(scores):
            node.scores = scores[node.end - node.length : node.end].copy()
