"""Batches continuously. There are no prefill and decode phases: each request catches up with its tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from warmstate.cache import Ending, Kind, Lease, PrefixCache
from warmstate.cache.allocator import Units
from warmstate.cache.disk.tier import DiskTier
from warmstate.cache.scores import cached_scores, keep_scores
from warmstate.core.plan import ChunkResult, ExecutorLimits, Sample, StepPlan, StepResult
from warmstate.core.request import Request
from warmstate.core.scheduler import prewarm
from warmstate.core.scheduler.chunks import make_chunk, make_verification, next_images
from warmstate.core.scheduler.pacing import Pacing
from warmstate.core.scheduler.waiting import WaitingQueue, prefill_order
from warmstate.core.speculative.drafter import Drafter
from warmstate.core.speculative.speculation import Speculation

# A prompt is admitted with so many spare tokens, so that its reply preempts nobody at once.
HEADROOM_TOKENS = 32
# An unchanged queue is tried only once in so many steps, since each try looks its prompts up.
RETRY_STEPS = 4


class Progress(NamedTuple):
    """A request got tokens, or ended, or both."""

    request: Request
    samples: Sequence[Sample] = ()


class Scheduler:
    """`schedule` and `commit` are called by turns. The other methods may be called at any time."""

    def __init__(
        self,
        cache: PrefixCache,
        step_tokens: int = 512,
        max_running: int = 32,
        disk: DiskTier | None = None,
        drafter: Drafter | None = None,
        limits: ExecutorLimits | None = None,
    ) -> None:
        self._limits = limits or ExecutorLimits()
        self.speculation = Speculation(cache, drafter, self._limits)
        self.cache = cache
        self.disk = disk
        self.running: list[Request] = []
        self.waiting = WaitingQueue(cache)
        self.prewarms = prewarm.PrewarmQueue()
        self._step_tokens = step_tokens
        self._pacing = Pacing()
        self._decodes = 0  # The plan's first so many chunks are decodes.
        self._max_running = min(max_running, self._limits.sequences)
        self._ready_images: frozenset[bytes] = frozenset()
        self._plan = StepPlan()
        self._in_step: list[Request] = []
        self._prewarming: Request | None = None
        self._work_done = 0
        self._last_busy = 0.0
        self._steps = 0
        self._wants_spare_slots = cache.enabled  # After `clear`, memory stays free until the next request.
        self._most_running = 1  # So many requests have run at once since the scheduler was last idle.
        self._refused_at: object = None  # These were the `_contenders` when a request last found no memory.

    @property
    def has_requests(self) -> bool:
        return bool(self.running or self.waiting.requests)

    @property
    def has_work(self) -> bool:
        return self.has_requests or bool(self.prewarms or self._prewarming or (self.disk and self.disk.busy))

    @property
    def is_verifying(self) -> bool:
        return bool(self.speculation.verifying)

    def add(self, request: Request) -> None:
        request.arrival = self._work_done
        self._wants_spare_slots = self.cache.enabled
        if not self.has_requests:
            self._most_running = 1
        self.prewarms.discard_overtaken_by(request)
        self._enqueue(request)

    def pause(self, request: Request) -> None:
        """Frees a request's place and memory until `resume`, and keeps its work as if it were preempted."""
        request.paused = True
        self._settle(request)

    def resume(self, request: Request) -> None:
        if request.paused:
            request.paused = False
            if request.lease is None:
                self._enqueue(request)

    def finish(self, request: Request, reason: str, error: str | None = None) -> None:
        """Ends a request and keeps its work. If a step is using its memory, that happens at the commit."""
        if request.finish_reason is None:
            request.finish_reason = reason
            request.error = error
            self._settle(request)

    def record_ending(self, request: Request, ending: Ending) -> None:
        if request.last_lease:
            self.cache.record_ending(request.last_lease, ending)

    def schedule(self, now: float = 0.0) -> StepPlan:
        plan = self._plan = StepPlan()
        self._decodes = 0
        if self.is_verifying:
            self._verify_or_replay(plan)
        else:
            self._plan_work(plan, now)
        plan.release = self.cache.allocator.trim(self.cache.spec.budget_bytes)
        plan.leases = {lease.number for lease in self.cache.leases}
        return plan

    def commit(self, result: StepResult, now: float = 0.0) -> list[Progress]:
        stepped = self._in_step
        self._in_step = []
        work_before = self._work_done
        progress = []
        for request, outcome in zip(stepped, result.chunks, strict=True):
            has_client = request.finish_reason is None and not request.prewarm
            length_before = len(request.tokens)
            if outcome.unrestored_span is not None:
                self.cache.fail(_lease_of(request), invalidate=outcome.unrestored_span == 0)
                self._start_again(request)
            elif result.fault is not None:
                self._after_fault(request, result.fault, was_alone=len(stepped) == 1)
            else:
                self._advance(request, outcome)
            taken = outcome.samples[: len(request.tokens) - length_before]
            if has_client and (taken or request.finish_reason):
                progress.append(Progress(request, taken))
            if not request.prewarm:
                self._last_busy = now
        self.speculation.end_step(self._plan, result)
        if self._decodes and result.fault is None and not any(each.drafts for each in result.chunks):
            prompt_tokens = sum(len(chunk.tokens) for chunk in self._plan.chunks[self._decodes :])
            self._pacing.record(self._decodes, prompt_tokens, result.seconds)
        for request in stepped:
            self._settle(request)
        self.cache.counts["state_copies"] += result.state_copies
        self.cache.counts.update(result.copied_tokens)
        self.cache.counts["encoded_images"] += result.encoded_images
        self._ready_images = result.ready_images
        if self.disk:
            if self._plan.chunks:
                self.disk.record_step(self._work_done - work_before, result.seconds)
            for transfer in result.transfers:
                if loaded := self.disk.finish(transfer):
                    self._settle(loaded)
        return progress

    def clear(self, salt_prefix: str = "") -> Units:
        """Drops what is cached in memory under these salts, and returns all free memory for the system."""
        self._pause_prewarm()
        self.prewarms.clear(salt_prefix)
        self.cache.clear(salt_prefix)
        self._wants_spare_slots = False
        return self.cache.allocator.trim(0)

    def wind_down(self) -> None:
        """Drops the idle work, and stops delaying disk writes."""
        self._pause_prewarm()
        self.prewarms.clear("")
        if self.disk:
            self.disk.queue.flush()

    def _plan_work(self, plan: StepPlan, now: float) -> None:
        self.cache.set_time(now)
        if self.disk:
            self.disk.set_time(now)
        if self.has_requests:
            self._last_busy = now
            self._pause_prewarm()
            self._make_room_to_decode()
            self._admit(plan)
            self._most_running = max(self._most_running, len(self.running))
            self._fill(plan)
        elif now - self._last_busy >= prewarm.IDLE_SECONDS:
            self._prewarm(plan)
            if self._wants_spare_slots and not plan.chunks:
                plan.spare_slots = self.cache.allocator.add_spare_slot(self._most_running)
        # A request that waits for memory comes before writes that have not begun.
        if self.disk and (plan.chunks or not self.has_requests or self.disk.is_deleting):
            self.disk.start_store(plan)

    def _make_room_to_decode(self) -> None:
        while self._running_tokens() > self._limits.tokens:
            self._preempt(self._next_victim())
        for request in list(self.running):
            while request.lease and not self.cache.reserve(request.lease, len(request.tokens)):
                victim = self._next_victim()
                if victim is request and self._transfers_hold_memory():
                    break
                self._preempt(victim)

    def _next_victim(self) -> Request:
        return next(request for request in reversed(self.running) if not request.loading)

    def _running_tokens(self) -> int:
        return sum(len(request.tokens) for request in self.running)

    def _transfers_hold_memory(self) -> bool:
        return bool(self.disk and (self.disk.held or self.disk.loading))

    def _admit(self, plan: StepPlan) -> None:
        self._steps += 1
        if len(self.running) >= self._max_running:
            return
        # Memory also comes free in other ways: a pin ends, a hint lapses, or a shared prefix is computed.
        if self._steps % RETRY_STEPS and self._refused_at == self._contenders():
            return
        self._refused_at = None
        for request in self.waiting.candidates(self.running):
            needed = self._running_tokens() + len(request.tokens) + HEADROOM_TOKENS * (len(self.running) + 1)
            if self.running and needed > self._limits.tokens:
                return
            if self.disk and self.disk.delays(request, plan):
                return
            self._take_cached_scores(request)
            request.lease = self.cache.acquire(
                request.tokens,
                request.salt,
                request.layout,
                must_run_from=request.scored - 1 if request.needs_scores else None,
                headroom=min(HEADROOM_TOKENS, request.max_tokens - request.generated),
                resumed_prompt_length=request.prompt_length if request.match else None,
                bypass=not request.uses_cache,
            )
            if request.lease is None:
                self._refused_at = self._contenders()
                return  # Nobody overtakes it, or a large request might never fit.
            request.last_lease = request.lease
            for position in request.branches:
                self.cache.propose(request.lease, position, Kind.BRANCH)
            self.waiting.requests.remove(request)
            self.running.append(request)
            request.record_match(request.lease.match)
            if self.disk and request.uses_cache:
                self.disk.start_load(request, plan)
            if len(self.running) >= self._max_running:
                return

    def _contenders(self) -> object:
        """Returns who holds memory and who waits for it, as a value to compare with a later step's."""
        return list(self.running), self.disk and self.disk.storing, list(self.waiting.requests)

    def _take_cached_scores(self, request: Request) -> None:
        if request.needs_scores and request.uses_cache:
            start = 0
            for part in cached_scores(self.cache.tree, request.tokens.ids, request.salt):
                request.add_scores(start, part)
                start += len(part)

    def _fill(self, plan: StepPlan) -> None:
        ready = [request for request in self.running if self._can_run(request)]
        if suspect := next((request for request in ready if request.suspect), None):
            ready = [suspect]
        plan.images = next_images(ready)
        decoding = [request for request in ready if request.generated and request.remaining == 1]
        # A step with prompt tokens is busy multiplying, so there a draft would cost as much as a token.
        may_draft = decoding and len(decoding) == len(ready) and not suspect
        proposals = self.speculation.propose(decoding) if may_draft else {}
        for request in decoding:
            self._add_chunk(plan, request, 1)
            if proposal := proposals.get(request):
                plan.chunks[-1].drafts, plan.chunks[-1].head_drafts = proposal
        self._decodes = len(plan.chunks)
        if len(decoding) < len(ready):
            self._add_prompts(plan, [request for request in ready if request not in decoding])

    def _add_prompts(self, plan: StepPlan, prefilling: list[Request]) -> None:
        longest = self._step_tokens
        if any(request.needs_scores for request in prefilling):
            longest = min(longest, self._limits.scored_tokens)
        budget = min(longest, self._pacing.prompt_tokens(self._decodes)) if self._decodes else longest
        # Even a short prompt may need several paced steps, so it goes first in every other one.
        for request in prefill_order(prefilling, longest if self._steps % 2 else budget):
            if budget > 0:
                budget -= self._add_chunk(
                    plan, request, request.remaining if self._limits.whole_prompts else budget
                )

    def _verify_or_replay(self, plan: StepPlan) -> None:
        self._in_step = self.speculation.due_for_verification()
        plan.verifications = [make_verification(request) for request in self._in_step]
        if plan.verifications:
            return
        self._in_step = list(self.speculation.verifying)
        for request in self._in_step:
            # To the cache these are tokens like any others, with their checkpoints.
            spans = self.cache.prepare(_lease_of(request), len(request.tokens) - 1)
            plan.replays.append(make_chunk(request, spans))

    def _can_run(self, request: Request) -> bool:
        return not request.loading and self.cache.reserve(_lease_of(request), len(request.tokens))

    def _add_chunk(self, plan: StepPlan, request: Request, limit: int) -> int:
        """Returns the chunk's length, which is 0 while the request waits for an image."""
        lease = _lease_of(request)
        start = lease.computed
        stop = min(len(request.tokens), start + limit)
        stop = request.images.stop_at_unready(start, stop, self._ready_images)
        if stop == start:
            return 0
        page_boundary = stop - stop % self.cache.spec.page_size
        if stop < len(request.tokens) and page_boundary > start:
            stop = page_boundary  # An abort can then still save a checkpoint here.
        plan.chunks.append(make_chunk(request, self.cache.prepare(lease, stop)))
        self._in_step.append(request)
        return len(plan.chunks[-1].tokens)

    def _advance(self, request: Request, outcome: ChunkResult) -> None:
        if not self._plan.verifications:
            self._commit_chunk(request, outcome)
        request.follows_draft = False
        if request.finish_reason:
            return
        if outcome.error:
            request.finish_reason = "error"
            request.error = outcome.error
        elif outcome.samples:
            self._append(request, [sample.token for sample in outcome.samples])
            self.speculation.compare(request, outcome.samples[0].token)
        elif not request.remaining:
            request.finish_reason = "length"

    def _commit_chunk(self, request: Request, outcome: ChunkResult) -> None:
        lease = _lease_of(request)
        before = lease.computed
        self.cache.commit(lease)
        done = lease.computed - before
        self._work_done += done
        request.computed_tokens += done
        request.suspect = False
        self.cache.counts["prewarm_computed_tokens" if request.prewarm else "computed_tokens"] += done
        if self.disk:
            self.disk.record_chunk(request, lease, before)
        self.speculation.note_run(request, outcome)
        request.pooled = outcome.pooled
        if outcome.scores is not None:
            request.add_scores(request.scored, outcome.scores)
        if request.scores is not None:
            keep_scores(lease.last_node, request.scores[: request.scored])

    def _append(self, request: Request, tokens: list[int]) -> None:
        """Adds sampled tokens to a request, and drops those after the reply's end."""
        longest = request.longest(self.cache.spec.max_tokens)
        tokens = tokens[: longest - len(request.tokens)]
        if stops := request.stop_tokens.intersection(tokens):
            tokens = tokens[: min(map(tokens.index, stops)) + 1]
            request.finish_reason = "stop"
        elif len(request.tokens) + len(tokens) == longest:
            request.finish_reason = "length"
        request.tokens.extend(tokens)

    def _after_fault(self, request: Request, fault: str, was_alone: bool) -> None:
        """Any chunk of a failed step may be the cause, so each is tried again alone."""
        self.cache.abandon(_lease_of(request))
        request.suspect = True
        if was_alone and request.finish_reason is None:
            request.finish_reason = "error"
            request.error = f"the step failed: {fault}"
        self._start_again(request)

    def _start_again(self, request: Request) -> None:
        """Queues a request again whose lease has ended, and of whose last step nothing was kept."""
        self._detach(request)
        if not request.prewarm:
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        if not (request.paused or request.finish_reason):
            self.waiting.add(request)

    def _settle(self, request: Request) -> None:
        """Takes a finished or paused request out, unless the executor is using its memory."""
        if not (request.finish_reason or request.paused) or request.loading or request in self._in_step:
            return
        if self.speculation.awaits_replay(request):
            return
        if request.lease:
            self._release(request, finished=request.finish_reason not in (None, "abort"))
        elif request in self.waiting.requests:
            self.waiting.requests.remove(request)
        if request.prewarm:
            self.prewarms.discard(request)

    def _preempt(self, request: Request) -> None:
        self._release(request, finished=False)
        self._enqueue(request)
        self.cache.counts["preemptions"] += 1

    def _release(self, request: Request, finished: bool) -> None:
        lease = _lease_of(request)
        self.cache.release(lease, finished)
        if self.disk and (finished or not request.prewarm):
            self.disk.record_work(request, lease)
        self._detach(request)

    def _detach(self, request: Request) -> None:
        request.lease = None
        self.speculation.forget(request)
        if request.prewarm:
            self._prewarming = None
        else:
            self.running.remove(request)

    def _prewarm(self, plan: StepPlan) -> None:
        while self._prewarming is None and self.prewarms:
            request = self.prewarms.most_wanted()
            if prewarm.is_worth_running(request, self.cache):
                request.lease = self.cache.acquire(
                    request.tokens,
                    request.salt,
                    request.layout,
                    prewarm=True,
                    prewarm_kind=request.prewarm_kind,
                )
            if request.lease:
                self._prewarming = request
            else:
                self.prewarms.discard(request)
        if self._prewarming and not self._can_run(self._prewarming):
            self.finish(self._prewarming, "abort")
        if self._prewarming:
            plan.images = next_images([self._prewarming])
            self._add_chunk(plan, self._prewarming, min(prewarm.STEP_TOKENS, self._step_tokens))

    def _pause_prewarm(self) -> None:
        if self._prewarming:
            self._release(self._prewarming, finished=False)


def _lease_of(request: Request) -> Lease:
    assert request.lease is not None
    return request.lease
