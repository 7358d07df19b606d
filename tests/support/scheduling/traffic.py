"""These conversations of token ids run through the real scheduler and cache, at the sizes of `tiny`."""

from itertools import count

from warmstate.cache import CacheSpec, Ending, PromptLayout, Signs
from warmstate.cache.tokens import as_ids
from warmstate.core.request import Request
from warmstate.replay.run import SimulatedReplica

KV, STATE, BUDGET = 256, 58368, 4 << 20  # The budget holds 16,000 tokens.
SLACK = 48  # Memory is taken in whole extents, and some of it ahead of a reply.
ROLE, OPENER = [1, 2, 3], [1, 4, 3, 5, 3]  # The history leaves out the opener's last two tokens.


class Traffic:
    def __init__(self, budget=BUDGET):
        self.replica = SimulatedReplica(CacheSpec(KV, STATE, budget))
        self.reusable = self.redone = 0  # These count the tokens of earlier prompts, in all conversations.
        self.waiting = {}  # This tells, for each conversation that awaits a result, whether it has fitted.
        self._fresh = count(100)

    def text(self, length):
        return [next(self._fresh) for _ in range(length)]

    def conversation(self, system=(), tools=False, key="", quotes=False, reasons=False):
        return Conversation(self, system, Signs(tools, bool(system), key, quotes), reasons)

    def check_fit(self, running):
        """An oracle would keep what awaits a result, with two states each, beside a request with three."""
        conversations = [running, *self.waiting]
        tokens = sum(map(len, {each.system for each in conversations}))
        tokens += sum(len(each.tokens) - len(each.system) + SLACK for each in conversations)
        spec = self.replica.cache.spec
        if spec.bytes_of(tokens, 2 * len(conversations) + 1) > spec.budget_bytes:
            self.waiting = dict.fromkeys(self.waiting, False)


class Conversation:
    """A call stays in the history as it was written and an answer does not, as in Qwen3.5's template.

    A conversation that `reasons` is one tool loop, whose calls come back without their reasoning. A user's
    message would resume at the loop's start.
    """

    def __init__(self, traffic, system, features, reasons):
        self._traffic, self._features, self._reasons = traffic, features, reasons
        self.tokens = [*ROLE, *system] if system else []
        self.system = tuple(self.tokens)
        self._starts = []
        self._computed = 0

    def send(self, message, finish_type=Ending.ANSWER, is_last=False, reply=None):
        """Returns how many tokens of its earlier prompts were computed again. A last call gets no result."""
        traffic = self._traffic
        self._starts += [len(self.tokens), len(self.tokens) + len(ROLE) + len(message)]
        prompt, reply = [*self.tokens, *ROLE, *message, *OPENER], reply or traffic.text(20)
        next_turn = self._starts[1 if self._reasons else -1] + len(OPENER) - 2
        layout = PromptLayout(tuple(self._starts), len(self.system) or None, next_turn, signs=self._features)
        request = Request(as_ids(prompt), len(reply), layout=layout)
        match = traffic.replica.run(request, as_ids(reply), finish_type)
        redone = max(0, self._computed - match.restored)
        traffic.reusable += self._computed
        traffic.redone += redone
        self._computed = len(prompt) - 2
        if finish_type != Ending.CALL:
            self.tokens = prompt[:-2] + traffic.text(15)
        else:
            self.tokens = prompt[:-1] + traffic.text(15) if self._reasons else prompt + reply
        traffic.waiting.pop(self, None)
        traffic.check_fit(self)
        if finish_type == Ending.CALL and not is_last:
            traffic.waiting[self] = True
        return redone
