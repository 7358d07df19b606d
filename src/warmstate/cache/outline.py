"""An outline is the prefix tree as the status page draws it, without any tokens."""

from typing import Any, NamedTuple

from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.tokens import Ids
from warmstate.cache.tree import Node

MAX_BRANCHES = 200


class TokenPath(NamedTuple):
    salt: str
    tokens: Ids


def outline(cache: PrefixCache, salt_prefix: str, path: TokenPath | None = None) -> dict[str, Any]:
    """Lists the live tree under some salts as unbranched runs, depth first and most recently used first.

    Runs past the limit are only counted. One that `path` passes through is always listed, and says where the
    path leaves it.
    """
    tops = [child for root in cache.tree.roots_under(salt_prefix) for child in _live_children(root)]
    last_uses = _last_uses(tops, cache.reuse.now)
    reached: dict[Node, int] = {}
    if path and path.salt in cache.tree.roots:
        reached = dict(cache.tree.walk(cache.tree.roots[path.salt], path.tokens))
    pending = [(top, 0) for top in sorted(tops, key=last_uses.__getitem__)]
    branches: list[dict[str, Any]] = []
    hidden = 0
    while pending:
        node, depth = pending.pop()
        is_listed = len(branches) < MAX_BRANCHES or node in reached
        branch: dict[str, Any] = {"depth": depth, "start": node.end - node.length, "checkpoints": []}
        while True:
            if node.checkpoint and node.record and cache.spec.needs_checkpoints:
                kind = {"kind": node.record.kind.name.lower(), "opportunistic": node.record.is_opportunistic}
                branch["checkpoints"].append({"position": node.end, **kind})
            if node.prewarmed:
                branch.setdefault("prewarmed_from", node.end - node.length)
            if node in reached:
                branch["path_end"] = reached[node]
            children = _live_children(node)
            if len(children) != 1:
                break
            node = children[0]
        if is_listed:
            branches.append(branch | {"end": node.end})
        else:
            hidden += 1
        pending += [(child, depth + 1) for child in sorted(children, key=last_uses.__getitem__)]
    return {"tree": branches, "hidden_branches": hidden}


def _last_uses(tops: list[Node], now: int) -> dict[Node, int]:
    """Returns when each live node, or any below it, was last used."""
    nodes = list(tops)
    for node in nodes:  # The list grows as it is read, so parents come before their children.
        nodes += _live_children(node)
    last_uses: dict[Node, int] = {}
    for node in reversed(nodes):
        own = now if node.lock_ref else node.record.last_used if node.record else 0
        last_uses[node] = max([own, *(last_uses[child] for child in _live_children(node))])
    return last_uses


def _live_children(node: Node) -> list[Node]:
    return [child for child in node.children.values() if child.pages is not None]
