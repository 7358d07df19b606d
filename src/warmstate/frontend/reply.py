"""Collects the core's updates for one request into deltas, and at last a completion."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from warmstate.api.results import (
    CacheReport,
    Completion,
    Delta,
    PromptLogprobs,
    Timings,
    TokenLogprob,
)
from warmstate.cache import Ending, Match
from warmstate.cache.outline import TokenPath
from warmstate.cache.tokens import as_ids
from warmstate.core.messages import Update
from warmstate.core.request import Request
from warmstate.errors import EngineError, RequestError
from warmstate.frontend.explanation import explain
from warmstate.frontend.generation import Generation
from warmstate.frontend.grammar.schema_rules import DroppedKeyword
from warmstate.frontend.grammar.writer import Grammars
from warmstate.frontend.output.calls import Parsed
from warmstate.frontend.prompt.builder import Prompt


class Reply:
    def __init__(
        self,
        generation: Generation,
        prompt: Prompt,
        request: Request,
        dropped: tuple[DroppedKeyword, ...] = (),
    ) -> None:
        self.generation = generation
        self.prompt = prompt
        self.request = request
        self.ending = Ending.ABORT  # The last update replaces this.
        self.timings = Timings()
        self.report: CacheReport | None = None  # There is none while the request waits.
        self.match = Match()  # The report explains this.
        self.completion: Completion | None = None
        self.pooled: NDArray[np.float32] | None = None
        self._dropped = dropped
        self._whole = Parsed()
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._prompt_logprobs: Sequence[TokenLogprob] = ()
        self._reasoning_tokens = 0

    def path(self) -> TokenPath:
        """Returns the prompt and the reply so far, without the last token, which has not run."""
        return TokenPath(self.request.salt, np.concatenate([self.request.prompt, as_ids(self._tokens[:-1])]))

    def again(self, number: int) -> "Reply":
        """Returns another choice for the same prompt, with a seed of its own."""
        sampling = replace(self.request.sampling, seed=(self.request.sampling.seed + number) % 2**64)
        return Reply(
            self.generation,
            self.prompt,
            replace(self.request, sampling=sampling, id=f"{self.request.id}-{number}"),
            self._dropped,
        )

    def held_to(self, grammars: Grammars) -> "Reply":
        request = self.request
        if request.max_tokens:
            wanted = self.generation.format
            is_ours = wanted is None or wanted.kind == "json"
            output = replace(
                request.output, grammar=grammars.reply, call_grammar=grammars.call, limits_numbers=is_ours
            )
            request = replace(request, output=output)
        return Reply(self.generation, self.prompt, request, grammars.dropped)

    def read(self, update: Update) -> Delta:
        if update.error and update.is_grammar_error:  # Trying again would not help.
            raise RequestError(update.error)
        if update.error:
            raise EngineError(update.error)
        if self.report is None or not self._tokens:
            self.match = update.match
            self.report = explain(self.prompt, update.match, update.from_disk, self.request.scores_prompt)
        prompt_logprobs: Sequence[TokenLogprob] = ()
        if update.scores is not None:
            alternatives = self.generation.settings.prompt_logprobs or 0
            tokens = self.request.images.model_tokens(self.request.prompt, 0, len(self.request.prompt))
            prompt_logprobs = PromptLogprobs(tokens, update.scores, alternatives)
            self._prompt_logprobs = prompt_logprobs
        self.pooled = update.pooled
        timings = self.timings = update.timings
        parsed = update.parsed
        whole = self._whole
        logprob = None
        whole.text += parsed.text
        whole.reasoning += parsed.reasoning
        whole.calls += parsed.calls
        if sample := update.sample:
            self._tokens.append(sample.token)
            if parsed.reasoning:
                self._reasoning_tokens = len(self._tokens)
            if sample.logprob is not None:
                logprob = TokenLogprob(
                    sample.token, sample.logprob, tuple(sample.top_logprobs), update.in_text
                )
                self._logprobs.append(logprob)
        if update.ending is not None:
            self.ending = update.ending
        if finish_reason := update.finish_reason:
            if finish_reason == "stop" and whole.calls:
                finish_reason = "tool_calls"
            self.completion = Completion(
                text=whole.text,
                reasoning=whole.reasoning,
                tool_calls=tuple(whole.calls),
                tokens=tuple(self._tokens),
                logprobs=tuple(self._logprobs),
                finish_reason=finish_reason,
                stop_string=update.stopped_by,
                reasoning_tokens=self._reasoning_tokens,
                cache=self.report,
                dropped_keywords=self._dropped,
                prompt_logprobs=self._prompt_logprobs,
                accepted_drafts=timings.draft_n_accepted,
                rejected_drafts=timings.draft_n - timings.draft_n_accepted,
                timings=timings,
            )
        calls, pieces = tuple(parsed.calls), tuple(parsed.call_deltas)
        return Delta(
            parsed.text,
            parsed.reasoning,
            calls,
            logprob,
            self.report,
            self.completion,
            pieces,
            prompt_logprobs,
            timings,
        )
