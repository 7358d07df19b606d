"""The prefix tree as the status page draws it. It holds no tokens."""

from typing import Any

from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.tree import Node

MAX_BRANCHES = 200


def outline(cache: PrefixCache, salt_prefix: str) -> list[dict[str, Any]]:
    """The live tree under some salts as unbranched runs, in depth-first order."""
    roots = [root for salt, root in cache.tree.roots.items() if salt.startswith(salt_prefix)]
    pending = [(child, 0) for root in roots for child in _live_children(root)]
    branches: list[dict[str, Any]] = []
    while pending and len(branches) < MAX_BRANCHES:
        node, depth = pending.pop()
        start = node.end - node.length
        checkpoints = []
        while True:
            if node.checkpoint and node.mark and cache.spec.state_bytes:
                checkpoints.append({"position": node.end, "kind": node.mark.kind.name.lower()})
            children = _live_children(node)
            if len(children) != 1:
                break
            node = children[0]
        branches.append({"depth": depth, "start": start, "end": node.end, "checkpoints": checkpoints})
        pending += [(child, depth + 1) for child in children]
    return branches


def _live_children(node: Node) -> list[Node]:
    return [child for child in node.children.values() if child.pages is not None]
