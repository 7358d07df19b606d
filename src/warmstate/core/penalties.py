"""Penalises repetition, from token counts that are kept up to date as tokens come."""

from array import array

import numpy as np
from numpy.typing import NDArray

from warmstate.core.sampling import Sampling


class TokenCounts:
    def __init__(self) -> None:
        self.ids = np.empty(0, np.intp)  # The ids stay sorted.
        self.counts = np.empty(0, np.int64)

    def add(self, tokens: NDArray[np.int32]) -> None:
        if not len(tokens):
            return
        ids, counts = np.unique(tokens.astype(np.intp), return_counts=True)
        places = self.ids.searchsorted(ids)
        known = self.ids.searchsorted(ids, side="right") > places
        self.counts[places[known]] += counts[known]
        if not known.all():
            self.ids = np.insert(self.ids, places[~known], ids[~known])
            self.counts = np.insert(self.counts, places[~known], counts[~known])


class History:
    def __init__(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._tokens = array("i")
        self._seen = TokenCounts()
        self._generated = TokenCounts()

    @property
    def length(self) -> int:
        return len(self._tokens)

    def extend(self, tokens: NDArray[np.int32]) -> None:
        self._seen.add(tokens)
        self._generated.add(tokens[max(0, self._prompt_length - len(self._tokens)) :])
        self._tokens.extend(tokens.tolist())

    def _within(self, last_n: int) -> "History":
        """Returns the history of only so many of the last tokens, or of all for -1."""
        if not 0 <= last_n < len(self._tokens):
            return self
        start = len(self._tokens) - last_n
        recent = History(self._prompt_length - start)
        recent.extend(np.array(self._tokens[start:], np.int32))
        return recent

    def penalise(self, scores: NDArray[np.float32], sampling: Sampling) -> None:
        """Changes the scores in place. Only the repetition penalty counts the prompt's tokens too."""
        counted = self._within(sampling.repeat_last_n)
        if sampling.repetition_penalty != 1:
            penalty = np.float32(sampling.repetition_penalty)
            seen = scores[counted._seen.ids]
            scores[counted._seen.ids] = np.where(seen > 0, seen / penalty, seen * penalty)
        generated = counted._generated
        scores[generated.ids] -= sampling.presence_penalty + sampling.frequency_penalty * generated.counts

    def changes(self, sampling: Sampling) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Returns `penalise` as data: sorted tokens, each with its repetition penalty and what is added."""
        counted = self._within(sampling.repeat_last_n)
        generated = counted._generated
        tokens = generated.ids if sampling.repetition_penalty == 1 else counted._seen.ids
        changes = np.zeros((len(tokens), 2), np.float32)
        changes[:, 0] = sampling.repetition_penalty
        penalties = sampling.presence_penalty + sampling.frequency_penalty * generated.counts
        changes[tokens.searchsorted(generated.ids), 1] = -penalties
        return tokens, changes
