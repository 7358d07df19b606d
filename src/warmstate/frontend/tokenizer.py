"""This module loads a model's tokenizer from a folder or a GGUF file, and bounds what encoding may cost."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from warmstate.errors import ContextLengthError, ModelError, RequestError, first_line
from warmstate.frontend.cancellation import check_cancelled
from warmstate.frontend.tags import CALL_CLOSE, CALL_OPEN, CONTROL_TAGS, THINK_CLOSE, THINK_OPEN
from warmstate.models.formats.gguf_tokenizer import GgufTokenizer

REPLACEMENT = "\ufffd"
# prompt/plain_text.py escapes special tokens with this mark. Unicode reserves it for internal use.
PLAIN_MARK = "\ufdd2\ufdef\ufdd3\ufdee"
# Gemma writes nonsense without this token at the start, though some of its tokenizers do not add it.
GEMMA_BOS = "<bos>"
# Gemma has tokens for HTML tags, and thousands of spare ones. Neither kind controls a conversation.
GEMMA_TEXT = re.compile(r"<unused\d+>|<(?!/?think>)/?[a-z]+[1-6]?>")
# Tokenising cannot be stopped, and takes about 100 bytes of memory a byte of text, and 300 a token.
MAX_BYTES_PER_TOKEN = 12  # A text may have this many bytes for each token of the context.
MIN_TEXT_BYTES = 2 << 20  # Even the smallest context accepts this many bytes.
MAX_CHARS_PER_TOKEN = 64  # A text that is to be truncated is first cut to this many characters a token.
SPARE_TOKENS = 1 << 18  # A text is encoded whole only if it cannot exceed the limit by more tokens.
SHORT_CHARS = 256  # A text this short takes less time to encode than to hand to the tokenizer's own threads.
PIECE_CHARS = 1 << 15
CUT_TOKENS = 32  # A cut between two pieces adds at most this many tokens.


def _from_folder(folder: Path) -> tuple[Any, Any]:
    import transformers  # The import is slow, and the core's process does not need it.

    # AutoTokenizer replaces the file's pre-tokenizer with its class's usual one. SentencePiece needs that.
    as_written = (folder / "tokenizer.json").exists() and not (folder / "tokenizer.model").exists()
    loader = transformers.PreTrainedTokenizerFast if as_written else transformers.AutoTokenizer
    hf = loader.from_pretrained(folder)
    return hf, hf.backend_tokenizer


def _from_gguf(source: GgufTokenizer) -> tuple[Any, Any]:
    from transformers import PreTrainedTokenizerFast

    backend, ids = source.build(), {f"{name}_token": source.token_id(name) for name in ("bos", "eos")}
    names = {name: backend.id_to_token(number) for name, number in ids.items() if number is not None}
    # This one only names the special tokens, so it gets no vocabulary, which would take a second to copy.
    hf = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()), **names)
    hf.chat_template = source.chat_template
    return hf, backend


def _byte_length(text: str) -> int:
    return len(text.encode(errors="replace"))


def check_bytes(text: str, limit: int) -> None:
    max_bytes = max(MIN_TEXT_BYTES, MAX_BYTES_PER_TOKEN * limit)
    if len(text) > max_bytes or _byte_length(text) > max_bytes:
        raise ContextLengthError(
            f"the prompt is too long: the context holds {limit} tokens, in at most {max_bytes:,} bytes",
            "prompt",
        )


def _pieces(text: str) -> Iterator[str]:
    """Yields the text in pieces, cut before a space where there is one, as a pre-tokenizer would cut."""
    start = 0
    while start < len(text):
        end = start + PIECE_CHARS
        space = text.rfind(" ", end - PIECE_CHARS // 2, end) if end < len(text) else -1
        end = space if space >= 0 else end
        yield text[start:end]
        start = end


def _is_gemmas_text(token: Any) -> bool:
    return bool(GEMMA_TEXT.fullmatch(token.content)) and (not token.special or "unused" in token.content)


class Tokenizer:
    def __init__(self, path: Path, gguf: GgufTokenizer | None = None) -> None:
        try:
            self.hf, self.backend = _from_gguf(gguf) if gguf else _from_folder(path)
        except Exception as error:  # Transformers raises many classes of error for a bad tokenizer.
            raise ModelError(f"cannot load the tokenizer in {path}: {first_line(error)}") from error
        added = self.added_tokens = self.backend.get_added_tokens_decoder()
        if self.backend.get_vocab_size() <= len(added):
            raise ModelError(f"{path} has no tokenizer files")
        self.backend.no_truncation()
        self.backend.no_padding()
        self.size: int = max([self.backend.get_vocab_size() - 1, *added]) + 1
        self._is_gemma = self.hf.bos_token == GEMMA_BOS
        self._missing_bos = "" if GEMMA_BOS in self.backend.encode("").tokens else GEMMA_BOS
        markers = (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE)
        special = {i: token.content for i, token in added.items() if token.special}
        self.hidden = frozenset(i for i, text in special.items() if text not in markers)
        self.control_tags = frozenset(i for i, token in added.items() if token.content in CONTROL_TAGS)
        self.tags: dict[int, str] = {
            i: token.content
            for i, token in added.items()
            if len(token.content) > 1
            and (token.special or token.content[0] + token.content[-1] == "<>")
            and not (self._is_gemma and _is_gemmas_text(token))
        }
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        self._byte_of = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}

    def __getstate__(self) -> dict[str, Any]:
        """The core's process gets a copy that cannot render templates, and so never imports transformers."""
        return {name: value for name, value in vars(self).items() if name not in ("hf", "_mark_dropper")}

    def encode(
        self,
        text: str,
        special_tokens: bool = False,
        limit: int | None = None,
        has_marks: bool = False,
        after: str | None = None,
    ) -> Any:
        """Returns a `tokenizers.Encoding`. A text far over the limit is refused without encoding it all.

        `has_marks` says that the text is a piece of one that holds PLAIN_MARK. With `after`, the text is
        the second of a pair, as a cross-encoder reads it.
        """
        check_cancelled()
        if limit:
            check_bytes(text, limit)
            self.check_tokens(text, limit)
        if special_tokens and self._is_gemma:
            text = self._missing_bos + text.removeprefix(GEMMA_BOS)
        try:
            has_marks = has_marks or PLAIN_MARK in text or PLAIN_MARK in (after or "")
            backend = self._mark_dropper if has_marks else self.backend
            if after is None and len(text) <= SHORT_CHARS:
                return backend.encode(text, add_special_tokens=special_tokens)
            given = text if after is None else (after, text)
            return backend.encode_batch([given], add_special_tokens=special_tokens)[0]  # This frees the GIL.
        except (TypeError, UnicodeError) as error:
            raise RequestError("the prompt is not valid Unicode text", "prompt") from error

    def first_tokens(self, text: str, count: int) -> str:
        """Returns the text of at most so many first tokens, without encoding all of a long one."""
        text = text[: min(MAX_CHARS_PER_TOKEN * count, max(MIN_TEXT_BYTES // 4, 4 * count))]
        offsets = self.encode(text).offsets
        return text[: offsets[count - 1][1]] if len(offsets) > count else text

    def count(self, text: str, limit: int) -> int:
        """Counts tokens exactly up to the limit. Far beyond it, each piece may add a token or so."""
        try:
            return len(self.encode(text, limit=limit))
        except ContextLengthError:
            return sum(len(self.encode(piece)) for piece in _pieces(text))

    def check_tokens(self, text: str, limit: int) -> None:
        """Refuses a text that has far more tokens than the limit, without encoding it all."""
        tokens, bytes_left = 0, _byte_length(text)
        for piece in _pieces(text):
            if tokens + bytes_left <= limit + SPARE_TOKENS:  # This holds even if every byte left is a token.
                return
            tokens += len(self.encode(piece)) - CUT_TOKENS
            bytes_left -= _byte_length(piece)
            if tokens > limit:
                message = f"the prompt is too long: the context holds {limit} tokens"
                raise ContextLengthError(message, "prompt")

    def decode(self, tokens: list[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=False))

    def single_token(self, text: str) -> int | None:
        token: int | None = self.backend.token_to_id(text)
        return token

    def token_bytes(self, token: int, is_first: bool = False) -> bytes:
        """Returns a token's bytes. SentencePiece drops the leading space of a text's first token."""
        context, before = ([], "") if is_first else self._context
        text, piece = self.decode([*context, token])[len(before) :], self.backend.id_to_token(token) or ""
        if REPLACEMENT not in text or not set(piece) <= set(self._byte_of):
            return text.encode()
        # The token is part of a character: a fallback byte, or some bytes of byte-level BPE.
        is_fallback = piece.startswith("<0x")
        return bytes.fromhex(piece[3:5]) if is_fallback else bytes(self._byte_of[each] for each in piece)

    @cached_property
    def _context(self) -> tuple[list[int], str]:
        tokens = self.encode("a").ids
        return tokens, self.decode(tokens)

    @cached_property
    def _mark_dropper(self) -> Any:
        """Returns the same tokenizer, except that it removes each PLAIN_MARK after it has found its tags."""
        backend = tokenizers.Tokenizer(self.backend.model)  # The vocabulary is shared, not copied.
        steps = [tokenizers.normalizers.Replace(PLAIN_MARK, ""), self.backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
        backend.pre_tokenizer = self.backend.pre_tokenizer
        backend.post_processor = self.backend.post_processor
        tokens = []
        for number, token in sorted(self.backend.get_added_tokens_decoder().items()):
            options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            normalized = token.normalized and number not in self.tags
            tokens.append(tokenizers.AddedToken(token.content, normalized=normalized, **options))
        backend.add_tokens(tokens)
        return backend
