"""Reads an embedding's rows from the model's file: for decode, while the step is still being planned."""

import contextlib
from collections.abc import Sequence

import numpy as np

from warmstate.backends.matrix import Floats, Matrix
from warmstate.errors import ModelError


class EmbeddingTable:
    def __init__(self, source: Matrix) -> None:
        self.columns = source.columns
        self._source = source
        self._expected: dict[int, Floats] = {}

    def expect(self, tokens: Sequence[int]) -> None:
        with contextlib.suppress(ModelError):  # the step that needs these rows reports it
            self._expected = dict(zip(tokens, self._read(tokens), strict=True))

    def rows(self, tokens: Sequence[int]) -> Floats:
        if all(token in self._expected for token in tokens):
            return np.array([self._expected[token] for token in tokens])
        return self._read(tokens)

    def _read(self, tokens: Sequence[int]) -> Floats:
        return self._source.floats(np.array(tokens, np.int64))
