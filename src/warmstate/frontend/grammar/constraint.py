"""This module constrains a reply to a grammar, one token mask at a time, with llguidance."""

import math
import re
import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from warmstate.frontend.grammar.writer import parser_limits
from warmstate.frontend.salted_cache import SaltedCache
from warmstate.frontend.tokenizer import Tokenizer

# Every other reply waits while a mask is computed, and llguidance's own limits let one take seconds.
MASK_SECONDS = 0.05
SPARE_SECONDS = 0.5
# Text that is already written needs no masks. It is checked in steps of this many tokens and seconds.
WRITTEN_TOKENS = 16
WRITTEN_SECONDS = 0.0005

# llguidance does not tell a compiled grammar's size, so that is estimated from its text and its compile time.
REMEMBERED_BYTES = 256 << 20
BYTES_PER_CHAR, BYTES_PER_SECOND, MIN_BYTES = 32, 256 << 20, 256 << 10

MAX_NUMBER_CHARS = 40  # Any integer of 128 bits fits.
RECENT_BYTES = 512  # The start of a number is looked for in this much of a reply's end.
OPEN_NUMBER = re.compile(rb"[\s:=,\[(](-?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]*)?)\Z")
DIGITS = re.compile(rb"[0-9]+")

T = TypeVar("T")


class _TagsAsText:
    """This wrapper lets a grammar's text match tags, since a value may quote <tool_call> with its own token.

    By itself, llguidance takes every added token in angle brackets for a special one, which no text matches.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: list[int]) -> None:
        self._own = LLTokenizer(tokenizer.backend.to_str(), n_vocab=size, eos_token=stop_tokens, slices=[])
        self.eos_token_id = self._own.eos_token
        self.tokens = [self._own.decode_bytes([token]) for token in range(size)]
        # Padding tokens and the byte 0xFF have no text, so llguidance shows their number.
        textless = [token for token, text in enumerate(self.tokens) if text == b"<[%d]>" % token]
        special = tokenizer.hidden - tokenizer.control_tags
        self.special_token_ids = sorted({*special, *stop_tokens, *textless})

    def __call__(self, text: bytes) -> list[int]:
        return self._own.tokenize_bytes(text)


class NumberLimit:
    """This ends a number whose digits would go on for ever, which llguidance's rules for JSON allow."""

    def __init__(self, tokens: list[bytes]) -> None:
        self._letter = tokens.index(b"x")
        self._digits = {token: found[0] for token, text in enumerate(tokens) if (found := DIGITS.match(text))}

    def narrow(self, mask: NDArray[np.int32], recent: bytes) -> NDArray[np.int32]:
        """Removes the digits that would make the number too long or infinite, if the grammar allows more."""
        number = OPEN_NUMBER.search(recent)
        if number is None:
            return mask
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
        if allowed[self._letter]:  # The digits are part of a string or of reasoning.
            return mask
        for token, digits in self._digits.items():
            longer = number[1] + digits
            if len(longer) > MAX_NUMBER_CHARS or math.isinf(float(longer)):
                allowed[token] = 0
        return np.packbits(allowed, bitorder="little").view(np.int32) if allowed.any() else mask


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: list[int]) -> None:
        self.size = max(vocab_size, tokenizer.size)
        self.mask_words = -(-self.size // 32)
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._built: tuple[LLTokenizer, NumberLimit] | None = None
        self._lock = threading.Lock()
        self._compiled: WeakValueDictionary[int, _Compiled] = WeakValueDictionary()
        self._matchers: SaltedCache[LLMatcher] = SaltedCache(REMEMBERED_BYTES)

    def build(self) -> tuple[LLTokenizer, NumberLimit]:
        with self._lock:  # This waits for the first use, since a large vocabulary takes a second or two.
            if self._built is None:
                texts = _TagsAsText(self._tokenizer, self.size, self._stop_tokens)
                built = LLTokenizer(TokenizerWrapper(texts), eos_token=self._stop_tokens or None)
                self._built = built, NumberLimit(texts.tokens)
            return self._built

    def compile(self, grammar: str, salt: str | None = None) -> "_Compiled":
        """Returns one object for all the choices of a request, which hold the same string object."""
        compiled = self._compiled.get(id(grammar))
        if compiled is None:
            compiled = self._compiled[id(grammar)] = _Compiled(grammar, self._fresh_matcher(grammar, salt))
        return compiled

    def forget(self, salt_prefix: str) -> None:
        self._matchers.forget(salt_prefix)

    def _fresh_matcher(self, grammar: str, salt: str | None) -> LLMatcher:
        """Compiles the grammar, unless an earlier request with this salt has done so."""
        matcher = self._matchers.get(salt, grammar)
        if matcher is None:
            vocabulary, started = self.build()[0], time.thread_time()
            matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=parser_limits())
            size = BYTES_PER_CHAR * len(grammar) + int(BYTES_PER_SECOND * (time.thread_time() - started))
            self._matchers.put(salt, grammar, matcher, max(MIN_BYTES, size))
        return matcher


class _Compiled:
    def __init__(self, grammar: str, fresh: LLMatcher) -> None:
        self._grammar = grammar  # This reference keeps the string's id from being used again.
        self._fresh = fresh  # Other requests share this, so it is only ever copied.
        self._spare_seconds = SPARE_SECONDS

    @property
    def is_too_slow(self) -> bool:
        return self._spare_seconds < 0

    def start(self) -> LLMatcher:
        return self._fresh.deep_copy()

    def step(self, function: Callable[[], T], allowed_seconds: float, otherwise: T) -> T:
        """Runs `function`, and charges any time beyond its allowance to a reserve that quick steps refill."""
        if self.is_too_slow:
            return otherwise
        started = time.thread_time()
        result = function()
        left = allowed_seconds - (time.thread_time() - started)
        self._spare_seconds = min(SPARE_SECONDS, self._spare_seconds + left)
        return result


class Constraint:
    """A constraint follows one reply through a grammar."""

    def __init__(
        self, vocabulary: Vocabulary, grammar: str, limits_numbers: bool = True, salt: str | None = None
    ) -> None:
        self._vocabulary, number_limit = vocabulary.build()
        self._number_limit = number_limit if limits_numbers else None
        self._recent = b" "  # This is the end of the text so far.
        self._compiled = vocabulary.compile(grammar, salt)
        self._no_tokens = bytes(4 * vocabulary.mask_words)
        self._forced: list[int] = []
        self._earlier_error = ""  # Checking a text that was already written may have failed.

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copies the matcher only when it is needed, since most replies never open a call."""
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
        """Starts again after a text that is already written, and returns whether the grammar allows it."""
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
        """Returns the tokens that the grammar forces next. They are computed once for each such stretch."""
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
