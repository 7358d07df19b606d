"""Looks a prompt up in the tree."""

from dataclasses import dataclass

from warmstate.cache.lease import Match
from warmstate.cache.policy.placement import Kind
from warmstate.cache.policy.reuse import Mark
from warmstate.cache.tokens import Ids
from warmstate.cache.tree import Node, RadixTree


@dataclass(frozen=True)
class MatchResult:
    match: Match
    indices: Ids  # the usable prefix's pages
    last_node: Node
    deepest_mark: Mark | None
    mark_position: int

    @property
    def cache_protected_len(self) -> int:
        return self.last_node.end


def survey(
    tree: RadixTree, tokens: Ids, salt: str, needs_state: bool
) -> tuple[Match, Node | None, Node | None]:
    """Changes nothing. Also gives the node in which the usable prefix ends, and the deepest with a mark."""
    restored = matched = seen = wanted = 0
    usable = marked = None
    last = tree.roots.get(salt)
    if last is None:
        return Match(), None, None
    for last, seen in tree.walk(last, tokens[:-1]):  # noqa: B020 - the last token is always forwarded
        whole = seen == last.end
        if whole and last.mark:
            marked = last
        if last.pages is not None:
            matched = seen
            if whole and last.mark:
                wanted = seen
            if not needs_state or (whole and last.checkpoint):
                restored, usable = seen, last
    exhausted = seen + tree.page_size >= len(tokens)
    diverged = not exhausted and (seen < last.end or bool(last.children))
    at_turn = diverged and seen == last.end and last.mark is not None and last.mark.kind == Kind.TURN
    return Match(restored, matched, seen, diverged, at_turn, wanted > restored), usable, marked


def match_prefix(tree: RadixTree, tokens: Ids, salt: str, needs_state: bool) -> MatchResult:
    """The usable prefix, with its node split so that it can be locked exactly."""
    match, usable, marked = survey(tree, tokens, salt, needs_state)
    last_node = tree.split(usable, match.restored) if usable else tree.root(salt)
    mark, position = (marked.mark, marked.end) if marked else (None, 0)
    return MatchResult(match, last_node.path_pages(), last_node, mark, position)
