"""Samples with a backend that draws on its device. A row of logits comes back only for log-probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstate.backends.draws import NO_DRAW, Draw, Drawing
from warmstate.backends.ops import Tensor
from warmstate.core.plan import ChunkResult, Sample, SamplingRules
from warmstate.core.sampling import Sampling
from warmstate.executor.sampler import NOTHING_TO_DRAW, is_greedy, suppressed, uniform_at, with_logprobs


class Wanted(NamedTuple):
    """This asks for a token to be sampled into `outcome`."""

    logits: Tensor
    rules: SamplingRules
    position: int
    outcome: ChunkResult


class DeviceSampler:
    def __init__(self, backend: Drawing, known_tokens: int) -> None:
        self._backend = backend
        self._known_tokens = known_tokens

    def compile(self, logits: Tensor) -> None:
        """Makes one draw that needs every kernel, so that none is compiled later."""
        allowed = np.full(-(-len(logits) // 32), -1, np.int32)
        rules = SamplingRules(Sampling(top_k=2, logit_bias={0: 1.0}), allowed=allowed)
        self.sample([Wanted(logits, rules, 0, ChunkResult())])

    def sample(self, wanted: Sequence[Wanted]) -> None:
        draws = [self._describe(each.rules, each.position) for each in wanted]
        tokens = self._backend.draw([each.logits for each in wanted], draws, self._known_tokens)
        for (logits, rules, _, outcome), token in zip(wanted, tokens, strict=True):
            if token == NO_DRAW:
                outcome.error = NOTHING_TO_DRAW
            elif (alternatives := rules.sampling.logprobs) is None:
                outcome.samples = [Sample(token)]
            else:
                row = self._backend.to_host(logits)
                outcome.samples = [with_logprobs(token, row, alternatives, self._known_tokens)]

    def _describe(self, rules: SamplingRules, position: int) -> Draw:
        sampling = rules.sampling
        biased = np.array(list(sampling.logit_bias), np.int64)
        penalised, penalties = biased[:0], np.empty((0, 2), np.float32)
        if rules.history:
            penalised, penalties = rules.history.changes(sampling)
        forbidden = suppressed(sampling, self._known_tokens)
        tokens = np.unique(np.concatenate([penalised, biased, forbidden]))
        changes = np.tile(np.array([1, 0], np.float32), (len(tokens), 1))
        changes[tokens.searchsorted(penalised)] = penalties
        changes[tokens.searchsorted(biased), 1] += list(sampling.logit_bias.values())
        changes[tokens.searchsorted(forbidden), 1] = -np.inf
        return Draw(
            temperature=0.0 if is_greedy(sampling) else sampling.temperature,
            top_k=sampling.top_k if 0 < sampling.top_k < self._known_tokens else 0,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            uniform=uniform_at(sampling.seed, position),
            changed_tokens=tokens,
            changes=changes,
            allowed=rules.allowed,
        )
