"""Conversations as token ids, run through the real scheduler and cache at the sizes of `tiny`."""

from itertools import count

from warmstate.cache import CacheSpec, Ending, PromptLayout, Signs
from warmstate.cache.tokens import as_ids
from warmstate.replay.replica import Replica
from warmstate.replay.traces import TraceRequest

KV, STATE, BUDGET = 256, 58368, 4 << 20  # 16,000 tokens
ROLE, OPENER = [1, 2, 3], [1, 4, 3, 5, 3]  # the last two of the opener are not in the history


class Traffic:
    def __init__(self, budget=BUDGET, page_size=1):
        self.replica = Replica(CacheSpec(KV, STATE, budget, page_size), "value", None)
        self._fresh = count(100)

    def text(self, length):
        return [next(self._fresh) for _ in range(length)]

    def conversation(self, system=(), tools=False, key="", quotes=False):
        return Conversation(self, system, Signs(tools, bool(system), key, quotes))


class Conversation:
    """As under Qwen3.5's template, a call stays in the history as it was written, and an answer does not."""

    def __init__(self, traffic, system, signs):
        self._traffic, self._signs = traffic, signs
        self._tokens = [*ROLE, *system] if system else []
        self._system_end = len(self._tokens) or None
        self._starts = []
        self._computed = 0

    def send(self, message, ending=Ending.ANSWER):
        """Returns how many tokens of its earlier prompts were computed again."""
        traffic = self._traffic
        self._starts += [len(self._tokens), len(self._tokens) + len(ROLE) + len(message)]
        prompt = [*self._tokens, *ROLE, *message, *OPENER]
        layout = PromptLayout(tuple(self._starts), self._system_end, len(prompt) - 2, signs=self._signs)
        tokens = as_ids(prompt + traffic.text(20))
        request = traffic.replica.run(
            TraceRequest(tokens, tokens, len(prompt), layout, ending=ending), tokens
        )
        redone, self._computed = max(0, self._computed - request.match.restored), len(prompt) - 2
        self._tokens = tokens.tolist() if ending == Ending.CALL else prompt[:-2] + traffic.text(15)
        return redone
