"""Keeps prompts' scores in the tree, for as long as their KV is there.

A node has the scores of all its tokens, or none. It has them only if every node above it does.
"""

from collections.abc import Iterator
from itertools import takewhile

from warmstate.cache.tokens import Ids
from warmstate.cache.tree import Node, RadixTree
from warmstate.core.scores import Scores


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
