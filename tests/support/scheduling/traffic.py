"""These conversations of token ids run through the real scheduler and cache, at the sizes of `tiny`."""

from itertools import count

from warmstate.cache import CacheSpec, Ending, PromptLayout, Signs
from warmstate.cache.tokens import as_ids
from warmstate.core.request import Request
from warmstate.replay.run import SimulatedReplica

KV, STATE, BUDGET = 256, 58368, 4 << 20  # The budget holds 16,000 tokens.
ROLE, OPENER = [1, 2, 3], [1, 4, 3, 5, 3]  # The history leaves out the opener's last two tokens.


class Traffic:
    def __init__(self, budget=BUDGET):
        self.replica = SimulatedReplica(CacheSpec(KV, STATE, budget))
        self._fresh = count(100)

    def text(self, length):
        return [next(self._fresh) for _ in range(length)]

    def conversation(self, system=(), tools=False, key="", quotes=False):
        return Conversation(self, system, Signs(tools, bool(system), key, quotes))


class Conversation:
    """A call stays in the history as it was written and an answer does not, as in Qwen3.5's template."""

    def __init__(self, traffic, system, features):
        self._traffic, self._features = traffic, features
        self._tokens = [*ROLE, *system] if system else []
        self._system_end = len(self._tokens) or None
        self._starts = []
        self._computed = 0

    def send(self, message, finish_type=Ending.ANSWER):
        """Returns how many tokens of its earlier prompts were computed again."""
        traffic = self._traffic
        self._starts += [len(self._tokens), len(self._tokens) + len(ROLE) + len(message)]
        prompt, reply = [*self._tokens, *ROLE, *message, *OPENER], traffic.text(20)
        layout = PromptLayout(tuple(self._starts), self._system_end, len(prompt) - 2, signs=self._features)
        request = Request(as_ids(prompt), len(reply), layout=layout)
        match = traffic.replica.run(request, as_ids(reply), finish_type)
        redone, self._computed = max(0, self._computed - match.restored), len(prompt) - 2
        self._tokens = prompt + reply if finish_type == Ending.CALL else prompt[:-2] + traffic.text(15)
        return redone
