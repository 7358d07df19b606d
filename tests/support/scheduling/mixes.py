"""These seeded mixes of agents, chats and other clients run against one simulated cache.

A client is a generator that sends a request, and then yields the seconds until its next one.
"""

import heapq
import random
from itertools import count

from tests.support.scheduling.traffic import Traffic
from warmstate.cache import Ending

SECONDS = 1800  # New clients arrive for this long.


class Mix:
    def __init__(self, seed, budget):
        self.traffic, self.pick = Traffic(budget), random.Random(seed)
        self.waits = []  # An agent computed so many tokens again after each wait throughout which it fitted.
        self._systems = {}
        self._due, self._serials, self._now = [], count(), 0.0

    def run(self, clients):
        """Starts each sort of client so many times, at random moments, and runs them all to their end."""
        for client, times, options in clients:
            for _ in range(times):
                self.start(client(self, **options), self.pick.uniform(0, SECONDS))
        while self._due:
            self._now, _, client = heapq.heappop(self._due)
            self.traffic.replica.idle_until(self._now)
            if (seconds := next(client, None)) is not None:
                self.start(client, seconds)
        return self

    def start(self, client, seconds=0.0):
        heapq.heappush(self._due, (self._now + seconds, next(self._serials), client))

    def text(self, least, most):
        return self.traffic.text(self.pick.randint(least, most))

    def system(self, name):
        if name not in self._systems:
            self._systems[name] = self.text(200, 1200)
        return self._systems[name]


def agent(mix, turns=(3, 30), pace=3, depth=1, parallel=False, ending=Ending.LOOP_ANSWER):
    """An agent does two tasks for its user. In each it reads a little, and then waits for sub-agents."""
    conversation = mix.traffic.conversation(mix.system("agent"), tools=True)
    message = mix.text(1500, 3000)
    for _ in range(2):
        for _ in range(mix.pick.randint(1, 3)):
            conversation.send(message, Ending.CALL)
            message = mix.text(20, 100)
            yield pace
        subs = [sub_agent(mix, turns, pace, depth, ending) for _ in range(3)]
        yield from side_by_side(mix, subs) if parallel else (seconds for sub in subs for seconds in sub)
        has_fitted = mix.traffic.waiting[conversation]
        redone = conversation.send(message, Ending.LOOP_ANSWER)
        mix.waits += [redone] * has_fitted
        yield mix.pick.expovariate(1 / 60)


def sub_agent(mix, turns, pace, depth, ending):
    conversation = mix.traffic.conversation(mix.system(f"sub-agent {mix.pick.randrange(2)}"), tools=True)
    message, length = mix.text(500, 2000), mix.pick.randint(*turns)
    for turn in range(1, length):
        conversation.send(message, Ending.CALL)
        message = mix.text(5, 3000 // length)
        yield pace * mix.pick.uniform(0.5, 1.5)
        if depth > 1 and turn == length // 2:
            yield from sub_agent(mix, turns, pace, depth - 1, ending)
    conversation.send(message, ending, is_last=True)
    yield pace


def side_by_side(mix, clients):
    while clients:
        client = mix.pick.choice(clients)
        if (seconds := next(client, None)) is None:
            clients.remove(client)
        else:
            yield seconds / len(clients)


def chat(mix, side_requests=0, quoted=True, system=None):
    """Side requests, as for a title or a summary, follow the first turn. They may not be seen to quote it."""
    conversation = mix.traffic.conversation(mix.system(system) if system else ())
    message = mix.text(1000, 4500)
    conversation.send(message)
    for task in range(side_requests):
        yield 2
        side = mix.traffic.conversation(() if quoted else mix.system(f"task {task}"), quotes=quoted)
        side.send(mix.traffic.text(len(message)), mix.pick.choice([Ending.ANSWER, Ending.LIMIT]))
    while mix.pick.random() < 0.75:
        yield 5 + mix.pick.expovariate(1 / 40)
        conversation.send(mix.text(20, 300))


def question(mix, system=None):
    mix.traffic.conversation(mix.system(system) if system else ()).send(mix.text(500, 4500))
    yield 0


def extraction(mix, same_system=True):
    """This client forces a tool call only to get JSON, and never sends a result."""
    system = mix.system("extraction") if same_system else mix.text(200, 400)
    mix.traffic.conversation(system, tools=True).send(mix.text(1000, 4000), Ending.CALL, is_last=True)
    yield 0


ANSWERED_AGENTS = {
    "sub-agents of 3 to 30 turns": [(agent, 4, {})],
    "sub-agents of 30 to 100 turns": [(agent, 2, {"turns": (30, 100)}), (question, 30, {})],
    "nested sub-agents": [(agent, 3, {"depth": 2, "turns": (3, 20)})],
    "parallel sub-agents": [(agent, 4, {"parallel": True}), (question, 30, {})],
    "slow sub-agents": [(agent, 2, {"pace": 90}), (question, 30, {})],
}
MIXES = ANSWERED_AGENTS | {
    "sub-agents that end in a call": [(agent, 3, {"ending": Ending.CALL}), (chat, 15, {})],
    "chats with side requests": [(chat, 30, {"side_requests": 4})],
    "side requests that quote nothing": [(chat, 30, {"side_requests": 3, "quoted": False})],
    "chats and one-off questions": [(chat, 30, {"system": "chat"}), (question, 100, {})],
    "chats and unanswered calls": [(chat, 30, {}), (extraction, 100, {})],
    "unanswered calls, all different": [(chat, 30, {}), (extraction, 100, {"same_system": False})],
    "all together": [
        (agent, 2, {}),
        (agent, 1, {"parallel": True, "depth": 2, "turns": (3, 10)}),
        (chat, 15, {"side_requests": 2}),
        (question, 30, {}),
        (extraction, 30, {}),
    ],
}
