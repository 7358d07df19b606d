"""One job inside the engine: its request, the text that its tokens make, and whom to tell."""

import time

import numpy as np

from warmstate.api.results import Timings
from warmstate.cache import Ending, Match
from warmstate.cache.scores import SCORE
from warmstate.cache.tokens import TokenList
from warmstate.core.messages import Job, Listener, Update
from warmstate.core.plan import Sample
from warmstate.core.scheduler.request import Request
from warmstate.core.scheduler.scheduler import Scheduler
from warmstate.errors import RequestError
from warmstate.frontend.output.processor import Output
from warmstate.frontend.tokenizer_bundle import TokenizerBundle


class Client:
    def __init__(self, job: Job, listener: Listener, bundle: TokenizerBundle) -> None:
        """Compiles the grammars, so call it off the engine's thread."""
        self.listener = listener
        self.restarts = 0  # of the worker, while this request ran
        self._started: float | None = None
        self._first_token_time: float | None = None
        self._told_computed = -1
        self._tokens_read = 0
        self._has_called = False
        self._follows_result = bool(job.chat and job.chat.follows_result)
        self._output = Output(job, bundle)
        allowed = self._output.allowed()
        if self._output.error:
            raise RequestError(f"the grammar cannot be enforced: {self._output.error}")
        self.request = Request(
            TokenList(job.tokens),
            job.max_tokens,
            job.salt,
            job.layout,
            job.sampling,
            self._output.stop_tokens,
            allowed,
            scores=np.zeros(len(job.tokens), SCORE) if job.scores_prompt else None,
            images=job.images,
            branches=job.branches,
        )

    @property
    def is_up_to_date(self) -> bool:
        """False if a commit broke off before its tokens, or the request's end, were read."""
        return self.request.finish_reason is None and self._tokens_read == self.request.generated

    def early_update(self) -> Update | None:
        """The first call starts its clock. None if its prompt has come no further."""
        request = self.request
        if request.generated:
            return None
        self._started = self._started or time.perf_counter()
        match = request.match or Match()
        computed = 0
        if request.computed_tokens:
            computed = max(0, request.prompt_length - request.remaining - match.restored)
        if computed <= self._told_computed:
            return None
        self._told_computed = computed
        timings = Timings(match.restored, computed, 1000 * (time.perf_counter() - self._started))
        return Update(match=match, from_disk=request.from_disk, timings=timings)

    def read(self, sample: Sample | None, scheduler: Scheduler) -> Update:
        """Also tells the scheduler to stop, or what may come next."""
        request = self.request
        scores = None if self._tokens_read else request.scores
        self._tokens_read += sample is not None
        finish_reason = request.finish_reason
        output = self._output
        error = request.error
        parsed = output.push(sample.token if sample else None, finish_reason)
        if output.is_over:
            finish_reason = "length" if output.is_cut else "stop"
        elif finish_reason is None and not output.error:
            allowed = output.allowed()
            scheduler.constrain(request, allowed, output.forced() if scheduler.drafting.drafter else ())
        if output.error:
            finish_reason = "error"
            error = f"the grammar cannot be enforced: {output.error}"
        self._has_called |= bool(parsed.calls)
        ending = None
        if finish_reason:
            ending = self._ending(finish_reason)
            scheduler.finish(request, finish_reason, error)
            scheduler.record_ending(request, ending)
        return Update(
            parsed=parsed,
            sample=sample,
            match=request.match or Match(),
            from_disk=request.from_disk,
            finish_reason=finish_reason,
            ending=ending,
            stopped_by=output.stopped_by,
            error=error,
            is_grammar_error=output.error is not None,
            in_text=output.in_text,
            scores=scores,
            timings=self._timings(),
        )

    def _timings(self) -> Timings:
        """Once the prompt has run."""
        request = self.request
        now = time.perf_counter()
        self._first_token_time = self._first_token_time or now
        restored = request.match.restored if request.match else 0
        return Timings(
            cache_n=restored,
            prompt_n=request.prompt_length - restored,
            prompt_ms=1000 * (self._first_token_time - (self._started or self._first_token_time)),
            predicted_n=self._tokens_read,
            predicted_ms=1000 * (now - self._first_token_time),
            draft_n=request.drafted_tokens,
            draft_n_accepted=request.accepted_tokens,
        )

    def _ending(self, finish_reason: str) -> Ending:
        if finish_reason != "stop":
            return Ending.LIMIT if finish_reason == "length" else Ending.ABORT
        if self._has_called:
            return Ending.CALL
        return Ending.LOOP_ANSWER if self._follows_result else Ending.ANSWER
