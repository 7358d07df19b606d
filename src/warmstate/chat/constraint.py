"""Holds a reply to a grammar, with llguidance."""

import threading

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from warmstate.chat.tokenizer import Tokenizer


class _TagsAsText:
    """llguidance takes every added token in angle brackets for a special one, which no text can match.

    But a value may quote <tool_call>, and the model writes that with the tag's own token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: list[int]) -> None:
        self._own = LLTokenizer(tokenizer.backend.to_str(), n_vocab=size, eos_token=stop_tokens, slices=[])
        self.eos_token_id = self._own.eos_token
        self.tokens = [self._own.decode_bytes([token]) for token in range(size)]
        # Padding, and the byte 0xFF, have only their number for a text.
        textless = [token for token, text in enumerate(self.tokens) if text == b"<[%d]>" % token]
        self.special_token_ids = sorted({*tokenizer.hidden, *stop_tokens, *textless})

    def __call__(self, text: bytes) -> list[int]:
        return self._own.tokenize_bytes(text)


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: list[int]) -> None:
        self.size = max(vocab_size, tokenizer.size)
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._built: LLTokenizer | None = None
        self._lock = threading.Lock()

    def build(self) -> LLTokenizer:
        with self._lock:  # on first use, since it takes a second or two for a large one
            if self._built is None:
                wrapped = TokenizerWrapper(_TagsAsText(self._tokenizer, self.size, self._stop_tokens))
                self._built = LLTokenizer(wrapped, eos_token=self._stop_tokens or None)
            return self._built


class Constraint:
    """One reply's way through a grammar."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary.build()
        self._fresh = LLMatcher(self._vocabulary, grammar, log_level=0)
        self._matcher = self._fresh.deep_copy()

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    @property
    def is_met(self) -> bool:
        return self._matcher.is_accepting()

    def restart(self, written: str) -> None:
        self._matcher = self._after(written)

    def admits(self, text: str) -> bool:
        return self._after(text).is_accepting()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def allowed(self) -> NDArray[np.int32]:
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32)

    def _after(self, text: str) -> LLMatcher:
        matcher = self._fresh.deep_copy()
        matcher.consume_tokens(self._vocabulary.greedy_tokenize(text))
        return matcher
