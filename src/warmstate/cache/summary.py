"""A summary tells the router what a replica's cache holds, and what a new prompt would evict from it."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.tokens import PrefixKey

SUMMARY_KEYS = 2048
SUMMARY_VICTIMS = 256


class Summary(NamedTuple):
    keys: list[PrefixKey]  # These name the latest checkpoints that are not opportunistic.
    room: list[float]  # These are rising numbers of new tokens.
    losses: list[float]  # Making that much room would evict entries that save so many tokens per request.

    def loss(self, new_tokens: int) -> float:
        return float(np.interp(new_tokens, self.room, self.losses))


def summary(cache: PrefixCache) -> Summary:
    spec = cache.spec
    newest_first = reversed(cache.table.by_digest.values())
    keys = (each.key for each in newest_first if each.node.record and not each.node.record.is_opportunistic)
    # A new request needs two states: one to run in, and one to save.
    free_bytes = spec.budget_bytes - cache.allocator.used_bytes - spec.bytes_of(0, states=2)
    # Free memory is taken first, at no loss.
    victims = [(0.0, free_bytes), *cache.evictor.next_victims(SUMMARY_VICTIMS)]
    scores, sizes = np.array(victims).T
    room = sizes.cumsum() / spec.kv_bytes_per_token
    return Summary(list(islice(keys, SUMMARY_KEYS)), room.tolist(), (scores * sizes).cumsum().tolist())
