"""A router chooses the replica for each request. `serve` and `replay` share this code."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from warmstate.cache.summary import Summary
from warmstate.cache.tokens import KeyIndex, PrefixHasher, PrefixKey, anchors
from warmstate.core.request import Request

REQUEST_TOKENS = 64  # Every request adds this much load, for its reply.
HALF_LIFE_REQUESTS = 16  # Past work fades from the load by half in this many requests per replica.
FREE_LOAD = 1.25  # Only load above this multiple of the mean weighs against a hit.
LOAD_WEIGHT = 0.2  # So many tokens of a hit are given up for each token of excess load.
REPORTS_REMEMBERED = 3  # After a request ends, its checkpoints are assumed to exist for this many reports.
TEXT_GAIN = 0.5  # A token that a replica was merely sent counts this much, against 1 under a checkpoint.
EVICTION_REQUESTS = 32  # What a prompt would evict counts as missed for this many requests.
MAX_SENT_ANCHORS = 1 << 18


class Router:
    """The base router is round-robin. It also keeps the loads and the sent text that the others go by."""

    def __init__(self, capacity: float = math.inf) -> None:
        self._capacity = capacity  # So many requests fill a replica.
        self._turn = count()
        self._history: dict[str, float] = {}
        self._in_flight: dict[str, tuple[str, int]] = {}
        self._last_sent: OrderedDict[bytes, str] = OrderedDict()  # This maps an anchor's digest to a replica.

    def choose(self, call_id: str, request: Request, replicas: Sequence[str]) -> str:
        return replicas[next(self._turn) % len(replicas)]

    def finished(self, call_id: str) -> None:
        self._in_flight.pop(call_id, None)

    def report(self, replica: str, summary: Summary) -> None:
        """Tells the router what a replica's cache holds now."""

    def _sent_lengths(self, text: list[PrefixKey]) -> dict[str, int]:
        """Returns the longest prefix that each replica was the last to be sent, restorable or not."""
        return {self._last_sent[key.digest]: key.length for key in text if key.digest in self._last_sent}

    def _note_sent(self, text: list[PrefixKey], replica: str) -> None:
        # A long prompt has hundreds of anchors, and cachetools takes several times as long for each.
        for key in text:
            self._last_sent[key.digest] = replica
            self._last_sent.move_to_end(key.digest)
        while len(self._last_sent) > MAX_SENT_ANCHORS:
            self._last_sent.popitem(last=False)

    def _balance(self, call_id: str, length: int, hits: dict[str, int], gains: dict[str, float]) -> str:
        """Picks the replica with room and the most gain, less its excess load. Ties go to the least load."""
        requests = Counter(replica for replica, _ in self._in_flight.values())
        with_room = [replica for replica in gains if requests[replica] < self._capacity] or list(gains)
        loads = {replica: self._history.get(replica, 0.0) for replica in gains}
        for replica, work in self._in_flight.values():
            if replica in loads:
                loads[replica] += work
        free = FREE_LOAD * sum(loads.values()) / len(loads)
        chosen = min(with_room, key=lambda r: (LOAD_WEIGHT * max(0.0, loads[r] - free) - gains[r], loads[r]))
        fade = 0.5 ** (1 / (HALF_LIFE_REQUESTS * len(loads)))
        work = length - hits.get(chosen, 0) + REQUEST_TOKENS
        self._history = {replica: fade * self._history.get(replica, 0.0) for replica in loads}
        self._history[chosen] += work
        self._in_flight[call_id] = (chosen, work)
        return chosen


class TextRouter(Router):
    """This baseline for replays prefers the replica that was sent the longest prefix of the prompt."""

    def choose(self, call_id: str, request: Request, replicas: Sequence[str]) -> str:
        text = [key for key, _ in anchors(request.salt, request.prompt)]
        hits = self._sent_lengths(text)
        gains = {replica: float(hits.get(replica, 0)) for replica in replicas}
        chosen = self._balance(call_id, request.prompt_length, hits, gains)
        self._note_sent(text, chosen)
        return chosen


@dataclass
class _Choice:
    replica: str
    keys: list[PrefixKey]  # The replica is expected to save these checkpoints.
    reports_left: int = REPORTS_REMEMBERED


class CheckpointRouter(Router):
    """This router prefers the replica with the deepest checkpoint, whether reported or about to be saved."""

    def __init__(self, capacity: float = math.inf) -> None:
        super().__init__(capacity)
        self._index = KeyIndex()
        self._holders: dict[PrefixKey, Counter[str]] = {}
        self._reported: dict[str, Summary] = {}
        self._choices: dict[str, _Choice] = {}
        self._uses: Counter[PrefixKey] = Counter()

    def choose(self, call_id: str, request: Request, replicas: Sequence[str]) -> str:
        self._forget_all_but(replicas)
        tokens, layout = request.prompt, request.layout
        keys = self._index.prefixes_of(request.salt, tokens[:-1])
        self._uses.update(keys[-1:])
        hits, gains = {}, dict.fromkeys(replicas, 0.0)
        gain, reached = 0.0, 0
        for key in keys:
            # A prefix that many prompts branch from counts less, since all of them gain from a second copy.
            gain, reached = gain + (key.length - reached) / max(1, self._uses[key]), key.length
            for replica in self._holders[key]:
                hits[replica], gains[replica] = key.length, gain
        text = [key for key, _ in anchors(request.salt, tokens)]
        sent = self._sent_lengths(text)
        for replica in replicas:
            # Text beyond all reported checkpoints still counts. Its replica may have an opportunistic one,
            # and only that cache can see a branch point, or learn that an evicted conversation went on.
            gains[replica] += TEXT_GAIN * max(0, sent.get(replica, 0) - reached)
            if summary := self._reported.get(replica):
                gains[replica] -= EVICTION_REQUESTS * summary.loss(len(tokens) - hits.get(replica, 0))
        chosen = self._balance(call_id, len(tokens), hits, gains)
        self._note_sent(text, chosen)

        hasher = PrefixHasher(request.salt)
        positions = sorted(filter(None, {layout.system_end, layout.turn_position(len(tokens))}))
        self._drop_choice(call_id)  # The call may have been routed before.
        self._choices[call_id] = _Choice(chosen, [hasher.key(tokens, position) for position in positions])
        self._count(chosen, self._choices[call_id].keys, +1)
        return chosen

    def report(self, replica: str, summary: Summary) -> None:
        old, new = set(self._reported[replica].keys if replica in self._reported else ()), set(summary.keys)
        self._reported[replica] = summary
        self._count(replica, new - old, +1)
        self._count(replica, old - new, -1)
        for call_id, choice in list(self._choices.items()):
            if choice.replica == replica and call_id not in self._in_flight:
                choice.reports_left -= 1
                if not choice.reports_left:
                    self._drop_choice(call_id)

    def _forget_all_but(self, replicas: Sequence[str]) -> None:
        alive = set(replicas)
        for replica in self._reported.keys() - alive:
            self._count(replica, self._reported.pop(replica).keys, -1)
        for call_id in [call_id for call_id, choice in self._choices.items() if choice.replica not in alive]:
            self._drop_choice(call_id)
            self.finished(call_id)

    def _drop_choice(self, call_id: str) -> None:
        if choice := self._choices.pop(call_id, None):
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


ROUTERS: dict[str, type[Router]] = {"checkpoint": CheckpointRouter, "text": TextRouter, "round-robin": Router}
