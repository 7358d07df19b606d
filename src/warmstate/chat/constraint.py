"""Holds a reply to a grammar, with llguidance."""

import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from warmstate.chat.grammar_limits import parser_limits
from warmstate.chat.tokenizer import Tokenizer

# Every other reply waits while a mask is computed, and llguidance's own limits let one take seconds.
MASK_SECONDS = 0.05
SPARE_SECONDS = 0.5
# A text that is already written needs no masks. It is followed so many tokens at a time, in so long.
WRITTEN_TOKENS = 16
WRITTEN_SECONDS = 0.0005

T = TypeVar("T")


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
        self.special_token_ids = sorted(
            {*(tokenizer.hidden - tokenizer.control_tags), *stop_tokens, *textless}
        )

    def __call__(self, text: bytes) -> list[int]:
        return self._own.tokenize_bytes(text)


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: list[int]) -> None:
        self.size = max(vocab_size, tokenizer.size)
        self.mask_words = -(-self.size // 32)
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._built: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled: WeakValueDictionary[int, _Compiled] = WeakValueDictionary()

    def build(self) -> LLTokenizer:
        with self._lock:  # on first use, since it takes a second or two for a large one
            if self._built is None:
                wrapped = TokenizerWrapper(_TagsAsText(self._tokenizer, self.size, self._stop_tokens))
                self._built = LLTokenizer(wrapped, eos_token=self._stop_tokens or None)
            return self._built

    def compile(self, grammar: str) -> "_Compiled":
        """Once for all the choices of a request. They are known by holding the very same string."""
        compiled = self._compiled.get(id(grammar))
        if compiled is None:
            compiled = self._compiled[id(grammar)] = _Compiled(self.build(), grammar)
        return compiled


class _Compiled:
    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._grammar = grammar  # keeps its id from being used again
        self._fresh = LLMatcher(vocabulary, grammar, log_level=0, limits=parser_limits())
        self._spare_seconds = SPARE_SECONDS

    @property
    def is_too_slow(self) -> bool:
        return self._spare_seconds < 0

    def start(self) -> LLMatcher:
        return self._fresh.deep_copy()

    def step(self, function: Callable[[], T], allowed_seconds: float, otherwise: T) -> T:
        """What it takes beyond its allowance comes out of the spare time, and what it leaves goes back in."""
        if self.is_too_slow:
            return otherwise
        started = time.thread_time()
        result = function()
        left = allowed_seconds - (time.thread_time() - started)
        self._spare_seconds = min(SPARE_SECONDS, self._spare_seconds + left)
        return result


class Constraint:
    """One reply's way through a grammar."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary.build()
        self._compiled = vocabulary.compile(grammar)
        self._no_tokens = bytes(4 * vocabulary.mask_words)
        self._forced: list[int] = []

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Late, since most replies never open a call."""
        return self._compiled.start()

    @property
    def error(self) -> str:
        if self._compiled.is_too_slow:
            return f"it takes more than {MASK_SECONDS * 1000:.0f} ms a token"
        return self._matcher.get_error().partition("\n")[0]

    @property
    def is_met(self) -> bool:
        return self._matcher.is_accepting()

    def restart(self, written: str) -> None:
        self._matcher = self._after(written)
        self._forced = []

    def admits(self, text: str) -> bool:
        return self._after(text).is_accepting() and not self._compiled.is_too_slow

    def advance(self, token: int) -> None:
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        self._compiled.step(partial(self._matcher.consume_token, token), 0.0, False)

    def allowed(self) -> NDArray[np.int32]:
        mask = self._compiled.step(self._matcher.compute_bitmask, MASK_SECONDS, self._no_tokens)
        return np.frombuffer(mask, np.int32)

    def forced(self) -> list[int]:
        """Worked out once for each stretch of text that leaves no choice."""
        if not self._forced:
            self._forced = self._compiled.step(self._matcher.compute_ff_tokens, 0.0, [])
        return self._forced

    def _after(self, text: str) -> LLMatcher:
        matcher = self._compiled.start()
        tokens = self._vocabulary.greedy_tokenize(text)
        for start in range(0, len(tokens), WRITTEN_TOKENS):
            consume = partial(matcher.consume_tokens, tokens[start : start + WRITTEN_TOKENS])
            self._compiled.step(consume, WRITTEN_SECONDS, False)
        return matcher
