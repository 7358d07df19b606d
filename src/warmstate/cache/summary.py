"""What a router needs to know of a cache."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.tokens import PrefixKey

SUMMARY_KEYS = 2048
SUMMARY_VICTIMS = 256


class Summary(NamedTuple):
    keys: list[PrefixKey]  # of the latest checkpoints that are no mere guess
    room: list[float]  # rising numbers of new tokens
    losses: list[float]  # for each, what would be evicted for it, in tokens saved a request

    def loss(self, new_tokens: int) -> float:
        return float(np.interp(new_tokens, self.room, self.losses))


def summary(cache: PrefixCache) -> Summary:
    spec = cache.spec
    newest_first = reversed(cache.table.by_digest.values())
    proven = (each.key for each in newest_first if each.node.mark and not each.node.mark.speculative)
    # A new request needs two slots: one to run in, and one to save to.
    free_bytes = spec.budget_bytes - cache.allocator.used_bytes - 2 * spec.state_bytes
    # Free memory is taken first, at no loss.
    victims = [(0.0, free_bytes), *cache.evictor.next_victims(SUMMARY_VICTIMS)]
    worth_per_byte, sizes = np.array(victims).T
    room = sizes.cumsum() / spec.kv_bytes_per_token
    losses = (worth_per_byte * sizes).cumsum()
    return Summary(list(islice(proven, SUMMARY_KEYS)), room.tolist(), losses.tolist())
