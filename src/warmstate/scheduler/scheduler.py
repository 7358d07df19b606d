"""Continuous batching. There are no prefill and decode phases: each request's computed count catches up."""

from dataclasses import replace

import numpy as np

from warmstate.cache import PrefixCache
from warmstate.plan import Chunk, Draw, Sample, StepPlan, StepResult
from warmstate.scheduler import prewarm
from warmstate.scheduler.disk import DiskTier
from warmstate.scheduler.request import Request
from warmstate.scheduler.waiting import WaitingQueue, urgency

HEADROOM_TOKENS = 32  # admitted along with a prompt, so that its first tokens preempt nobody
MIXED_STEP_DIVISOR = 4  # steps are shorter while someone is waiting for each of their tokens


class Scheduler:
    """Call `schedule` and `commit` in turn. `add` and `finish` may come at any time."""

    def __init__(
        self, cache: PrefixCache, step_tokens: int = 512, max_running: int = 32, disk: DiskTier | None = None
    ) -> None:
        self.cache = cache
        self.disk = disk
        self.running: list[Request] = []
        self.waiting = WaitingQueue(cache)
        self.prewarms = prewarm.PrewarmQueue()
        self._step_tokens, self._max_running = step_tokens, max_running
        self._in_step: list[Request] = []
        self._prewarming: Request | None = None
        self._work_done = 0
        self._last_busy = 0.0
        self._short_of_memory = False

    @property
    def has_requests(self) -> bool:
        return bool(self.running or self.waiting.requests)

    @property
    def has_work(self) -> bool:
        return self.has_requests or bool(self.prewarms or self._prewarming or (self.disk and self.disk.busy))

    def add(self, request: Request) -> None:
        request.arrival = self._work_done
        self.prewarms.discard_overtaken_by(request)
        self.waiting.add(request)

    def finish(self, request: Request, reason: str) -> None:
        """End a request and keep its work. If the worker is using its memory, that happens at the commit."""
        if request.finish_reason is None:
            request.finish_reason = reason
            self._retire_if_finished(request)

    def schedule(self, now: float = 0.0) -> StepPlan:
        plan = StepPlan()
        self.cache.set_time(now)
        if self.disk:
            self.disk.set_time(now)
        if self.has_requests:
            self._last_busy = now
            self._pause_prewarm()
            self._make_room_to_decode()
            self._admit(plan)
            self._fill(plan)
        elif now - self._last_busy >= prewarm.IDLE_SECONDS:
            self._prewarm(plan)
            if self.cache.enabled and not plan.chunks:
                plan.spare_slots = self.cache.memory.add_spare_slot()
        # A request that waits for memory comes before writes that have not begun.
        if self.disk and (plan.chunks or not self.has_requests):
            self.disk.start_store(plan)
        plan.release_extents, plan.release_slots = self.cache.memory.trim(self.cache.spec.budget_bytes)
        return plan

    def commit(self, result: StepResult, now: float = 0.0) -> list[tuple[Request, Sample | None]]:
        """Returns the requests that got a token, or ended without one."""
        stepped, self._in_step = self._in_step, []
        work_before = self._work_done
        updates = []
        for index, request in enumerate(stepped):
            if index in result.failed:
                self._recompute(request, invalidate=result.failed[index] == 0)
                continue
            aborted = request.finish_reason is not None
            self._advance(request, result.samples.get(index), result.errors.get(index))
            if not (aborted or request.prewarm) and (index in result.samples or request.finish_reason):
                updates.append((request, result.samples.get(index)))
            if not request.prewarm:
                self._last_busy = now
        for request in stepped:
            self._retire_if_finished(request)
        self.cache.counts["state_copies"] += result.state_copies
        if self.disk:
            self.disk.record_step(self._work_done - work_before, result.seconds)
            for transfer in result.transfers:
                self._short_of_memory = False
                if loaded := self.disk.finish(transfer):
                    self._retire_if_finished(loaded)
        return updates

    def clear(self, salt_prefix: str = "") -> None:
        self._pause_prewarm()
        self.prewarms.clear(salt_prefix)
        self.cache.clear(salt_prefix)

    def wind_down(self) -> None:
        """No more idle work, and no more delay before writes."""
        self._pause_prewarm()
        self.prewarms.clear("")
        if self.disk:
            self.disk.flushing = True

    def _make_room_to_decode(self) -> None:
        for request in list(self.running):
            while request.lease and not self.cache.reserve(request.lease, len(request.tokens)):
                victim = next(other for other in reversed(self.running) if not other.loading)
                if victim is request and self._transfers_hold_memory():
                    break
                self._preempt(victim)

    def _transfers_hold_memory(self) -> bool:
        return bool(self.disk and (self.disk.storing or self.disk.loading))

    def _admit(self, plan: StepPlan) -> None:
        if len(self.running) >= self._max_running or (self._short_of_memory and self.running):
            return
        for request in self.waiting.candidates(self.running):
            request.lease = self.cache.acquire(
                request.tokens,
                request.salt,
                request.layout,
                headroom=min(HEADROOM_TOKENS, request.max_tokens - request.generated),
                resumed_prompt_length=request.prompt_length if request.match else None,
            )
            self._short_of_memory = request.lease is None
            if request.lease is None:
                return  # nobody overtakes it, or a large request might never fit
            self.waiting.requests.remove(request)
            self.running.append(request)
            request.match = request.match or request.lease.match
            if self.disk:
                self.disk.start_load(request, plan)
            if not request.generated and request.lease.computed < request.match.restored:
                request.match = replace(
                    request.match, restored=request.lease.computed, checkpoint_evicted=True
                )
            if len(self.running) >= self._max_running:
                return

    def _fill(self, plan: StepPlan) -> None:
        page_size = self.cache.spec.page_size
        ready = [
            request
            for request in self.running
            if request.lease
            and not request.loading
            and len(request.lease.pages) * page_size >= len(request.tokens)
        ]
        decoding = [request for request in ready if request.generated and request.remaining == 1]
        for request in decoding:
            self._add_chunk(plan, request, 1)
        budget = max(1, self._step_tokens // MIXED_STEP_DIVISOR) if decoding else self._step_tokens
        for request in sorted((r for r in ready if r not in decoding), key=lambda r: urgency(r, r.remaining)):
            if budget > 0:
                budget -= self._add_chunk(plan, request, budget)

    def _add_chunk(self, plan: StepPlan, request: Request, limit: int) -> int:
        lease, ids, page_size = request.lease, request.tokens.ids, self.cache.spec.page_size
        assert lease is not None
        start, stop = lease.computed, min(len(ids), lease.computed + limit)
        if stop < len(ids) and stop - stop % page_size > start:
            stop -= stop % page_size  # so that an abort here can still save
        draw = None
        if stop == len(ids) and request.max_tokens:
            history = ids if request.sampling.needs_history else None
            draw = Draw(request.sampling, request.prompt_length, history, request.allowed)
        spans = self.cache.prepare(lease, stop)
        plan.chunks.append(Chunk(ids[start:stop], lease.pages[: -(-stop // page_size)], spans, draw))
        self._in_step.append(request)
        return stop - start

    def _advance(self, request: Request, sample: Sample | None, error: str | None) -> None:
        lease = request.lease
        assert lease is not None
        before = lease.computed
        self.cache.commit(lease)
        done = lease.computed - before
        self._work_done += done
        request.computed_tokens += done
        self.cache.counts["prewarm_computed_tokens" if request.prewarm else "computed_tokens"] += done
        if request.finish_reason:
            return
        if error:
            request.finish_reason, request.error = "error", error
        elif sample:
            request.tokens.extend([sample.token])
            if sample.token in request.stop_tokens:
                request.finish_reason = "stop"
            elif request.generated >= request.max_tokens or len(request.tokens) > self.cache.spec.max_tokens:
                request.finish_reason = "length"
        elif not request.remaining:
            request.finish_reason = "length"

    def _retire_if_finished(self, request: Request) -> None:
        if request.finish_reason is None or request.loading or request in self._in_step:
            return
        if request.lease:
            self._release(request, finished=request.finish_reason != "abort")
            self._short_of_memory = False
        elif request in self.waiting.requests:
            self.waiting.requests.remove(request)
        if request.prewarm:
            self.prewarms.discard(request)

    def _preempt(self, request: Request) -> None:
        self._release(request, finished=False)
        self.waiting.add(request)
        self.cache.counts["preemptions"] += 1
        self._short_of_memory = True

    def _recompute(self, request: Request, invalidate: bool) -> None:
        """A restore failed. The KV hit goes with it, since KV is no use without its state."""
        assert request.lease is not None
        self.cache.fail(request.lease, invalidate)
        self._detach(request)
        if not request.prewarm:
            self.waiting.add(request)

    def _release(self, request: Request, finished: bool) -> None:
        assert request.lease is not None
        self.cache.release(request.lease, finished)
        self._detach(request)

    def _detach(self, request: Request) -> None:
        request.lease = None
        if request.prewarm:
            self._prewarming = None
        else:
            self.running.remove(request)

    def _prewarm(self, plan: StepPlan) -> None:
        while self._prewarming is None and self.prewarms:
            job = self.prewarms.newest()
            restored = self.cache.peek(np.append(job.tokens.ids, 0), job.salt).restored
            if len(job.tokens) - restored >= prewarm.MIN_TOKENS + self.cache.spec.page_size - 1:
                job.lease = self.cache.acquire(job.tokens, job.salt, job.layout, prewarm=True)
            if job.lease:
                self._prewarming = job
            else:
                self.prewarms.discard(job)
        if self._prewarming:
            self._add_chunk(plan, self._prewarming, min(prewarm.STEP_TOKENS, self._step_tokens))

    def _pause_prewarm(self) -> None:
        if self._prewarming:
            self._release(self._prewarming, finished=False)
