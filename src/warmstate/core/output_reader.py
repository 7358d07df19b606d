"""Turns one request's samples into updates, and tells the scheduler what its text allows next."""

import time

from warmstate.api.results import Timings
from warmstate.cache import Ending, Match
from warmstate.core.messages import NewRequest, Update
from warmstate.core.plan import Sample
from warmstate.core.scheduler.scheduler import Scheduler
from warmstate.errors import RequestError
from warmstate.frontend.output.processor import OutputProcessor
from warmstate.frontend.tokenizer_bundle import TokenizerBundle


class OutputReader:
    def __init__(self, new: NewRequest, bundle: TokenizerBundle) -> None:
        """Compiles the grammars. After a crash, it reads the generated tokens again to regain its state."""
        last = new.last_update or Update()
        self.number = new.number
        self.request = request = new.request.resumed(new.generated, last.match)
        self._output = OutputProcessor(request, bundle)
        self._has_called = False
        request.stop_tokens = self._output.stop_tokens
        request.allowed = self._output.allowed()
        for token in new.generated:
            self._has_called |= bool(self._output.push(token, None).calls)
            request.allowed = self._output.allowed()
        if self._output.error:
            raise RequestError(f"the grammar cannot be enforced: {self._output.error}")
        self._tokens_read = len(new.generated)
        self._reported_prompt_tokens = last.timings.prompt_n if new.last_update else -1
        self._started: float | None = None
        self._first_token_time: float | None = None
        if new.last_update:  # The clocks go on from where they stood.
            reply_start = time.perf_counter() - last.timings.predicted_ms / 1000
            self._started = reply_start - last.timings.prompt_ms / 1000
            self._first_token_time = reply_start if new.generated else None
        request.drafted_tokens, request.accepted_tokens = last.timings.draft_n, last.timings.draft_n_accepted

    def early_update(self) -> Update | None:
        """Returns how far the prompt has come, if it has come further. The first call starts the clock."""
        request = self.request
        if request.generated:
            return None
        self._started = self._started or time.perf_counter()
        if request.pooling:  # Nobody follows the progress of each text in a list.
            return None
        match = request.match or Match()
        computed = 0
        if request.computed_tokens:
            computed = max(0, request.prompt_length - request.remaining - match.restored)
        if computed <= self._reported_prompt_tokens:
            return None
        self._reported_prompt_tokens = computed
        timings = Timings(match.restored, computed, 1000 * (time.perf_counter() - self._started))
        return Update(match=match, from_disk=request.from_disk, timings=timings)

    def read(self, sample: Sample | None, scheduler: Scheduler) -> Update:
        """Parses the next token, and then either ends the request or sets the mask of the token after it."""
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
            request.allowed = output.allowed()
            request.forced = output.forced() if scheduler.speculation.drafter else ()
        if output.error:
            finish_reason = "error"
            error = f"the grammar cannot be enforced: {output.error}"
        self._has_called |= bool(parsed.calls)
        ending = None
        if finish_reason:
            ending = self._finish_type(finish_reason)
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
            pooled=request.pooled,
            timings=self._timings(),
        )

    def _timings(self) -> Timings:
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

    def _finish_type(self, finish_reason: str) -> Ending:
        if finish_reason != "stop":
            return Ending.LIMIT if finish_reason == "length" else Ending.ABORT
        if self._has_called:
            return Ending.CALL
        chat = self.request.output.chat
        return Ending.LOOP_ANSWER if chat and chat.follows_result else Ending.ANSWER
