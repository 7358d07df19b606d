"""A rig drives the real scheduler and cache, one step at a time, on the fake executor."""

from itertools import count

from tests.support.scheduling.fake_executor import FakeExecutor, run_to_end
from warmstate.cache import CacheSpec, PrefixCache, PromptLayout
from warmstate.cache.tokens import as_ids
from warmstate.core.request import Request
from warmstate.core.scheduler.scheduler import Scheduler

KV, STATE = 10, 8000


class Rig:
    def __init__(self, budget=1 << 25, page_size=1, step_tokens=512, state=STATE, **options):
        self.cache = PrefixCache(CacheSpec(KV, state, budget, page_size))
        self.scheduler, self.executor = (
            Scheduler(self.cache, step_tokens, **options),
            FakeExecutor(self.cache.spec),
        )
        self.now, self._fresh = 0.0, count(100)

    def text(self, length):
        return [next(self._fresh) for _ in range(length)]

    def add(self, tokens, reply=1, salt="", **layout):
        request = Request(as_ids(tokens), reply, salt, PromptLayout(**layout))
        self.scheduler.add(request)
        return request

    def step(self):
        plan = self.scheduler.schedule(self.now)
        self.scheduler.commit(self.executor.run(plan), self.now)
        return plan

    def ask(self, tokens, reply=1, salt="", **layout):
        request = self.add(tokens, reply, salt, **layout)
        run_to_end(self.scheduler, self.executor, self.now)
        return request
