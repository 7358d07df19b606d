"""Which replica gets a request. `serve` and `replay` share this code."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from warmstate.cache import PromptLayout
from warmstate.cache.summary import Summary
from warmstate.cache.tokens import Ids, KeyIndex, PrefixHasher, PrefixKey, anchors

REQUEST_TOKENS = 64  # what any request weighs, for its reply
HALF_LIFE_REQUESTS = 16  # of each replica: how long finished work still counts as load
FREE_LOAD = 1.25  # times the mean; only load above this weighs against a hit
LOAD_WEIGHT = 0.2  # tokens of hit given up for each token of excess load
REPORTS_REMEMBERED = 3  # a choice is trusted for so many of the replica's reports after its request ended
TEXT_GAIN = 0.5  # of tokens that a replica was sent, against tokens that it reports a checkpoint for
EVICTION_REQUESTS = 32  # for so many requests, what a prompt would evict counts as missed
MAX_TEXT_ANCHORS = 1 << 18


class Router:
    """Keeps each replica's load. As it stands, it is round-robin."""

    def __init__(self, capacity: float = math.inf) -> None:
        """`capacity` is the number of requests that fill a replica."""
        self._capacity = capacity
        self._turn = count()
        self._history: dict[str, float] = {}
        self._in_flight: dict[str, tuple[str, int]] = {}

    def choose(
        self, request: str, tokens: Ids, salt: str, layout: PromptLayout, replicas: Sequence[str]
    ) -> str:
        return replicas[next(self._turn) % len(replicas)]

    def finished(self, request: str) -> None:
        self._in_flight.pop(request, None)

    def report(self, replica: str, summary: Summary) -> None:
        """What a replica holds."""

    def _balance(self, request: str, length: int, hits: dict[str, int], gains: dict[str, float]) -> str:
        """The replica with room and the most gain, less its excess load. Among equals, the least loaded."""
        requests = Counter(replica for replica, _ in self._in_flight.values())
        with_room = [replica for replica in gains if requests[replica] < self._capacity] or list(gains)
        loads = {replica: self._history.get(replica, 0.0) for replica in gains}
        for replica, work in self._in_flight.values():
            if replica in loads:
                loads[replica] += work
        free = FREE_LOAD * sum(loads.values()) / len(loads)
        chosen = min(with_room, key=lambda r: (LOAD_WEIGHT * max(0.0, loads[r] - free) - gains[r], loads[r]))
        fade, work = (
            0.5 ** (1 / (HALF_LIFE_REQUESTS * len(loads))),
            length - hits.get(chosen, 0) + REQUEST_TOKENS,
        )
        self._history = {replica: fade * self._history.get(replica, 0.0) for replica in loads}
        self._history[chosen] += work
        self._in_flight[request] = (chosen, work)
        return chosen


class SentText:
    """Which replica was last sent each prefix, whether or not it can restore it."""

    def __init__(self) -> None:
        self._last: OrderedDict[bytes, str] = OrderedDict()

    def lengths(self, keys: list[PrefixKey]) -> dict[str, int]:
        return {self._last[key.digest]: key.length for key in keys if key.digest in self._last}

    def add(self, keys: list[PrefixKey], replica: str) -> None:
        for key in keys:
            self._last[key.digest] = replica
            self._last.move_to_end(key.digest)
        while len(self._last) > MAX_TEXT_ANCHORS:
            self._last.popitem(last=False)


class TextRouter(Router):
    """For comparison: to whoever was sent the longest prefix."""

    def __init__(self) -> None:
        super().__init__()
        self._sent = SentText()

    def choose(
        self, request: str, tokens: Ids, salt: str, layout: PromptLayout, replicas: Sequence[str]
    ) -> str:
        keys = [key for key, _ in anchors(salt, tokens)]
        hits = self._sent.lengths(keys)
        chosen = self._balance(
            request, len(tokens), hits, {replica: hits.get(replica, 0) for replica in replicas}
        )
        self._sent.add(keys, chosen)
        return chosen


@dataclass
class _Choice:
    replica: str
    keys: list[PrefixKey]
    reports_left: int = REPORTS_REMEMBERED


class CheckpointRouter(Router):
    """To the deepest checkpoint that a replica reported, or is about to have."""

    def __init__(self, capacity: float = math.inf) -> None:
        super().__init__(capacity)
        self._index = KeyIndex()
        self._holders: dict[PrefixKey, Counter[str]] = {}
        self._reported: dict[str, Summary] = {}
        self._choices: dict[str, _Choice] = {}
        self._uses: Counter[PrefixKey] = Counter()
        self._sent = SentText()

    def choose(
        self, request: str, tokens: Ids, salt: str, layout: PromptLayout, replicas: Sequence[str]
    ) -> str:
        self._forget_all_but(replicas)
        keys = self._index.prefixes_of(salt, tokens[:-1])
        self._uses.update(keys[-1:])
        hits, gains = {}, dict.fromkeys(replicas, 0.0)
        gain, reached = 0.0, 0
        for key in keys:
            # A prefix that many prompts branch from is worth computing again elsewhere: all of them gain.
            gain, reached = gain + (key.length - reached) / max(1, self._uses[key]), key.length
            for replica in self._holders[key]:
                hits[replica], gains[replica] = key.length, gain
        text = [key for key, _ in anchors(salt, tokens)]
        sent = self._sent.lengths(text)
        for replica in replicas:
            # Beyond all checkpoints, text still counts: its replica may have a speculative one, and only
            # there can the cache see a branch point, or learn that an evicted conversation came back.
            gains[replica] += TEXT_GAIN * max(0, sent.get(replica, 0) - reached)
            if summary := self._reported.get(replica):
                gains[replica] -= EVICTION_REQUESTS * summary.loss(len(tokens) - hits.get(replica, 0))
        chosen = self._balance(request, len(tokens), hits, gains)
        self._sent.add(text, chosen)

        hasher, last = PrefixHasher(salt), len(tokens) - 1
        expected = {layout.system_end, last if layout.next_turn is None else min(layout.next_turn, last)}
        self._drop_choice(request)  # if it is being routed again
        self._choices[request] = choice = _Choice(
            chosen, [hasher.key(tokens, n) for n in sorted(filter(None, expected))]
        )
        self._count(chosen, choice.keys, +1)
        return chosen

    def report(self, replica: str, summary: Summary) -> None:
        old, new = set(self._reported[replica].keys if replica in self._reported else ()), set(summary.keys)
        self._reported[replica] = summary
        self._count(replica, new - old, +1)
        self._count(replica, old - new, -1)
        for request, choice in list(self._choices.items()):
            if choice.replica == replica and request not in self._in_flight:
                choice.reports_left -= 1
                if not choice.reports_left:
                    self._drop_choice(request)

    def _forget_all_but(self, replicas: Sequence[str]) -> None:
        alive = set(replicas)
        for replica in self._reported.keys() - alive:
            self._count(replica, self._reported.pop(replica).keys, -1)
        for request in [request for request, choice in self._choices.items() if choice.replica not in alive]:
            self._drop_choice(request)
            self.finished(request)

    def _drop_choice(self, request: str) -> None:
        if choice := self._choices.pop(request, None):
            self._count(choice.replica, choice.keys, -1)

    def _count(self, replica: str, keys: Iterable[PrefixKey], change: int) -> None:
        for key in keys:
            holders = self._holders.setdefault(key, Counter())
            holders[replica] += change
            self._index.add(key)
            if not holders[replica]:
                del holders[replica]
            if not holders:
                del self._holders[key], self._uses[key]
                self._index.discard(key)


ROUTERS: dict[str, Callable[[], Router]] = {
    "checkpoint": CheckpointRouter,
    "text": TextRouter,
    "round-robin": Router,
}
