"""A scheduler with its cache and disk index, whose worker takes no time and moves no bytes."""

from functools import cache
from typing import NamedTuple

from warmstate.cache import CacheSpec, PrefixCache
from warmstate.cache.disk.index import DiskIndex
from warmstate.cache.disk.tier import DiskTier
from warmstate.cache.tokens import Ids, as_ids
from warmstate.core.plan import ChunkResult, Sample, StepResult, TransferResult
from warmstate.core.request import Request
from warmstate.core.scheduler.scheduler import Scheduler
from warmstate.replay.traces import TraceRequest

FINGERPRINT = "0" * 32


class Disk(NamedTuple):
    limit_bytes: int
    bytes_per_second: float  # of writes


class Replica:
    def __init__(self, spec: CacheSpec, policy: str, disk: Disk | None) -> None:
        self.cache = PrefixCache(spec, policy=policy)
        self._disk = None
        if disk:
            index = DiskIndex(FINGERPRINT, disk.limit_bytes, ())
            self._disk = DiskTier(self.cache, index, bytes_per_second=disk.bytes_per_second)
        self._scheduler = Scheduler(self.cache, step_tokens=1 << 30, disk=self._disk)
        self._now = 0.0

    def run(self, traced: TraceRequest, tokens: Ids) -> Request:
        prompt, reply = tokens[: traced.input_length], tokens[traced.input_length :]
        request = Request(as_ids(prompt), len(reply), traced.salt, traced.layout)
        self._scheduler.add(request)
        samples = list(map(cache(Sample), reply.tolist()))  # a trace's tokens come in long runs of one id
        while request.finish_reason is None:
            # The whole reply but its last token comes at once, and is then run as one chunk.
            self._step(samples[request.generated : -1] or samples[-1:])
        self._scheduler.record_ending(request, traced.ending)
        return request

    def idle_until(self, seconds: float) -> None:
        """Makes the writes that fall due by then."""
        while self._disk and (due := self._disk.next_write_time()) is not None and due <= seconds:
            self._now = max(self._now, due)
            self._step([])
        self._now = max(self._now, seconds)

    def _step(self, samples: list[Sample]) -> None:
        plan = self._scheduler.schedule(self._now)
        transfers = [TransferResult(transfer.id) for transfer in plan.loads + plan.stores]
        result = StepResult([ChunkResult(samples) for _ in plan.chunks], transfers=transfers)
        self._scheduler.commit(result, self._now)
