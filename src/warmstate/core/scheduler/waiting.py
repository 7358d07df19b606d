"""Orders the waiting requests: cached work goes first, and a prefix that several share is computed once."""

from collections.abc import Iterator

from warmstate.cache import Kind, PrefixCache
from warmstate.cache.scores import cached_scores
from warmstate.cache.tokens import common_length
from warmstate.core.request import Request

WINDOW = 32  # So many of the oldest requests compete for admission.
MIN_SHARED_TOKENS = 9  # Fewer shared tokens are not worth a step of waiting.


def urgency(request: Request, uncached_tokens: int) -> int:
    """Returns a priority, lowest first. Tokens computed for others lower it, so that nothing starves."""
    return request.arrival + request.computed_tokens + uncached_tokens


def prefill_order(requests: list[Request], step_tokens: int) -> list[Request]:
    """Sorts by urgency, but prompts that can end in half of the step go first, ahead of any long one."""
    short, others = [], []
    room = step_tokens // 2
    for request in sorted(requests, key=lambda request: urgency(request, request.remaining)):
        if request.remaining <= room:
            room -= request.remaining
            short.append(request)
        else:
            others.append(request)
    return short + others


class WaitingQueue:
    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self.requests: list[Request] = []

    def add(self, request: Request) -> None:
        self.requests.append(request)
        self.requests.sort(key=lambda request: request.arrival)

    def candidates(self, running: list[Request]) -> Iterator[Request]:
        """Yields requests in order of admission, except those whose prefix one of `running` will compute."""
        ready = [request for request in self.requests if not _leader_is_working(request)][:WINDOW]
        restored = {request: self._restorable(request) for request in ready}
        for request in sorted(ready, key=lambda r: urgency(r, len(r.tokens) - restored[r])):
            if not (
                self._cache.enabled
                and request.uses_cache
                and self._follow(request, restored[request], running)
            ):
                yield request

    def _restorable(self, request: Request) -> int:
        if not request.uses_cache:
            return 0
        tokens = request.tokens.ids
        if request.needs_scores:
            scored = sum(map(len, cached_scores(self._cache.tree, tokens, request.salt)))
            tokens = tokens[: max(scored, request.scored)]
        return self._cache.restorable(tokens, request.salt)

    def _follow(self, request: Request, restored: int, running: list[Request]) -> bool:
        request.leader = None
        best = restored + MIN_SHARED_TOKENS - 1
        for other in running:
            if not other.uses_cache or (request.needs_scores and other.scores is None):
                continue
            if other.lease and other.salt == request.salt and other.lease.computed < other.prompt_length:
                shared = common_length(request.tokens.ids[:-1], other.tokens.ids)
                shared -= shared % self._cache.spec.page_size
                if shared > max(best, other.lease.computed):
                    best, request.leader = shared, (other, shared)
        if request.leader and (lease := request.leader[0].lease):
            # A scored request runs the last shared token itself, for the logits after it.
            self._cache.propose(lease, best - 1 if request.needs_scores else best, Kind.BRANCH)
        return request.leader is not None


def _leader_is_working(request: Request) -> bool:
    if request.leader is None:
        return False
    leader, position = request.leader
    return leader.lease is not None and leader.lease.computed < position
