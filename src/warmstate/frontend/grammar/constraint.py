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

from warmstate.frontend.grammar.limits import parser_limits
from warmstate.frontend.grammar.number_limit import RECENT_BYTES, NumberLimit
from warmstate.frontend.tokenizer import Tokenizer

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
        self._built: tuple[LLTokenizer, NumberLimit] | None = None
        self._lock = threading.Lock()
        self._compiled: WeakValueDictionary[int, _Compiled] = WeakValueDictionary()

    def build(self) -> tuple[LLTokenizer, NumberLimit]:
        with self._lock:  # on first use, since it takes a second or two for a large one
            if self._built is None:
                texts = _TagsAsText(self._tokenizer, self.size, self._stop_tokens)
                built = LLTokenizer(TokenizerWrapper(texts), eos_token=self._stop_tokens or None)
                self._built = built, NumberLimit(texts.tokens)
            return self._built

    def compile(self, grammar: str) -> "_Compiled":
        """Once for all the choices of a request. They are known by holding the very same string."""
        compiled = self._compiled.get(id(grammar))
        if compiled is None:
            compiled = self._compiled[id(grammar)] = _Compiled(self.build()[0], grammar)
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

    def __init__(self, vocabulary: Vocabulary, grammar: str, limits_numbers: bool = True) -> None:
        self._vocabulary, number_limit = vocabulary.build()
        self._number_limit = number_limit if limits_numbers else None
        self._recent = b" "  # the end of the text so far
        self._compiled = vocabulary.compile(grammar)
        self._no_tokens = bytes(4 * vocabulary.mask_words)
        self._forced: list[int] = []
        self._earlier_error = ""  # from checking a text that was already written

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Late, since most replies never open a call."""
        return self._compiled.start()

    @property
    def error(self) -> str:
        """Says why the grammar can no longer be followed. It is empty while it can."""
        if self._compiled.is_too_slow:
            return f"it takes more than {MASK_SECONDS * 1000:.0f} ms a token"
        return (self._earlier_error or self._matcher.get_error()).partition("\n")[0]

    @property
    def is_met(self) -> bool:
        return self._matcher.is_accepting()

    def restart(self, written: str) -> bool:
        """Returns whether the grammar allows that start."""
        matcher = self._after(written)
        self._matcher = matcher or self._compiled.start()
        self._forced = []
        self._recent = f" {written}".encode(errors="replace")[-RECENT_BYTES:]
        return matcher is not None

    def admits(self, text: str) -> bool:
        matcher = self._after(text)
        return matcher is not None and matcher.is_accepting()

    def advance(self, token: int) -> None:
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        self._compiled.step(partial(self._matcher.consume_token, token), 0.0, False)
        self._recent = (self._recent + self._vocabulary.decode_bytes([token]))[-RECENT_BYTES:]

    def allowed(self) -> NDArray[np.int32]:
        mask = self._compiled.step(self._matcher.compute_bitmask, MASK_SECONDS, self._no_tokens)
        allowed = np.frombuffer(mask, np.int32)
        return self._number_limit.narrow(allowed, self._recent) if self._number_limit else allowed

    def forced(self) -> list[int]:
        """Worked out once for each stretch of text that leaves no choice."""
        if not self._forced:
            self._forced = self._compiled.step(self._matcher.compute_ff_tokens, 0.0, [])
        return self._forced

    def _after(self, text: str) -> LLMatcher | None:
        matcher = self._compiled.start()
        tokens = self._vocabulary.greedy_tokenize(text)
        for start in range(0, len(tokens), WRITTEN_TOKENS):
            some = tokens[start : start + WRITTEN_TOKENS]
            if self._compiled.step(partial(matcher.try_consume_tokens, some), WRITTEN_SECONDS, 0) < len(some):
                self._earlier_error = self._earlier_error or matcher.get_error()
                return None
        return matcher
