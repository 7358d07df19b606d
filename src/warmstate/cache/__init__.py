"""A prefix cache for hybrid models that holds no tensors. See docs/library.md."""

from warmstate.cache.accounts import accounts
from warmstate.cache.allocator import CacheSpec
from warmstate.cache.lease import Lease, Match
from warmstate.cache.policy.placement import Keep, Kind, Placement, PromptLayout, Proposal
from warmstate.cache.policy.signs import Ending, Signs
from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.spans import LinearStateCacheOp, Span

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
