"""This prefix cache holds no tensors, so any engine can use it. See docs/reference/cache-library.md."""

from warmstate.cache.accounts import accounts
from warmstate.cache.allocator import CacheSpec
from warmstate.cache.layout import Ending, Keep, PromptLayout, Signs
from warmstate.cache.lease import Lease
from warmstate.cache.policy.placement import Kind, Placement, Proposal
from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.spans import LinearStateCacheOp, Span
from warmstate.cache.tree import Match

__all__ = [
    "CacheSpec",
    "Ending",
    "Keep",
    "Kind",
    "Lease",
    "LinearStateCacheOp",
    "Match",
    "Placement",
    "PrefixCache",
    "PromptLayout",
    "Proposal",
    "Signs",
    "Span",
    "accounts",
]
